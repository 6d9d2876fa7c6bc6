"""The figures that the fused losses return in place of the logits."""

import pytest
import torch

from apex._core import compat
from apex._transformer.linear_cross_entropy import launch
from apex.contrib.xentropy import fused_linear_cross_entropy, fused_linear_log_probs
from tests.support.numerics import assert_accurate
from tests.transformer.oracle import exact
from tests.transformer.test_linear_cross_entropy import layer, unfused, unfused_logits


def check(found, labels, losses, logits):
    counts, probabilities = labels != -100, logits.softmax(-1)
    entropy = -(probabilities * probabilities.log()).sum(-1)
    wanted = (entropy, logits.mean(-1), probabilities.square().sum(-1).log(), losses)
    assert torch.equal(found.top1, logits.argmax(-1) == labels) and found.top1.any()
    for ours, expected in zip((found.entropy, *found[2:]), wanted):
        assert not ours.requires_grad
        assert_accurate(ours, expected * counts, ulps=256)


def problem(device, tokens, classes):
    tensors, labels = layer(device, (2, tokens), 8, classes)
    labels[0, 0] = unfused_logits(*tensors)[0, 0].argmax()
    labels[1] = -100
    return tensors, labels


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("tokens", "classes", "options"),
    [
        (2, 9001, {"reduction": "sum"}),
        (100, 24, {"reduction": "mean", "max_targets": 100, "softcap": 3.0, "logit_scale": 2.0}),
        (5, 203, {"reduction": "none", "label_smoothing": 0.1}),
    ],
)
def test_beside_a_loss_that_stays_the_same(device, tokens, classes, options, trains):
    tensors, labels = problem(device, tokens, classes)
    x, weight, bias = tensors
    with torch.set_grad_enabled(trains):
        alone = fused_linear_cross_entropy(x, weight, labels, bias, chunk_size=70, **options)
        loss, found = fused_linear_cross_entropy(
            x, weight, labels, bias, chunk_size=70, return_statistics=True, **options
        )
    torch.testing.assert_close(loss, alone)
    if trains:
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), tensors) for y in (loss, alone)])
    x, weight, bias = map(exact, tensors)
    logits = unfused_logits(x, weight, bias, options.get("logit_scale", 1), options.get("softcap"))
    losses = unfused(x, weight, labels, bias, **{**options, "reduction": "none"})
    check(found, labels, losses, logits)


def test_beside_log_probabilities(device):
    tensors, labels = problem(device, 5, 203)
    x, weight, bias = tensors
    options = {"temperature": 0.5, "return_statistics": True}
    log_probs, found = fused_linear_log_probs(x, weight, labels, bias, **options)
    x, weight, bias = map(exact, tensors)
    losses = unfused(x, weight, labels, bias, reduction="none", logit_scale=2.0)
    assert log_probs.requires_grad and torch.equal(log_probs, -found.loss)
    check(found, labels, losses, unfused_logits(x, weight, bias, 2.0))
    with pytest.raises(ValueError, match="not both"):
        fused_linear_log_probs(x, weight, labels, return_metrics=True, **options)


def test_a_reduced_loss_computes_its_logits_once(device, monkeypatch):
    sweeps, sweep = [], launch.sweep
    monkeypatch.setattr(launch, "sweep", lambda *args: sweeps.append(1) or sweep(*args))
    (x, weight, _), labels = problem(device, 5, 203)
    fused_linear_cross_entropy(x, weight, labels, return_statistics=True)[0].backward()
    assert len(sweeps) == 1 and weight.grad.any()


@pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs PyTorch 2.4")
def test_compiled_with_max_targets(real_device):
    def run(x, weight, labels):
        loss, found = fused_linear_cross_entropy(
            x, weight, labels, max_targets=100, return_statistics=True
        )
        return loss, *found

    (x, weight, _), labels = problem(real_device, 100, 24)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, weight, labels), run(x, weight, labels))
    if real_device.type == "cpu":
        with pytest.raises(RuntimeError, match="max_targets, must be from 0 to 100, got 200"):
            compiled(x, weight, labels.clamp(min=0))
