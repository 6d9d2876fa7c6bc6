"""The usual recipes keep the loss without logits, and trainers' other parts stay right."""

import gc
import weakref

import pytest
import torch

import apex
from apex._core import casts
from apex._models.head import lazy_logits
from apex._models.trainer import waits
from apex.optimizers import FusedAdam
from tests.models.architectures import build
from tests.models.packed import Pair, needs_packing, real_batch
from tests.models.test_trainer import (
    assert_same_run,
    fresh_accelerator,  # noqa: F401
    make_trainer,
    transformers,
)

LOSS, CAST, CPU = "loss without logits", "one cast", torch.device("cpu")


@pytest.fixture
def no_logits(monkeypatch):
    monkeypatch.setattr(lazy_logits.Head, "build", lambda _, cause: pytest.fail(cause))
    monkeypatch.setattr(lazy_logits, "_CHUNK", 500)


def both(folder, device, options=None, **changes):
    trainers = [make_trainer(folder, device, save_strategy="no", **changes) for _ in range(2)]
    report = apex.fuse(trainers[0], **options or {})
    for trainer in trainers:
        trainer.train()
    return *trainers, report


def test_label_smoothing_and_its_evaluation(real_device, tmp_path, no_logits):
    fused, plain, report = both(tmp_path, real_device, label_smoothing_factor=0.2)
    assert_same_run(fused, plain)
    assert fused.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-4)
    assert report.calls(LOSS) == (9, {})
    apex.unfuse(fused)
    assert type(fused.label_smoother) is type(plain.label_smoother)


def test_an_evaluation_with_an_accuracy(real_device, tmp_path, no_logits):
    keywords = {
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
        "compute_metrics": lambda found: {"sum": int(found.predictions.sum())},
    }
    fused, plain = (make_trainer(tmp_path, real_device, keywords=keywords) for _ in range(2))
    report = apex.fuse(fused)
    found, expected = fused.evaluate(), plain.evaluate()
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    assert found["eval_sum"] == expected["eval_sum"] and report.calls(LOSS) == (1, {})


def test_logits_that_outlast_an_evaluation_keep_their_values(tmp_path):
    class Keeper(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            self.kept = (outputs := model(**inputs)).logits.detach()
            return outputs.loss, outputs

    fused, plain = (make_trainer(tmp_path, CPU, Keeper) for _ in range(2))
    apex.fuse(fused)
    fused.evaluate(), plain.evaluate()
    fused.model.lm_head.weight.data.zero_()
    torch.testing.assert_close(fused.kept + 0, plain.kept)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_argmax_holds_no_whole_logits(real_device, name, no_logits):
    pair = Pair(build(name, real_device).bfloat16(), real_device, unpad=False)
    batch = real_batch("packed", real_device)
    found = pair.fused(**batch).logits
    apex.fuse(pair.fused, loss=False)
    expected = pair.fused(**batch).logits
    for read in (lambda z: z.argmax(2, True), lambda z: z[:, :-1].contiguous().argmax(dim=-1)):
        assert torch.equal(read(found), read(expected))


@needs_packing
@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [3, 5, 8]},
        {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 20},
    ],
    ids=["modules_to_save", "trainable_tokens", "lora"],
)
def test_heads_that_peft_has_wrapped(device, config, no_logits):
    peft = pytest.importorskip("peft")
    model = build("llama", device, tie_word_embeddings="trainable_token_indices" in config)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **config)
    pair = Pair(peft.get_peft_model(model, config), device)

    def run(model, batch):
        model.zero_grad()
        (loss := model(**batch).loss).backward()
        trained = {n: w.grad for n, w in model.named_parameters() if w.grad is not None}
        return {"loss": loss.detach(), **trained}

    pair.step(run=run), pair.step(run=run)
    assert pair.report.calls(LOSS) == (2, {})


def test_one_cast_serves_a_window_and_changes_no_bit(kernel_device, tmp_path, monkeypatch):
    served, copy_of = [], casts.Casts.open

    def noted(self):
        copy_of(self)
        served.extend(map(weakref.ref, self._copies.values()))

    monkeypatch.setattr(casts.Casts, "open", noted)
    trainers, reports = [], []
    for exclude in ([], [CAST]):
        trainers.append(make_trainer(tmp_path, kernel_device, bf16=True, max_steps=2))
        reports.append(apex.fuse(trainers[-1], exclude=exclude))
        trainers[-1].train()
    weights = [trainer.model.state_dict() for trainer in trainers]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4 * (kernel_device.type == "cuda"))
    assert reports[0].calls(CAST).fused >= 1 and reports[1].calls(CAST) == (0, {})
    gc.collect()
    assert served and not any(each() is not None for each in served) and not casts.any_open()


def test_an_exception_ends_the_window(kernel_device, tmp_path):
    trainer = make_trainer(tmp_path, kernel_device, bf16=True)
    apex.fuse(trainer)

    def interrupt(*args, backward=trainer.accelerator.backward, **kwargs):
        if casts.any_open() and trainer.accelerator.sync_gradients:
            raise KeyboardInterrupt
        backward(*args, **kwargs)

    trainer.accelerator.backward = interrupt
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert not casts.any_open()


def test_a_step_of_ones_own_may_write_to_weights(kernel_device, tmp_path):
    class Perturbing(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            assert not casts.any_open()
            return super().training_step(*args, **kwargs)

    trainer = make_trainer(tmp_path, kernel_device, Perturbing, bf16=True, max_steps=1)
    report = apex.fuse(trainer)
    trainer.train()
    assert "Perturbing.training_step may change" in "".join(report.calls(CAST).declined)


@pytest.mark.parametrize("writer", ["module hook", "weight hook", "loss function"])
def test_other_code_in_a_window_may_write_to_weights(kernel_device, tmp_path, writer):
    trainer = make_trainer(tmp_path, kernel_device, bf16=True, max_steps=2)
    report, seen = apex.fuse(trainer), []

    def look(*_, **__):
        seen.append(casts.any_open())

    if writer == "module hook":
        trainer.model.register_forward_pre_hook(look)
    elif writer == "weight hook":
        next(trainer.model.parameters()).register_hook(look)
    else:
        trainer.compute_loss_func = lambda output, *_, **__: look() or output.logits.mean()
    trainer.train()
    assert seen and not any(seen) and "may change weights" in "".join(report.calls(CAST).declined)


def test_groups_that_come_with_the_keywords(real_device, tmp_path):
    class Grouping(transformers.Trainer):  # As sentence-transformers' trainer is.
        def get_optimizer_cls_and_kwargs(self, args, model=None):
            kind, keywords = super().get_optimizer_cls_and_kwargs(args, model)
            first, *others = model.parameters()
            groups = [{"params": [first], "lr": 0.03}, {"params": others, "weight_decay": 0.5}]
            return kind, {**keywords, "optimizer_dict": groups}

    fused, plain, _ = both(tmp_path, real_device, kind=Grouping)
    assert_same_run(fused, plain)
    assert isinstance(fused.optimizer.optimizer, FusedAdam)


def test_8_bit_state_replaces_bitsandbytes_on_request(real_device, tmp_path):
    pytest.importorskip("bitsandbytes")

    def make(folder):
        keywords = {"model": build("llama", real_device, intermediate_size=256)}
        return make_trainer(tmp_path / folder, real_device, keywords=keywords, optim="adamw_8bit")

    theirs, ours, resumed = make("theirs"), make("ours"), make("resumed")
    assert "optimizer=True puts FusedAdam" in str(apex.fuse(theirs))
    assert "8-bit state" in str(apex.fuse(ours, optimizer=True))
    theirs.train(), ours.train()
    losses = [each.state.log_history[3]["loss"] for each in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    state, model = ours.optimizer.optimizer.state, ours.model.model
    assert state[model.embed_tokens.weight]["exp_avg"].dtype is torch.float32
    weight = model.layers[0].mlp.up_proj.weight
    assert sum(moment.nbytes for moment in state[weight].values()) < 2.2 * weight.numel()
    apex.fuse(resumed, optimizer=True)
    with pytest.raises(ValueError, match="Fuse without optimizer=True"):
        resumed.train(resume_from_checkpoint=str(tmp_path / "theirs" / "checkpoint-2"))
    resumed.train(resume_from_checkpoint=str(tmp_path / "ours" / "checkpoint-2"))
    assert resumed.state.log_history[3]["loss"] == pytest.approx(losses[0], rel=1e-3)


def test_the_filter_for_nan_reads_a_copy_of_the_loss(real_device, tmp_path, monkeypatch):
    class Spoilt(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss + torch.nan if self.state.global_step == 1 else loss

    reads, copy_to_host = [], waits.copy_to_host

    def noted(loss):
        on_host = copy_to_host(loss)
        return lambda: reads.append(1) or on_host()

    monkeypatch.setattr(waits, "copy_to_host", noted)
    fused, plain, _ = both(tmp_path, real_device, kind=Spoilt)
    assert_same_run(fused, plain)
    assert len(reads) == 2 * 8 - 2 and fused.state.log_history[1]["loss"] == 0


def test_an_optimizers_hook_runs_after_the_clipping(real_device, tmp_path):
    class Masking(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **_):
            def mask(*_):
                model.lm_head.weight.grad.zero_()

            getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(mask)

    twins = [make_trainer(tmp_path, real_device) for _ in range(2)]
    apex.fuse(twins[0])
    for trainer in twins:
        trainer.add_callback(Masking())
        trainer.train()
    assert_same_run(*twins)
