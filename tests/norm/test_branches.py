"""A branch that joins the residual stream, and the norm after it, against fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.normalization import adaptive_norm, add_branch
from tests.norm.oracle import BF16, F16, F32, doubled, exact_norm
from tests.support.numerics import assert_accurate

SHARED, SAMPLE, TOKEN, MIDDLE = range(4)


def check(device, shape, x=BF16, stream=BF16, by=SAMPLE, y=BF16, centered=True, p=0.0, gated=True):
    """Without a `stream` there is only a norm, and without `y` only a sum."""
    batch, tokens, cols = shape

    def draw(dtype, *size):
        return dtype and torch.empty(size, device=device).uniform_(-2, 3).to(dtype).requires_grad_()

    def run(x, residual):
        torch.manual_seed(1)
        gate, weight, bias = table.chunk(3, -1)  # As models make them.
        options = {"gate": gate if gated and stream else None, "dropout": p}
        if y is None:
            return [add_branch(x, residual, **options)]
        options.update(centered=centered, zero_centered_gamma=True, dtype=y)
        found = adaptive_norm(x, weight, bias, residual, **options)
        return found if stream else [found]

    table = draw(x, *[(), (batch, 1), (batch, tokens), (tokens,)][by], 3 * cols)
    leaves = [draw(x, *shape), table, *[draw(stream, *shape)] * bool(stream)]
    found = run(leaves[0], leaves[2] if stream else None)
    exact = list(map(doubled, leaves))
    h, (gate, weight, bias), expected = exact[0], exact[1].chunk(3, -1), []
    if stream:
        ones = torch.ones(shape, dtype=torch.float64, device=device)
        torch.manual_seed(1)  # In fp64 the mask is the reference's.
        h = h * add_branch(ones, 0 * ones, dropout=p)
        h = exact[2] + (h * gate if gated else h)
        assert_accurate(found[-1], h)
        h = h + (found[-1].double() - h).detach()  # What is normalized is the sum as stored.
        expected = [h]
    if y is not None:
        expected.insert(0, exact_norm(h, 1 + weight, bias, 1, 1e-5, centered))
        assert found[0].dtype == y
        assert_accurate(found[0], expected[0], ulps=32)
    grads = [draw(each.dtype, *shape).detach() for each in found]
    ours = torch.autograd.grad(found, leaves, grads, allow_unused=True)
    theirs = torch.autograd.grad(expected, exact, [g.double() for g in grads], allow_unused=True)
    for actual, wanted in zip(ours, theirs):
        assert (actual is None) == (wanted is None)
        if wanted is not None:
            assert_accurate(actual, wanted, ulps=64)


FORMS = {
    "modulated": {"stream": None, "y": F32},
    "gated": {"y": None},
    "dropout into an fp32 stream": {"stream": F32, "by": SHARED, "p": 0.3, "gated": False},
    "by token": {"x": F16, "stream": F16, "y": F16, "by": TOKEN, "centered": False, "p": 0.5},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(device, form):
    check(device, (3, 7, 264), **FORMS[form])


@given(batch=st.integers(1, 4), tokens=st.integers(1, 70), cols=st.sampled_from(range(8, 257, 8)))
def test_any_rows(device, batch, tokens, cols):
    check(device, (batch, tokens, cols), p=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("cols", [4, 12, 1000, 3072, 5120, 8192])
def test_widths(device, cols):
    check(device, (2, 9, cols), p=0.1)


@pytest.mark.parametrize("cols", [768, 1536, 3072, 5120, 8192])
@pytest.mark.parametrize("form", FORMS)
def test_enough_rows_to_keep_every_block_looping(cuda, form, cols):
    check(cuda, (2, 2**22 // cols + 3, cols), **FORMS[form])


@pytest.mark.no_launch
@pytest.mark.parametrize(("shape", "by"), [((2, 3, 7), SAMPLE), ((2, 3, 8), MIDDLE)], ids=str)
def test_what_the_kernels_do_not_take(device, shape, by):
    check(device, shape, by=by, p=0.25)
    empty = torch.zeros(2, 0, 8, device=device)
    assert adaptive_norm(empty, residual=empty, dropout=0.5)[0].shape == empty.shape


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_dropout_is_even_and_new_in_each_call(device, p):
    ones = torch.ones(256, 256, device=device, dtype=BF16)
    first, second = (add_branch(ones, 0 * ones, dropout=p) != 0 for _ in range(2))
    kept = first.float()
    assert kept.mean().item() == pytest.approx(1 - p, abs=0.01)
    for other in (second, *(first.roll(step, 1) for step in (1, 4, 8)), first.roll(1, 0)):
        assert (kept * other).mean().item() == pytest.approx((1 - p) ** 2, abs=0.01)


def test_a_frozen_gate_keeps_no_branch(device):
    x, residual = torch.randn(2, 3, 7, 264, device=device, dtype=BF16, requires_grad=True)
    gate, saved = torch.randn(264, device=device, dtype=BF16), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: gate):
        add_branch(x, residual, gate=gate)
    assert device.type == "cpu" or [tensor.shape for tensor in saved] == [gate.shape]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(3, 8)}, r"weight must be .* broadcasts to \(2, 8\)"),
        ({"bias": torch.ones(2, 1)}, "bias must be .* ends in 8"),
        ({"gate": torch.ones(8)}, "residual must be given"),
        ({"dropout": 0.5}, "residual must be given"),
        ({"residual": torch.ones(8)}, r"residual must be .* \(2, 8\)"),
        ({"residual": torch.ones(2, 8), "dropout": 1.5}, "dropout must be between 0 and 1"),
        ({"eps": -1.0}, "eps must be zero or positive"),
        ({"dtype": torch.int32}, "floating-point torch.dtype"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        adaptive_norm(torch.ones(2, 8), **arguments)
