"""`apex.compare` measures both ways, and leaves all as it was."""

import dataclasses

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


def test_gradients_outside_the_model_stay(tmp_path):
    class Tempered(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * scale + shift

    scale, shift = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    shift.grad = torch.full((), 7.0)
    apex.compare(make_trainer(tmp_path, CPU, Tempered), steps=1)
    assert scale.grad is None and shift.grad == 7


@pytest.mark.skipif(
    not hasattr(torch.Tensor, "register_post_accumulate_grad_hook"), reason="needs PyTorch 2.1"
)
def test_weights_that_backward_updates_are_refused():
    def update(weight):
        weight.data.sub_(weight.grad)

    model = build("llama", CPU)
    model.lm_head.weight.register_post_accumulate_grad_hook(update)
    with pytest.raises(ValueError, match="update them in backward"):
        apex.compare(model, real_batch("right", CPU), steps=1)


def test_no_batch_is_taken_from_a_stream(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return rows

    trainer = make_trainer(tmp_path, CPU)
    rows, trainer.train_dataset = iter(trainer.train_dataset), Stream()
    with pytest.raises(ValueError, match="batch must be given"):
        apex.compare(trainer, steps=1)
    assert len(list(rows)) == 16


def test_running_figures_stay(tmp_path):
    @dataclasses.dataclass
    class Moments:
        count: int = 0

    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0
            self.register_buffer("mean", torch.zeros(()))

        def forward(self, x):
            self.calls, self.mean = self.calls + 1, 0.9 * self.mean + 0.1 * x.detach()
            return x - self.mean

    class Centred(transformers.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            loss = super().compute_loss(model, *args, **kwargs)
            self.moments.count += 1
            self.total += loss.detach()
            return self.centre(model.centre(loss))

    trainer = make_trainer(tmp_path, CPU, Centred)
    trainer.moments, trainer.total = Moments(), torch.zeros(())
    trainer.centre, trainer.model.centre = centres = Centre(), Centre()
    apex.compare(trainer, steps=1)
    found = [trainer.moments.count, trainer.total, *(x for c in centres for x in (c.calls, c.mean))]
    assert found == [0] * 6
