"""TRL's trainers log and learn the same on our log-probabilities."""

import copy
import functools
import math

import pytest
import torch

import apex
from apex._fuse.report import Calls
from apex._models.libraries import trl as known
from apex._models.proof import conduct
from tests.models import replaying
from tests.models.packed import needs_packing, real_batch
from tests.models.test_trainer import fresh_accelerator  # noqa: F401
from tests.models.trl_trainers import assert_same_run, figures, make

trl = pytest.importorskip("trl")
LOSS = "loss without logits"


def both(kind, folder, device, **changes):
    plain = make(kind, folder, device, **changes)
    plain.train(), plain.evaluate()
    fused = make(kind, folder, device, **changes)
    report = apex.fuse(fused)
    fused.train(), fused.evaluate()
    assert_same_run(fused, plain)
    return fused, report


@needs_packing
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_figures_match_and_batches_stay_packed(kernel_device, tmp_path, kind, monkeypatch):
    monkeypatch.setattr(known, "own_scores", None)  # No logits are computed a second time for SFT.
    before = dict(vars(trl.trainer.utils))
    _, report = both(kind, tmp_path, kernel_device)
    assert report.calls(LOSS).fused >= 4 and not report.calls(LOSS).declined
    packed = report.calls("unpad")
    assert packed.fused >= 4 and not any("read" in reason for reason in packed.declined)
    assert all(vars(trl.trainer.utils)[name] is value for name, value in before.items())


@pytest.mark.parametrize(
    ("kind", "changes", "declined"),
    [
        ("SFT", {"loss_type": "dft", "gradient_accumulation_steps": 2}, ""),
        ("SFT", {"name": "gemma2", "lora": True}, ""),
        ("SFT", {"name": "mixtral", "router_aux_loss_coef": 0.1}, ""),
        ("DPO", {"use_weighting": True, "lora": True}, ""),
        ("GRPO", {"entropy_coef": 0.5}, "entropy's gradient"),
        ("GRPO", {"cast_lm_head_to_fp32": True}, ""),
        ("KTO", {}, ""),
        ("RLOO", {"lora": True}, ""),
    ],
)
def test_options(real_device, tmp_path, kind, changes, declined):
    calls = both(kind, tmp_path, real_device, **changes)[1].calls(LOSS)
    assert calls.fused and declined in "".join(calls.declined)
    assert bool(calls.declined) == bool(declined)


@needs_packing
@pytest.mark.parametrize(
    ("lora", "dtype"), [(False, torch.float32), (False, torch.bfloat16), (True, torch.bfloat16)]
)
def test_dpo_starts_at_log_2(kernel_device, tmp_path, lora, dtype):
    trainer = make("DPO", tmp_path, kernel_device, lora, dtype, bf16=True, learning_rate=0.0)
    report = apex.fuse(trainer)
    trainer.train()
    for entry in figures(trainer)[:3]:
        assert entry["rewards/margins"] == entry["rewards/chosen"] == 0
        assert entry["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert report.calls("unpad").fused >= 8 and report.calls(LOSS).fused == 6


def test_unfuse_restores_both_models_after_accelerate_wrapped_them(tmp_path):
    trainer = make("DPO", tmp_path, torch.device("cpu"), bf16=True, max_steps=1)
    trainer.train()
    modules = [*trainer.model.modules(), *trainer.ref_model.modules()]
    before = [(type(module), vars(module).get("forward")) for module in modules]
    report = apex.fuse(trainer)
    trainer.train()
    assert report.calls(LOSS).fused == 2 and "ref_model.model.norm" in report.swapped
    apex.unfuse(trainer)
    assert before == [(type(module), vars(module).get("forward")) for module in modules]
    trainer.train()
    assert report.calls(LOSS).fused == 2


def test_an_unknown_release_keeps_its_own_loss(tmp_path, monkeypatch):
    trainer = make("SFT", tmp_path, torch.device("cpu"))
    monkeypatch.setattr(trl, "__version__", "9.1.0")
    monkeypatch.setattr(known, "_NEWEST_TEXT", "another")
    report = apex.fuse(trainer)
    trainer.train()
    assert "TRL 9.1.0 is a release that we do not know" in str(report)
    assert report.calls(LOSS).fused == 0 and sum(report.calls(LOSS).declined.values()) == 3


def _hooked(output):
    output.log_probs.register_hook(lambda gradient: 2 * gradient)
    return output.log_probs.sum()


USES = {
    "loss": lambda output: output.loss,
    "sum": lambda output: (-output.log_probs).sum() + 3 * output.log_probs.sum(),
    "rows": lambda output: output.log_probs.sum(1).square().sum() + output.loss,
    "entropy": lambda output: output.entropy.square().sum() - output.log_probs.sum(),
    "in place": lambda output: output.log_probs.mul_(2).sum(),
    "hook": _hooked,
}


@pytest.mark.parametrize("use", [*USES, "no labels", "shifted"])
def test_any_use_of_the_scores_has_trls_gradient(real_device, tmp_path, use):
    plain = make("SFT", tmp_path, real_device).model
    fused, batch = copy.deepcopy(plain), real_batch("right", real_device)
    report = apex.fuse(fused, loss=True)
    if use == "no labels":
        batch["labels"].fill_(-100)
    elif use == "shifted":
        batch["shift_labels"] = batch.pop("labels")
    for _ in range(2):
        found = []
        for model in (fused, plain):
            model.zero_grad()
            output = model(**batch, fused_lm_head=True)
            USES.get(use, USES["sum"])(output).backward()
            found.append([dict(output), [weight.grad for weight in model.parameters()]])
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert report.calls(LOSS).fused == (1 if use == "entropy" else 2)


@needs_packing
def test_both_models_of_dpo_are_replayed(kernel_device, tmp_path, monkeypatch):
    replaying.always(kernel_device, monkeypatch)
    options = {"max_steps": 12, "learning_rate": 0.0, "per_device_train_batch_size": 8}
    options["bf16"] = kernel_device.type == "cuda"  # Flash attention takes 16 bits alone.
    trainer = make("DPO", tmp_path, kernel_device, **options)
    report, replayed = apex.fuse(trainer, graphs=True), []
    trainer.ref_model.register_forward_pre_hook(lambda *_: replayed.append(-report.graphs.replayed))
    trainer.ref_model.register_forward_hook(lambda *_: replayed.append(report.graphs.replayed))
    trainer.train()
    assert 0 < sum(replayed) < report.graphs.replayed, str(report)
    most = 1e-2 if options["bf16"] else 1e-5
    assert all(abs(entry["rewards/margins"]) < most for entry in figures(trainer)[:12])


def test_a_named_tuple_is_no_unknown_code():
    watcher = conduct.Conduct()
    watcher.watch(functools.partial(Calls, 1, {}), torch.device("cpu"))
    assert watcher.stranger is None
