import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from apex.linear_attention import causal_conv1d
from tests.linear_attention.steps import check, sliced
from tests.support.numerics import LAYOUTS
from tests.support.refusals import assert_refused_on_gpu


def formula(x, weight, bias=None, activation="silu", lengths=None):
    if lengths is not None:
        *parts, rest = x.split([*lengths, x.shape[1] - sum(lengths)], 1)
        parts = [formula(part, weight, bias, activation) for part in parts if part.shape[1]]
        return torch.cat([*parts, torch.zeros_like(rest)], 1)
    padded = F.pad(x.transpose(1, 2), (weight.shape[1] - 1, 0))
    y = F.conv1d(padded, weight[:, None], bias, groups=len(weight)).transpose(1, 2)
    return F.silu(y) if activation else y


def bounds_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def inputs(device, shape, taps=4, dtype=torch.float32, weights=torch.float32):
    parameters = torch.randn(shape[2], taps), torch.randn(shape[2])
    return torch.randn(shape).to(device, dtype), *(p.to(device, weights) for p in parameters)


@pytest.mark.parametrize("shape", [(2, 131, 136), (70, 1, 4), (37, 3, 4)])
def test_rows_are_sequences(device, shape):
    check(causal_conv1d, formula, inputs(device, shape))


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), sliced])
def test_any_layout_is_read(device, layout):
    check(causal_conv1d, formula, inputs(device, (2, 9, 8)), layout)


@pytest.mark.parametrize(
    ("channels", "taps", "dtype", "weights", "activation", "trained"),
    [
        (8, 4, torch.bfloat16, torch.bfloat16, "silu", None),
        pytest.param(8, 4, torch.bfloat16, torch.float32, "silu", [0], marks=pytest.mark.slow),
        pytest.param(6, 3, torch.float16, torch.float16, None, [1], marks=pytest.mark.slow),
        pytest.param(5, 1, torch.float32, torch.float32, "silu", [2], marks=pytest.mark.slow),
        pytest.param(4, 8, torch.float32, torch.float32, None, None, marks=pytest.mark.slow),
    ],
)
def test_other_forms(device, channels, taps, dtype, weights, activation, trained):
    given = inputs(device, (2, 70, channels), taps, dtype, weights)
    ours, exact = (lambda *x, f=f: f(*x, activation=activation) for f in (causal_conv1d, formula))
    check(ours, exact, given, trained=trained)


@given(st.lists(st.sampled_from([0, 1, 2, 3, 26, 29, 32, 61]), max_size=9), st.integers(0, 40))
def test_packed_sequences_stay_apart_and_spare_tokens_are_not_read(device, lengths, spare):
    lengths = [*lengths, 5]
    x, weight, bias = inputs(device, (1, sum(lengths) + spare, 4))
    x[:, sum(lengths) :] = float("nan")
    check(
        lambda *given: causal_conv1d(*given, bounds=bounds_of(lengths, device)),
        lambda *given: formula(*given, lengths=lengths),
        (x, weight, bias),
    )


def test_nan_stays_in_its_sequence(device):
    x, weight, _ = inputs(device, (1, 12, 4))
    x[:, 4:8] = float("nan")
    y = causal_conv1d(x.requires_grad_(), weight, bounds=bounds_of([4, 4, 4], device))
    for found in (y, *torch.autograd.grad(y.sum(), x)):
        assert found.isnan().all(2)[0].tolist() == [False] * 4 + [True] * 4 + [False] * 4


@pytest.mark.no_launch
def test_no_tokens_give_zero_gradients(device):
    x, weight, bias = (t.requires_grad_() for t in inputs(device, (2, 0, 4)))
    causal_conv1d(x, weight, bias).sum().backward()
    assert x.grad.shape == x.shape and not weight.grad.any() and not bias.grad.any()


BAD_BOUNDS = {
    (1, 9): "the first of bounds must be from 0 to 0, got 1",
    (0, 5, 4, 9): "each of bounds, given the one before it, must be from 5 to 9, got 4",
    (0, 10): "each of bounds, given the one before it, must be from 0 to 9, got 10",
}


def run_with(device, bounds):
    bounds = torch.tensor(bounds, dtype=torch.int32, device=device)
    causal_conv1d(*inputs(device, (1, 9, 4)), bounds=bounds)


@pytest.mark.parametrize("bounds", BAD_BOUNDS)
def test_bad_bounds_are_refused(host_device, bounds):
    with pytest.raises(RuntimeError, match=BAD_BOUNDS[bounds]):
        run_with(host_device, bounds)


@pytest.mark.no_launch
def test_bad_bounds_stop_a_gpu(cuda):
    assert_refused_on_gpu(BAD_BOUNDS[0, 10], run_with, (0, 10))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": torch.ones(9, 4)}, r"x must be .* \[batch, tokens, channels\]"),
        ({"weight": torch.ones(5, 4)}, r"weight must be of shape \[4, "),
        ({"bias": torch.ones(4).half()}, "bias must be torch.float32"),
        ({"bounds": torch.tensor([0, 9])}, "bounds must be int32"),
        ({"bounds": torch.tensor([0, 9]).int()}, "x must be a batch of one row"),
        ({"activation": "relu"}, 'activation must be "silu" or None'),
    ],
)
def test_bad_arguments_are_named(change, words):
    with pytest.raises((RuntimeError, ValueError), match=words):
        causal_conv1d(**{"x": torch.ones(2, 9, 4), "weight": torch.ones(4, 4), **change})
