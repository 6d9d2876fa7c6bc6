"""`apex.compare` measures both ways, and leaves all as it was."""

import pytest
import torch
from torch import nn

import apex
from apex._models import autostart
from tests.models import trl_trainers
from tests.models.architectures import build
from tests.models.packed import real_batch
from tests.models.test_trainer import (
    assert_same_run,
    fresh_accelerator,  # noqa: F401
    make_trainer,
    transformers,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_model_stays_as_it_was(device, is_fused, capsys):
    model, batch = build("llama", device, attention_dropout=0.5).eval(), real_batch("right", device)
    report = apex.fuse(model, loss=True) if is_fused else None
    model.lm_head.weight.grad = gradient = torch.ones_like(model.lm_head.weight)
    kinds, random = [type(module) for module in model.modules()], torch.get_rng_state()
    found = apex.compare(model, batch, steps=1, loss=True)
    assert capsys.readouterr().out == f"{found}\n" and found.report.calls("loss without logits")[0]
    assert 0 < found.gradient_difference < 1e-3
    assert (found.fused.peak_gib is None) == (device.type == "cpu")
    assert [type(module) for module in model.modules()] == kinds and not model.training
    assert model.lm_head.weight.grad is gradient and model.model.norm.weight.grad is None
    assert torch.equal(torch.get_rng_state(), random) and gradient.eq(1).all()
    assert model.model.layers[0].self_attn.attention_dropout == 0.5
    assert not (is_fused and report.outcomes)
    loss = model(**batch).loss.item()
    assert found.fused.loss == pytest.approx(loss, 1e-4) == found.plain.loss
    assert not is_fused or report.outcomes


def test_buffers_stay_and_bad_input_is_refused():
    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    model = Net(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    assert apex.compare(model, torch.randn(8, 4)).gradient_difference == 0
    assert not model[1].running_mean.any() and model[2].p == 0.5
    for arguments, options, message in [
        ((model,), {}, "batch must be given"),
        ((model, torch.ones(2, 4)), {"steps": 0}, "steps must be"),
        ((model[0], torch.ones(2, 4)), {}, "must return its loss"),
    ]:
        with pytest.raises(ValueError, match=message):
            apex.compare(*arguments, **options)


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_trainer_then_runs_as_it_would_have(real_device, tmp_path, kind):
    plain = trl_trainers.make(kind, tmp_path, real_device)
    plain.train()
    compared = trl_trainers.make(kind, tmp_path, real_device)
    assert apex.compare(compared, steps=1).gradient_difference < 1e-3
    assert compared.optimizer is None and "_apex_attached" not in vars(compared)
    compared.train()
    trl_trainers.assert_same_run(compared, plain, 1e-4)


def test_apex_run_compares_before_it_trains(tmp_path, capsys):
    kind = type("Hooked", (transformers.Trainer,), {})
    autostart.install(kind, '{"compare": true}', lambda: None)
    options = {"save_strategy": "no", "gradient_checkpointing": True, "label_smoothing_factor": 0.1}
    hooked, plain = (
        make_trainer(tmp_path, CPU, kind, **options),
        make_trainer(tmp_path, CPU, **options),
    )
    hooked.train(), plain.train()
    assert_same_run(hooked, plain)
    assert capsys.readouterr().err.count("times as fast") == 1
