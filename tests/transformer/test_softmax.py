"""The four softmax modules, and the functions and classes over them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import generic_scaled_masked_softmax_cuda
import scaled_masked_softmax_cuda
import scaled_softmax_cuda
import scaled_upper_triang_masked_softmax_cuda as causal_softmax_cuda
from apex import transformer
from apex._core import modes
from apex._transformer.cross_entropy import plans as loss_plans
from apex._transformer.softmax import launch, plans
from apex.transformer import AttnMaskType
from apex.transformer.functional import FusedScaleMaskSoftmax, fused_softmax
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS, assert_accurate
from tests.transformer import oracle
from tests.transformer.oracle import BF16, F16, F32, with_gradient


def fill(scores, mask):
    return scores.masked_fill(mask, -10000.0)


def module(dtype=F32, causal=False, scale=0.37, fusion=True, mask_func=fill):
    kind = AttnMaskType.causal if causal else AttnMaskType.padding
    return FusedScaleMaskSoftmax(dtype is F16, dtype is BF16, kind, fusion, mask_func, True, scale)


def check(x, mask=None, causal=False, scale=0.37, run=None, dy=None):
    dy = torch.randn_like(x) if dy is None else dy
    run = run or module(x.dtype, causal, scale)
    y, dx = with_gradient(lambda x: run(x, mask), x, dy)
    expected = oracle.softmax(x, scale, mask, causal)
    assert y.dtype is x.dtype and y.is_contiguous()
    assert_accurate(y, expected)
    assert not y[expected == 0].any()
    # A kernel's backward starts from the rounded y. It cancels, so it errs relative to dy.
    rounded, dy = (y if modes.takes_kernels(x) else expected).detach().double(), dy.double()
    expected = scale * rounded * (dy - (dy * rounded).sum(-1, keepdim=True))
    assert_accurate(dx, expected, expected + 1e-7 * (rounded * dy).abs().max())


def random_mask(shape, device):
    return torch.rand(shape, device=device) < 0.3


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [(1, BF16), (24, F16), (197, BF16), (2048, BF16), (4099, F32), (40000, BF16), (20001, F32)],
)
@pytest.mark.parametrize("kind", ["masked", "causal"])
def test_any_length(device, keys, dtype, kind):
    x = 4 * torch.randn(1, 2, 5, keys, device=device, dtype=dtype)
    mask = random_mask((1, 1, 5, keys), device) if kind == "masked" else None
    check(x, mask, kind == "causal")


@pytest.mark.parametrize("keys", [300, 512, 1000, 4096, 8192, 8193, 16384, 16391, 32768, 70003])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_every_layout_of_the_kernels(cuda, keys, dtype):
    x = 4 * torch.randn(2, 2, min(keys, 300), keys, device=cuda, dtype=dtype)
    check(x)
    check(x, random_mask((2, 1, *x.shape[2:]), cuda), causal=True)


@pytest.mark.parametrize("length", [7, 64, 197])
def test_the_future_has_no_influence(device, length):
    x, dy = torch.randn(2, 3, length, length, device=device, dtype=BF16)
    future = torch.ones(length, length, device=device).triu(1).bool()
    y = causal_softmax_cuda.forward(x, 0.5)
    dx = causal_softmax_cuda.backward(dy, y, 0.5)
    assert_accurate(y, oracle.softmax(x, 0.5, causal=True))
    assert not y.triu(1).any() and not dx.triu(1).any()
    x, dy, spoilt = (t.masked_fill(future, math.nan) for t in (x, dy, y))
    assert torch.equal(causal_softmax_cuda.forward(x, 0.5), y)
    assert torch.equal(causal_softmax_cuda.backward(dy, spoilt, 0.5), dx)


def test_any_shape_layout_and_mask(device):
    layouts = st.sampled_from(sorted(LAYOUTS))

    @given(
        st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 12), st.integers(1, 64)),
        st.lists(st.booleans(), min_size=1, max_size=4),
        st.tuples(layouts, layouts, layouts),
        st.sampled_from([F32, BF16]),
        st.booleans(),
    )
    def run(shape, broadcast, names, dtype, causal):
        mask_shape = [1 if one else size for one, size in zip(broadcast, shape[-len(broadcast) :])]
        tensors = (
            *torch.randn(2, *shape, device=device).to(dtype),
            random_mask(mask_shape, device),
        )
        x, dy, mask = (LAYOUTS[name](tensor) for name, tensor in zip(names, tensors))
        check(x, mask, causal, dy=dy)

    run()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 1, 5, 24), (1, 3, 5, 24), (2, 1, 1, 24), (2, 3, 5, 1)])
def test_broadcast_masks(device, monkeypatch, shape, layout):
    monkeypatch.setattr(launch, "_LARGE_MASK_BYTES", 1)  # Shared masks reorder the rows.
    x = torch.randn(2, 3, 5, 24, device=device)
    check(x, LAYOUTS[layout](random_mask(shape, device)), causal=True)


def test_a_uint8_mask_hides_where_it_is_one(device):
    x = torch.randn(1, 1, 4, 24, device=device)
    check(x, torch.randint(3, x.shape, device=device, dtype=torch.uint8))


@pytest.mark.parametrize("scale", [-2.0, 0.0, 1.0])
def test_hidden_means_zero_whatever_the_scores(device, scale):
    x = torch.randn(1, 1, 4, 24, device=device).round() - 20000
    mask = random_mask(x.shape, device)
    mask[0, 0, 1] = True
    x[0, 0, 2] = -1e38
    check(x.masked_fill(mask, math.nan), mask, scale=scale)


def test_nan_spoils_its_row_and_minus_infinity_hides(device):
    x = torch.randn(1, 1, 4, 24, device=device)
    x[..., 0, 3], x[..., 1, :], x[..., 2, 1:] = math.nan, -math.inf, -math.inf
    y = scaled_softmax_cuda.forward(x, 1.0)[0, 0]
    assert y[0].isnan().all() and not y[1].any() and y[2, 0] == 1 and y[3].isfinite().all()


@pytest.mark.parametrize("low", [scaled_masked_softmax_cuda, generic_scaled_masked_softmax_cuda])
def test_megatrons_calls(device, low):
    x, dy = torch.randn(2, 2, 2, 4, 24, device=device, dtype=F16)
    mask, scale, before = random_mask((2, 1, 4, 24), device), torch.tensor([0.1])[0], dy.clone()
    y = low.forward(oracle.leaf(x), mask, scale)
    assert not y.requires_grad
    assert_accurate(y, oracle.softmax(x, scale.item(), mask))
    assert torch.equal(low.backward(dy, y, scale), scaled_softmax_cuda.backward(dy, y, 0.1))
    assert torch.equal(dy, before)


def test_batch_per_block_is_apexs():
    table = {1: 256, 2: 128, 3: 64, 4: 64, 5: 32, 8: 32, 9: 16, 16: 16, 17: 8, 128: 8, 129: 4}
    for source in (scaled_masked_softmax_cuda, FusedScaleMaskSoftmax):
        assert {keys: source.get_batch_per_block(4, keys, 2, 2) for keys in table} == table


def test_functions_and_autograd_functions(device):
    x, mask = torch.randn(2, 2, 24, 24, device=device), random_mask((2, 1, 24, 24), device)
    f = fused_softmax
    for run in (f.ScaledMaskedSoftmax.apply, f.GenericScaledMaskedSoftmax.apply):
        check(x, mask, run=lambda x, mask, run=run: run(x, mask, 0.37))
    check(x, mask, run=lambda x, mask: f.generic_scaled_masked_softmax(x, mask, 0.37))
    check(x, mask, run=f.GenericFusedScaleMaskSoftmax(False, False, True, None, True, 0.37))
    check(x, run=lambda x, _: f.ScaledSoftmax.apply(x, 0.37))
    check(x, run=lambda x, _: f.scaled_masked_softmax(x, None, 0.37))
    check(x, causal=True, run=lambda x, _: f.scaled_upper_triang_masked_softmax(x, mask, 0.37))
    check(x[0], causal=True, run=lambda x, _: f.ScaledUpperTriangMaskedSoftmax.apply(x, 0.37))
    with torch.autocast(device.type, BF16):
        assert f.scaled_masked_softmax(x, mask, 1.0).dtype is BF16
        assert f.ScaledMaskedSoftmax.apply(x, mask, 1.0).dtype is F32
        assert module(F32)(x, mask).dtype is F32


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 24, 26])
def test_both_paths_of_the_class_agree(device, dtype, causal, queries):
    x = torch.randn(2, 2, queries, 24, device=device, dtype=dtype)
    mask = random_mask((2, 1, queries, 24), device)
    mask[0, 0, 0] = True
    for given_mask in (None, mask):
        expected = oracle.softmax(x, 0.37, given_mask, causal)
        for fusion in (True, False):
            y = module(dtype, causal, fusion=fusion)(x, given_mask)
            assert y.dtype is dtype
            assert_accurate(y, expected)


def test_mask_func_serves_other_masks_and_the_unfused_path():
    x, bias = torch.randn(2, 1, 2, 3, 5)
    added = module(scale=None, mask_func=torch.add)
    assert not added.is_kernel_available(bias, 1, 2, 3, 5)
    assert added.is_kernel_available(bias > 0, 1, 2, 3, 5)
    torch.testing.assert_close(added(x, bias), (x + bias).softmax(-1))
    generic = fused_softmax.GenericFusedScaleMaskSoftmax(False, False, False, fill, False, None)
    assert_accurate(generic(x, bias > 0), oracle.softmax(x, 1.0, bias > 0))


@pytest.mark.no_launch
@pytest.mark.parametrize("shape", [(0, 2, 4, 24), (2, 2, 0, 24), (2, 2, 4, 0)])
def test_empty_input(device, shape):
    x = torch.empty(shape, device=device)
    found = with_gradient(lambda x: fused_softmax.scaled_masked_softmax(x, x > 0, 1.0), x, x)
    assert [t.shape for t in found] == [shape, shape]


def test_lengths_share_a_few_variants():
    lengths = [*range(1, 5000), *range(5000, 300000, 997)]
    problems = [plans.Problem("bf16", length, causal=True) for length in lengths]
    assert len({plans.forward(problem).variant for problem in problems}) <= 20
    losses = [loss_plans.Problem("bf16", length) for length in lengths]
    assert len({loss_plans.backward(loss).variant for loss in losses}) <= 3


def test_enums():
    assert [kind.name for kind in transformer.LayerType] == ["encoder", "decoder"]
    assert transformer.AttnType.cross_attn.value == AttnMaskType.causal.value == 2
    assert transformer.enums.ModelType(1).name == "encoder_or_decoder"


X = torch.ones(2, 2, 4, 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: scaled_softmax_cuda.forward(X[0], 1.0), RuntimeError, "input must be"),
        (lambda: scaled_softmax_cuda.forward(X.long(), 1.0), RuntimeError, "floating-point"),
        (lambda: scaled_softmax_cuda.forward(X, torch.ones(2)), RuntimeError, "one element"),
        (lambda: module(scale=torch.ones(1).requires_grad_())(X, None), RuntimeError, "gradient"),
        (lambda: scaled_softmax_cuda.backward(X.half(), X, 1.0), RuntimeError, "dy must be"),
        (lambda: scaled_softmax_cuda.backward(X[:1], X, 1.0), RuntimeError, "dy must be"),
        (lambda: scaled_masked_softmax_cuda.forward(X, X.int(), 1.0), RuntimeError, "uint8"),
        (lambda: scaled_masked_softmax_cuda.forward(X, X.mT > 0, 1.0), RuntimeError, "broadcasts"),
        (lambda: scaled_masked_softmax_cuda.forward(X[:1], X > 0, 1.0), RuntimeError, "broadcasts"),
        (lambda: causal_softmax_cuda.forward(X[0], 1.0), RuntimeError, "square"),
        (lambda: module()(X[0], None), AssertionError, "input must be"),
        (lambda: FusedScaleMaskSoftmax(1, 1, None, 0, fill, 1, None), RuntimeError, "both set"),
        (lambda: FusedScaleMaskSoftmax(1, 0, None, 0, fill, 0, 2.0), RuntimeError, "in_fp32"),
        (lambda: FusedScaleMaskSoftmax(1, 0, 2, 1, fill, 1, None), ValueError, "attn_mask_type"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
