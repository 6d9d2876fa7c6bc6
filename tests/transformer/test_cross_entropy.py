"""FusedCrossEntropyLoss, Apex's SoftmaxCrossEntropyLoss and xentropy_cuda."""

import functools
import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xentropy_cuda
from apex.contrib.xentropy import (
    FusedCrossEntropyLoss,
    SoftmaxCrossEntropyLoss,
    fused_cross_entropy,
    fused_linear_cross_entropy,
)
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS, assert_accurate
from tests.transformer import oracle
from tests.transformer.oracle import BF16, F16, F32, labels_for, with_gradient


def check(logits, labels, weight=None, reduction="none", **options):
    options.update(weight=weight, reduction=reduction)
    dy = torch.randn(labels.shape if reduction == "none" else (), device=logits.device)
    ours = FusedCrossEntropyLoss(dtype=F32, **options)
    loss, dx = with_gradient(lambda x: ours(x, labels), logits, dy)
    expected = with_gradient(
        lambda x: oracle.cross_entropy(x, labels, **options), logits.double(), dy
    )
    assert dx.dtype is logits.dtype
    # A confident row's loss and gradient are differences of numbers near 1, hence the offsets.
    assert_accurate(loss + 1, expected[0] + 1)
    assert_accurate(dx, expected[1], expected[1] + 2e-7 * dy.abs().max())


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(1, F32), (7, BF16), (37, F16), (1000, BF16), (4099, F32), (50257, BF16), (128256, BF16)],
)
def test_any_vocabulary(device, classes, dtype):
    logits = 3 * torch.randn(9, classes, device=device, dtype=dtype)
    check(logits, labels_for((9,), classes, device))


def test_small_probabilities_keep_their_digits(device):
    logits = 3 * torch.randn(3, 50257, device=device, dtype=BF16)
    labels, dy = torch.tensor([0, 9, 50256], device=device), torch.ones(3, device=device)
    _, dx = with_gradient(lambda x: fused_cross_entropy(x, labels, reduction="none"), logits, dy)
    _, expected = with_gradient(
        lambda x: oracle.cross_entropy(x, labels, reduction="none"), logits.double(), dy
    )
    torch.testing.assert_close(dx.double(), expected, rtol=2**-8 + 1e-5, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_options(device, reduction, smoothing, weighted):
    logits = torch.randn(11, 1203, device=device)
    weight = torch.rand(1203, 2, device=device)[:, 0] if weighted else None
    labels = labels_for((11,), 1203, device, ignore_index=5)
    check(logits, labels, weight, reduction, ignore_index=5, label_smoothing=smoothing)


def test_any_shape_layout_and_dtype(device):
    layouts = {**LAYOUTS, "sliced": lambda x: torch.cat((x, x[:, :3]), 1)[:, : x.shape[1]]}

    @given(
        st.integers(1, 20),
        st.integers(1, 1500),
        st.sampled_from(FLOAT_DTYPES),
        st.sampled_from(sorted(layouts)),
        st.sampled_from(sorted(LAYOUTS)),
    )
    def run(rows, classes, dtype, layout, label_layout):
        logits = layouts[layout](torch.randn(rows, classes, device=device, dtype=dtype))
        check(logits, LAYOUTS[label_layout](labels_for((rows,), classes, device)))

    run()


def test_every_label_of_an_odd_row_is_found(device):
    for offset in range(8):
        logits = torch.randn(offset + 21 * 21, device=device, dtype=BF16)[offset:].view(21, 21)
        check(logits, torch.arange(21, device=device))


@pytest.mark.parametrize("shape", [(7,), (2, 7, 5), (2, 7, 3, 4), (0, 7), (2, 7, 0)])
@pytest.mark.no_launch
def test_the_shapes_of_pytorch(device, shape):
    labels = labels_for(shape[:1] + shape[2:] if len(shape) > 1 else (), 7, device)
    for reduction in ("none", "sum", "mean"):
        logits, dy = torch.randn(shape, device=device), torch.ones((), device=device)
        ours, theirs = (
            with_gradient(lambda x, f=kind(reduction=reduction): f(x, labels).sum(), logits, dy)  # noqa: B008
            for kind in (FusedCrossEntropyLoss, torch.nn.CrossEntropyLoss)
        )
        torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_result_dtype_is_that_of_pytorch(device):
    logits, labels = torch.randn(4, 9, device=device, dtype=BF16), labels_for((4,), 9, device)
    assert fused_cross_entropy(logits, labels.int()).dtype is BF16
    assert fused_cross_entropy(logits, labels, dtype=F32).dtype is F32
    with torch.autocast(device.type, BF16):
        assert fused_cross_entropy(logits, labels).dtype is F32


@pytest.mark.parametrize("label", [-1, 40, 2**31, 2**32 + 3, 2**63 - 1, -(2**63)])
def test_a_label_out_of_range_is_refused(host_device, label):
    logits, labels, ones = torch.randn(3, 40), torch.tensor([1, label, 2]), torch.ones(3)
    for run in (
        lambda: fused_cross_entropy(logits, labels),
        lambda: fused_cross_entropy(logits, labels, torch.ones(40), label_smoothing=1.0),
        lambda: SoftmaxCrossEntropyLoss.apply(logits, labels),
        lambda: xentropy_cuda.backward(ones, logits, ones, labels, 0.0),
    ):
        with pytest.raises(RuntimeError, match=f"not ignored must be from 0 to 39, got {label}$"):
            run()


@pytest.mark.parametrize("padding", [-1, -100, 40])
def test_low_level_callers_mask_their_own_padding(device, padding):
    logits, labels = torch.randn(3, 40, device=device), torch.tensor([1, padding, 2], device=device)
    dy = (labels != padding).float()
    run = functools.partial(fused_cross_entropy, target=labels, ignore_index=padding)
    expected = with_gradient(lambda x: run(x, reduction="none"), logits, dy)
    losses, log_sums = xentropy_cuda.forward(logits, labels, 0.0, True)
    dx = xentropy_cuda.backward(dy, logits, log_sums, labels, 0.0)
    assert losses[1].isnan()
    torch.testing.assert_close([losses.nan_to_num(), dx], list(expected))


def test_ignored_rows_may_hold_anything(device):
    logits = torch.full((2, 33), math.nan, device=device)
    labels, dy = torch.full((2,), -100, device=device), torch.ones((), device=device)
    for reduction, value in (("sum", 0.0), ("mean", math.nan)):
        run = functools.partial(fused_cross_entropy, target=labels, reduction=reduction)
        loss, dx = with_gradient(run, logits, dy)
        assert loss.item() == pytest.approx(value, nan_ok=True)
        assert not dx.any()


def test_extreme_logits(device):
    logits = torch.randn(6, 301, device=device)
    logits[0, 1:] = -math.inf
    logits[1, 100:] = torch.finfo(F32).min
    logits[2] = torch.finfo(F32).min
    logits[3] += 1e5
    logits[4] *= 30
    labels = torch.zeros(6, dtype=torch.long, device=device)
    check(logits, labels)
    logits[0, 7], logits[1, 300], logits[2] = math.nan, math.inf, -math.inf
    assert fused_cross_entropy(logits, labels, reduction="none")[:3].isnan().all()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("half_to_float", [False, True])
def test_every_apex_combination_trains(device, dtype, half_to_float):
    logits = LAYOUTS["transposed"](4 * torch.randn(6, 37, device=device, dtype=dtype))
    labels, dy = labels_for((6,), 37, device), torch.randn(6, device=device)
    before = dy.clone()

    def expected(labels):
        run = functools.partial(oracle.cross_entropy, reduction="none", label_smoothing=0.1)
        return with_gradient(lambda x: run(x, labels), logits.double(), dy)

    found = with_gradient(
        lambda x: SoftmaxCrossEntropyLoss.apply(x, labels, 0.1, -100, half_to_float), logits, dy
    )
    assert found[0].dtype is F32 and torch.equal(dy, before)
    for ours, wanted in zip(found, expected(labels)):
        assert_accurate(ours, wanted)

    labels = labels.clamp(min=0)
    losses, log_sum_exp = xentropy_cuda.forward(logits, labels, 0.1, half_to_float)
    assert log_sum_exp.dtype is (F32 if half_to_float else dtype)
    assert_accurate(log_sum_exp, logits.double().logsumexp(1))
    dx = xentropy_cuda.backward(dy, logits, log_sum_exp, labels, 0.1)
    for ours, wanted in zip((losses, dx), expected(labels)):
        assert_accurate(ours, wanted)


def test_apex_ignores_class_zero_by_default(device):
    labels, dy = torch.tensor([0, 1], device=device), torch.ones(2, device=device)
    logits = torch.randn(2, 5, device=device)
    losses, dx = with_gradient(lambda x: SoftmaxCrossEntropyLoss.apply(x, labels), logits, dy)
    assert losses[0] == 0 and losses[1] > 0
    assert not dx[0].any() and dx[1].all()
    assert re.fullmatch(r"\d\d\.\d\d\.\d\d", xentropy_cuda.__version__)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(3, 5, dtype=torch.long)}, "input must be floating-point"),
        ({"input": torch.ones(3, 0)}, "input must be"),
        ({"target": torch.ones(3, 5)}, "target must be integer class indices"),
        ({"target": torch.ones(4, dtype=torch.long)}, r"target .* of shape \(3,\)"),
        ({"target": torch.ones(3, dtype=torch.long, device="meta")}, "target .* on cpu"),
        ({"weight": torch.ones(4)}, r"weight .* of shape \(5,\)"),
        ({"weight": torch.ones(5, requires_grad=True)}, "weight requires a gradient"),
        ({"label_smoothing": 1.5}, "between 0 and 1"),
        ({"label_smoothing": math.nan}, "between 0 and 1"),
        ({"reduction": "average"}, "reduction must be"),
        ({"dtype": torch.long}, "dtype must be"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"input": torch.ones(3, 5), "target": torch.ones(3, dtype=torch.long), **change}
    with pytest.raises((RuntimeError, ValueError), match=message):
        fused_cross_entropy(**arguments)


def test_bad_arguments_of_apex_functions():
    logits, labels = torch.ones(3, 5), torch.ones(3, dtype=torch.long)
    with pytest.raises(RuntimeError, match=r"logits .* \[rows, classes\]"):
        SoftmaxCrossEntropyLoss.apply(logits[None], labels)
    with pytest.raises(RuntimeError, match="labels must be"):
        xentropy_cuda.forward(logits, labels[:2], 0.0, False)
    with pytest.raises(RuntimeError, match="max_log_sum_exp must be"):
        xentropy_cuda.backward(torch.ones(3), logits, torch.ones(2), labels, 0.0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, labels: fused_cross_entropy(x, labels, reduction="none"),
        lambda x, labels: SoftmaxCrossEntropyLoss.apply(x, labels, 0.0, -100),
        lambda x, labels: fused_linear_cross_entropy(
            x, torch.eye(8, device=x.device), labels, reduction="none"
        ),
    ],
)
def test_int32_labels_may_be_refilled_before_backward(device, loss):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    labels = torch.arange(4, dtype=torch.int32, device=device)
    losses = loss(x, labels)
    labels.zero_()
    losses.sum().backward()
    assert_accurate(x.grad, x.detach().double().softmax(1) - torch.eye(4, 8, device=device))
