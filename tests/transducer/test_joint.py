"""The transducer joint against its formula, and its dropout against chance."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import transducer_joint_cuda
from apex.contrib.transducer import TransducerJoint
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS, assert_accurate
from tests.transducer import oracle


def batch(device, f_len, g_len, width, dtype=torch.float32, integers=torch.int32):
    f, g = [torch.randn(len(n), max(*n, 1), width, device=device) for n in (f_len, g_len)]
    return (f.to(dtype), g.to(dtype), *oracle.lengths(device, f_len, g_len, dtype=integers))


def check(f, g, f_len, g_len, packed=False, relu=False, p=0.0, layout="contiguous", **keywords):
    cells, ends = oracle.inside(f_len, g_len, f.shape[1], g.shape[1]), oracle.offsets(f_len, g_len)
    module = TransducerJoint(packed, relu, p > 0, dropout_prob=p, probe_mask=True, **keywords)
    sums = f.double()[:, :, None] + g.double()[:, None]
    f, g, f_len, g_len = map(LAYOUTS[layout], (f, g, f_len, g_len))
    h = module(f.requires_grad_(), g.requires_grad_(), f_len, g_len, ends, ends[-1])
    mask = torch.ones_like(sums)
    if relu or p:
        (probe,) = module.mask_probe
        assert (probe.dtype, probe.shape) == (torch.uint8, h.shape)
        mask[cells] = (probe if packed else probe[cells]).double()
        allowed = (sums > 0 if relu else sums == sums)[cells]
        assert (mask[cells] <= allowed).all() if p else (mask[cells] == allowed).all()
    else:
        assert module.mask_probe is None
    dh = torch.randn_like(sums).to(f.dtype).masked_fill(~cells[..., None], math.nan)
    exact = oracle.joint(f, g, cells, mask / (1 - p), dh)
    assert_accurate(h, exact[0][cells] if packed else exact[0])
    gradients = torch.autograd.grad(h, (f, g), LAYOUTS[layout](dh[cells] if packed else dh))
    for found, expected in zip(gradients, exact[1:]):
        assert_accurate(found, expected)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_formula(device, dtype, packed):
    check(*batch(device, [70, 33, 0], [3, 10, 2], 264, dtype), packed)


@pytest.mark.parametrize(("relu", "p"), [(True, 0.0), (False, 0.3), (True, 0.3)])
def test_masks_with_any_tuning(device, relu, p):
    inputs = batch(device, [37, 5], [3, 9], 16, torch.float16)
    check(*inputs, True, relu, p, opt=0)
    check(*inputs, False, relu, p, fwd_tile_size=1)


@given(
    sizes=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 11)), min_size=1, max_size=3),
    width=st.sampled_from([1, 8, 35, 40]),
    packed=st.booleans(),
    layout=st.sampled_from(sorted(LAYOUTS)),
    integers=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_batch(device, sizes, width, packed, layout, integers):
    check(*batch(device, *zip(*sizes), width, integers=integers), packed, layout=layout)


def test_dropout_is_fair_and_independent(device):
    f, g, f_len, g_len = batch(device, [32, 32], [16, 16], 64, torch.float16)
    module = TransducerJoint(dropout=True, dropout_prob=0.3)
    first, second = [(module(f * 0, g * 0 + 1, f_len, g_len) == 0).double() - 0.3 for _ in range(2)]
    noise = 4.5 / math.sqrt(first.numel())
    assert first.mean().abs() < noise * math.sqrt(0.21)
    neighbours = [first.roll(1, dim) for dim in (1, 2)] + [first.roll(n, 3) for n in range(1, 9)]
    for other in (second, *neighbours):
        assert (first * other).mean().abs() < noise * 0.21


def test_dropout_follows_the_seed_and_the_mode(device):
    inputs = batch(device, [4], [3], 8, torch.float16)
    module, results = TransducerJoint(dropout=True, dropout_prob=0.5), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(module(*inputs))
    assert torch.equal(*results)
    assert torch.equal(module.eval()(*inputs), TransducerJoint()(*inputs))
    assert not TransducerJoint(dropout=True, dropout_prob=1)(*inputs).any()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("which", "value"), [(0, 6), (0, -1), (1, 5), (1, 2**32 + 4)])
def test_a_wrong_length_is_refused(host_device, which, value, packed):
    f, g, *lengths = batch(host_device, [5, 4], [4, 3], 8, integers=torch.int64)
    packing, words = (oracle.offsets(*lengths), 32), ("f_len .* 0 to 5", "g_len .* 0 to 4")[which]
    lengths[which][0] = value
    with pytest.raises(RuntimeError, match=f"^{words}, got {value}$"):
        TransducerJoint(packed)(f, g, *lengths, *packing)


def test_a_packed_batch_with_rows_to_spare(device):
    f, g, f_len, g_len = batch(device, [5, 4], [4, 3], 8)
    module, ends = TransducerJoint(pack_output=True), oracle.offsets(f_len, g_len)
    right, long = [module(f, g, f_len, g_len, ends, rows) for rows in (32, 99)]
    assert torch.equal(long[:32], right) and (long[32:] == -1).all()


def test_a_packed_batch_that_is_too_small_is_refused(host_device):
    f, g, f_len, g_len = batch(host_device, [5, 4], [4, 3], 8)
    with pytest.raises(RuntimeError, match="batch_offset must be from 0 to 30, got 32"):
        TransducerJoint(pack_output=True)(f, g, f_len, g_len, oracle.offsets(f_len, g_len), 30)


@pytest.mark.no_launch
def test_bad_arguments(device):
    f, g, f_len, g_len = batch(device, [5, 4], [4, 3], 8)
    with pytest.raises(ValueError, match="needs both batch_offset and packed_batch"):
        TransducerJoint(pack_output=True)(f, g, f_len, g_len)
    for other in (g[..., :4], g[:1], g.half()):
        with pytest.raises(RuntimeError, match=r"g must be torch.float32 of shape \[2, steps, 8\]"):
            TransducerJoint()(f, other, f_len, g_len)
    with pytest.raises(RuntimeError, match="g_len must be integers of shape"):
        TransducerJoint()(f, g, f_len, g_len[:1])
    with pytest.raises(RuntimeError, match="dropout_prob must be between 0 and 1"):
        TransducerJoint(dropout=True, dropout_prob=2)(f, g, f_len, g_len)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_low_level_module(device, masked, packed):
    f, g, f_len, g_len = batch(device, [5, 4], [4, 3], 16, torch.float16)
    cells = oracle.inside(f_len, g_len, 5, 4)
    lengths = (f_len, g_len, oracle.offsets(f_len, g_len) if packed else torch.empty(0))
    h, *masks = transducer_joint_cuda.forward(f, g, *lengths, 32, 1, packed, masked, masked, 0.5, 4)
    dh = torch.randn(2, 5, 4, 16).to(f)
    factor = torch.ones_like(dh)
    for mask in masks:
        factor[cells] = 2 * (mask if packed else mask[cells]).half()
    grads = [dh[cells] if packed else dh, *masks]
    df, dg = transducer_joint_cuda.backward(grads, *lengths, 5, 4, packed, 2.0)
    exact = oracle.joint(f, g, cells, factor, dh)
    assert len(masks) == masked
    for found, expected in zip((h, df, dg), (exact[0][cells] if packed else exact[0], *exact[1:])):
        assert_accurate(found, expected)


def test_a_cuda_graph_holds_both_passes_and_drops_anew(cuda):
    """Capture fails unless every launch goes to the current stream."""
    f, g, f_len, g_len = batch(cuda, [9], [4], 64)
    module, graph = TransducerJoint(dropout=True, dropout_prob=0.5), torch.cuda.CUDAGraph()

    def step():
        leaf = f.detach().requires_grad_()
        h = module(leaf, g, f_len, g_len)
        return h.detach(), torch.autograd.grad(h.sum(), leaf)[0]

    step()
    with torch.cuda.graph(graph):
        h, df = step()
    seen = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(df, 2.0 * (h != 0).sum(2))
        seen.append(h.clone())
    assert not torch.equal(*seen)


@pytest.mark.slow
def test_more_than_two_billion_elements(cuda):
    inputs = batch(cuda, [70], [30], 512, torch.bfloat16)
    count = 2**31 // (70 * 30 * 512) + 2
    f, g, f_len, g_len = [t.expand(count, *t.shape[1:]).contiguous() for t in inputs]
    h = TransducerJoint(relu=True)(f.requires_grad_(), g.requires_grad_(), f_len, g_len)
    for found in (h, *torch.autograd.grad(h, (f, g), h.detach())):
        assert torch.equal(found[-1], found[0])
