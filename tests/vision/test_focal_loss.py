"""The focal loss against its formula and torchvision."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import focal_loss_cuda
from apex.contrib.focal_loss import focal_loss as module
from apex.contrib.focal_loss.focal_loss import FocalLoss
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS, assert_accurate


def oracle(x, labels, positives, classes, alpha, gamma, smoothing=0.0):
    """The loss and its gradient, in fp64."""
    leaf = x.detach().double().requires_grad_()
    x, labels = leaf[labels != -2][:, :classes], labels[labels != -2]

    def entropy(target):
        return -target * torch.sigmoid(x).log() - (1 - target) * torch.sigmoid(-x).log()

    hits = alpha * torch.sigmoid(-x) ** gamma * entropy(1 - smoothing / 2)
    misses = (1 - alpha) * torch.sigmoid(x) ** gamma * entropy(smoothing / 2)
    chosen = torch.where(labels[:, None] == torch.arange(classes).to(labels), hits, misses)
    loss = chosen.sum() / positives.item()
    return loss.detach(), torch.autograd.grad(loss, leaf)[0]


def anchors(device, rows, cols, dtype=torch.float32):
    x = (3 * torch.randn(*rows, cols, device=device) - 2).to(dtype)
    labels = torch.randint(-3, cols, rows, device=device)
    labels = torch.where(torch.rand(rows, device=device) < 0.5, labels, labels % 2 - 2)
    return x, labels, torch.tensor([7.0], device=device)


def check(x, labels, positives, *options, layout="contiguous"):
    labels = labels.clamp(max=options[0] - 1)
    loss, dx = oracle(x, labels, positives, *options)
    x = x.masked_fill(labels[..., None] == -2, math.nan)
    x[..., options[0] :] = math.nan
    x, labels = LAYOUTS[layout](x).requires_grad_(), LAYOUTS[layout](labels)
    found = module.focal_loss(x, labels, positives, *options)
    assert found.dtype == (torch.float64 if x.dtype == torch.float64 else torch.float32)
    assert_accurate(found, loss, ulps=64)
    assert_accurate(torch.autograd.grad(-3 * found, x)[0], -3 * dx, ulps=64)


@pytest.mark.parametrize(("cols", "classes"), [(264, 264), (96, 90), (91, 91)])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_formula(device, dtype, cols, classes):
    check(*anchors(device, (2, 401), cols, dtype), classes, 0.25, 2.0)


@given(
    rows=st.lists(st.integers(1, 50), max_size=2),
    classes=st.sampled_from([1, 2, 3, 7, 8, 13]),
    padding=st.integers(0, 9),
    gamma=st.sampled_from([0.0, 0.5, 1.5, 2.0]),
    smoothing=st.sampled_from([0.0, 0.1]),
    dtype=st.sampled_from(FLOAT_DTYPES),
    layout=st.sampled_from(sorted(LAYOUTS)),
)
def test_any_shape(device, rows, classes, padding, gamma, smoothing, dtype, layout):
    inputs = anchors(device, tuple(rows), classes + padding, dtype)
    check(*inputs, classes, 0.4, gamma, smoothing, layout=layout)


@pytest.mark.parametrize(("row", "target"), [(0, 99), (1489, 8), (1490, 10), (2999, 2**32 + 1)])
def test_a_target_beyond_the_classes_is_refused(host_device, row, target):
    x, labels, positives = anchors(host_device, (3000,), 11)
    labels.clamp_(max=7)[row] = target
    with pytest.raises(RuntimeError, match=f"at_level must be from -2 to 7, got {target}$"):
        module.focal_loss(x, labels, positives, 8, 0.25, 2.0)


def test_rows_longer_than_a_block_takes_at_once(device):
    check(*anchors(device, (9,), 5003), 5000, 0.25, 2.0)


@pytest.mark.parametrize("value", [-12.0, 12.0, 200.0])
def test_confident_logits_keep_their_digits(device, value):
    x, labels, positives = anchors(device, (3,), 8)
    check(x * 0 + value, labels * 0 - 1, positives, 8, 0.25, 2.0)
    assert module.focal_loss(x * 0 + value, labels * 0, positives, 8, 0.25, 2.0).isfinite()


def test_torchvision_agrees(real_device):
    ops = pytest.importorskip("torchvision.ops")
    x, labels, positives = anchors(real_device, (300,), 91)
    labels, wide = labels.clamp(min=-1), x.double()
    targets = (labels[:, None] == torch.arange(91, device=real_device)).double()
    exact = ops.sigmoid_focal_loss(wide, targets, 0.25, 2.0, "sum") / 7
    assert_accurate(FocalLoss.apply(x, labels, positives, 91, 0.25, 2.0), exact)


def test_images_one_at_a_time_as_in_retinanet(device):
    x, labels, _ = anchors(device, (3, 5), 91, torch.float16)
    one = torch.ones((), device=device)
    images = zip(x.requires_grad_().chunk(3), labels.chunk(3))
    sum(FocalLoss.apply(*image, one, 91, 0.25, 2.0) for image in images).backward()
    assert_accurate(x.grad, oracle(x, labels, one, 91, 0.25, 2.0)[1])


def test_results_repeat_and_backward_may_run_twice(device):
    x, *rest = anchors(device, (900,), 91)
    losses = [module.focal_loss(x.requires_grad_(), *rest, 91, 0.25, 2.0) for _ in range(2)]
    assert torch.equal(*losses)
    assert torch.equal(*[torch.autograd.grad(losses[0], x, retain_graph=True)[0] for _ in range(2)])


def test_no_positives_or_no_anchors(device):
    x, labels, positives = anchors(device, (5,), 8)
    loss = module.focal_loss(x.requires_grad_(), labels, positives * 0, 8, 0.25, 2.0)
    loss.backward()
    for found, exact in zip((loss, x.grad), oracle(x, labels, torch.ones(1), 8, 0.25, 2.0)):
        assert_accurate(found, exact)
    assert module.focal_loss(x[:0], labels[:0], positives, 8, 0.25, 2.0) == 0


@pytest.mark.no_launch
def test_fp64_and_bad_arguments(device):
    x, labels, positives = anchors(device, (5,), 8, torch.float64)
    check(x, labels, positives, 7, 0.25, 2.0, 0.1)
    for arguments, message in [
        ((x, labels, positives, 9), "num_real_classes must be between 1 and 8, got 9"),
        ((x, labels[:4], positives, 8), r"cls_targets_at_level must be integers of shape \(5,\)"),
        ((x, labels, positives.repeat(2), 8), "num_positive_sum must be one number"),
        ((x, labels, 3, 8), "num_positive_sum must be a tensor of one number"),
        ((x.long(), labels, positives, 8), "cls_output must be floating-point"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module.focal_loss(*arguments, 0.25, 2.0)


def test_low_level_module(device):
    x, labels, positives = anchors(device, (40,), 96, torch.float16)
    labels = labels.clamp(max=89)
    loss, dx = oracle(x, labels, positives, 90, 0.25, 1.5, 0.1)
    found, partial = focal_loss_cuda.forward(x, labels, positives, 90, 0.25, 1.5, 0.1)
    assert_accurate(found, loss)
    assert_accurate(partial, 7 * dx)
    # A loss scale makes a factor that fp16 cannot hold.
    partial /= 1024
    expected = partial.double() * 2**20 / 7
    assert focal_loss_cuda.backward(torch.tensor(2.0**20).to(found), partial, positives) is partial
    assert_accurate(partial, expected)
