"""`apex.fuse(trainer)` trains, logs and resumes as the plain trainer does."""

import pytest
import torch

import apex
from apex.optimizers import FusedAdam
from tests.models import replaying
from tests.models.architectures import VOCABULARY, build

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


def make_trainer(folder, device, kind=transformers.Trainer, keywords=None, **changes):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(3, VOCABULARY, (16, 7), generator=generator)
    # Rows differ in how many labels count, so that accumulation needs `num_items_in_batch`.
    data = [{"input_ids": row, "labels": row.where(row % 3 > 0, -100)} for row in rows]
    options = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-4,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_steps": 2,
        "use_cpu": device.type == "cpu",
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    arguments = transformers.TrainingArguments(str(folder), **{**options, **changes})
    keywords = {"model": build("llama", device), **(keywords or {})}
    return kind(args=arguments, train_dataset=data, eval_dataset=data[:4], **keywords)


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """Accelerate keeps the first trainer's device for the whole process."""
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def logged(trainer):
    entries = [entry for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor([[entry["loss"], entry.get("grad_norm") or 0] for entry in entries])


def assert_same_run(trainer, plain):
    torch.testing.assert_close(logged(trainer), logged(plain), rtol=1e-3, atol=1e-3)
    weights = [each.model.state_dict() for each in (trainer, plain)]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


def fused_and_plain(folder, device, **changes):
    fused, plain = (make_trainer(folder / name, device, **changes) for name in ("fused", "plain"))
    report = apex.fuse(fused)
    fused.train(), plain.train()
    assert_same_run(fused, plain)
    return fused, plain, str(report)


@pytest.mark.parametrize("limit", [0.5, 0.0])
def test_losses_norms_and_weights_match(device, tmp_path, limit, monkeypatch):
    clips, clip = [], torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(
        torch.nn.utils, "clip_grad_norm_", lambda *a, **k: clips.append(1) or clip(*a, **k)
    )
    fused, plain, report = fused_and_plain(tmp_path, device, max_grad_norm=limit)
    assert isinstance(fused.optimizer.optimizer, FusedAdam) and "clipped in its step" in report
    assert len(clips) <= 4  # Those of the plain run.
    losses = [trainer.evaluate()["eval_loss"] for trainer in (fused, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_either_resumes_the_checkpoints_of_both(real_device, tmp_path):
    _, plain, _ = fused_and_plain(tmp_path, real_device)
    for origin, fuses in (("fused", True), ("fused", False), ("plain", True)):
        resumed = make_trainer(tmp_path / "resumed", real_device)
        if fuses:
            apex.fuse(resumed)
        resumed.train(resume_from_checkpoint=str(tmp_path / origin / "checkpoint-2"))
        assert_same_run(resumed, plain)


def test_a_callback_sees_clipped_gradients(real_device, tmp_path):
    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
            assert norm.item() == pytest.approx(0.5, rel=1e-3)

    report = fused_and_plain(tmp_path, real_device, keywords={"callbacks": [Watcher]})[2]
    assert "Watcher.on_pre_optimizer_step may look at the gradients" in report


def test_a_subclass_keeps_its_own_loss_and_clipping(real_device, tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            outputs = model(**inputs)
            return outputs.loss + outputs.logits.float().square().mean()

        def training_step(self, model, *args, **kwargs):
            loss = super().training_step(model, *args, **kwargs)
            assert self.accelerator.clip_grad_norm_(model.parameters(), 2.0) > 0
            return loss

    fused_and_plain(tmp_path, real_device, kind=Own)


@pytest.mark.parametrize("is_own", [False, True])
def test_only_new_batches_are_uploaded_without_a_wait(cuda, tmp_path, is_own):
    collator = transformers.default_data_collator
    keywords = {"data_collator": (lambda rows: collator(rows)) if is_own else collator}
    fused, *_ = fused_and_plain(tmp_path, cuda, keywords=keywords, dataloader_pin_memory=True)
    assert fused.get_train_dataloader()._non_blocking != is_own
    assert not fused.accelerator.non_blocking


def test_another_optimizer_is_left_alone(real_device, tmp_path):
    fused, _, report = fused_and_plain(tmp_path, real_device, optim="sgd")
    assert type(fused.optimizer.optimizer) is torch.optim.SGD
    assert "left the optimizer alone: it is SGD" in report


def test_a_subclass_may_make_its_own_optimizer(real_device, tmp_path):
    class Own(transformers.Trainer):
        def create_optimizer(self, *args):
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
            return self.optimizer

    assert "unless Own.create_optimizer" in fused_and_plain(tmp_path, real_device, kind=Own)[2]


def test_a_model_that_the_trainer_makes_anew_is_fused(real_device, tmp_path):
    keywords = {"model": None, "model_init": lambda: build("llama", real_device)}
    fused, plain, _ = fused_and_plain(tmp_path, real_device, keywords=keywords)
    assert type(fused.model.model.norm) is not type(plain.model.model.norm)


def test_the_report_counts_the_graphs_of_the_model_made_anew(tmp_path, monkeypatch):
    replaying.install(monkeypatch)
    keywords = {"model": None, "model_init": lambda: build("llama", "cpu")}
    trainer = make_trainer(tmp_path, torch.device("cpu"), keywords=keywords, save_strategy="no")
    report = apex.fuse(trainer, graphs=True)
    trainer.train()
    assert sum(report.graphs.eager.values()) == 4 * 2 * len(trainer.model.model.layers)


def test_bf16_weights_get_moments_no_wider_than_pytorchs(real_device, tmp_path):
    keywords = {"model": build("llama", real_device).bfloat16()}
    trainer = make_trainer(tmp_path, real_device, keywords=keywords, save_strategy="no")
    assert apex.fuse(trainer) == apex.fuse(trainer)
    trainer.train()
    assert logged(trainer).isfinite().all()
    moments = {state["exp_avg"].dtype for state in trainer.optimizer.optimizer.state.values()}
    assert moments == {torch.bfloat16}


@pytest.mark.parametrize("use", ["read", "zeroed", "replaced"])
def test_a_callback_finds_each_weights_step(real_device, tmp_path, use):
    class Restarting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            model.model.norm.weight.requires_grad_(state.global_step != 1)
            own = optimizer.state[model.lm_head.weight]
            if state.global_step == 2 and use == "zeroed":
                for value in own.values():
                    value.zero_()
            elif state.global_step == 2 and use == "replaced":
                own["step"] = torch.full_like(own["step"], 50)
            steps.append([optimizer.state[weight]["step"].item() for weight in model.parameters()])

    steps = []
    fused_and_plain(tmp_path, real_device, keywords={"callbacks": [Restarting]}, save_steps=3)
    assert steps[:4] == steps[4:] and {3, 4} <= set(steps[3])


def test_a_first_step_of_zeros_counts(real_device, tmp_path):
    class Idle(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * bool(self.state.global_step)

    fused_and_plain(tmp_path, real_device, kind=Idle, warmup_steps=1)
