"""Our own attention kernels on odd layouts and extreme values, against fp64."""

import math
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fmhalib
from apex._core.compat import TORCH_VERSION
from apex.attention import varlen_attention
from apex.contrib.fmha import FMHAFun
from tests.attention.checking import randn
from tests.attention.test_hopper import results
from tests.attention.test_varlen import bounds_of, by_formula

pytestmark = pytest.mark.skipif(TORCH_VERSION < (2, 8), reason="needs PyTorch 2.8")
BF16, FP16 = torch.bfloat16, torch.float16
NAMES = ("out", "dq", "dk", "dv", "dsinks")


def exact(leaves, dout, lengths, keys=None, **options):
    wide = [x.detach().cpu().double().requires_grad_() for x in leaves]
    return results(wide, dout.cpu(), by_formula(lengths, keys or lengths, **options))


def attention(device, lengths, keys=None, **options):
    if keys:
        options.update(key_bounds=bounds_of(keys, device), longest_key=max(keys))
    bounds, longest = bounds_of(lengths, device), max(lengths)
    return lambda q, k, v, z=None: varlen_attention(q, k, v, bounds, longest, sinks=z, **options)


def close(found, right, note=""):
    """As a whole and in each token, so that one wrong row shows."""
    for name, a, b in zip(NAMES, found, right):
        a, b = a.detach().cpu().double().reshape(len(a), -1), b.reshape(len(b), -1)
        assert a.isfinite().all(), (name, note, f"{int((~a.isfinite()).sum())} not finite")
        errors, sizes = (a - b).norm(dim=1), b.norm(dim=1)
        assert errors.norm() <= 0.025 * sizes.norm() + 1e-4 * b.numel() ** 0.5, (name, note)
        bad = errors > 0.08 * (sizes + sizes.square().mean().sqrt()) + 1e-3
        assert not bad.any(), (name, note, bad.nonzero().flatten().tolist()[:9])


def make(device, lengths, keys=None, heads=4, key_heads=2, width=64, dtype=BF16):
    leaves = [randn(device, dtype, sum(lengths), heads, width)]
    leaves += [randn(device, dtype, sum(keys or lengths), key_heads, width) for _ in range(2)]
    return leaves, torch.randn_like(leaves[0])


def probe(device, leaves, dout, lengths, keys=None, **options):
    [torch.full_like(leaf, math.nan) for leaf in leaves * 4]  # What is unwritten then shows.
    found = results(leaves, dout, attention(device, lengths, keys, **options))
    close(found, exact(leaves, dout, lengths, keys, **options), options)


@pytest.mark.parametrize(
    "values",
    [
        [-1e10, -1e12, -1e15, -1e18, -1e20, -1e25, -1e30, -1e35],
        [1e10, 1e15, 1e20, 1e30, 3e38, 0, 0, 0],
    ],
    ids=["very low", "very high"],
)
def test_extreme_sinks(hopper, values):
    """The first queries see no key."""
    leaves, dout = make(hopper, [9, 5], [4, 20], heads=8)
    leaves.append(torch.tensor(values, device=hopper, requires_grad=True))
    probe(hopper, leaves, dout, [9, 5], [4, 20], causal=True)


@pytest.mark.parametrize("width", [64, pytest.param(128, marks=pytest.mark.slow)])
def test_huge_scores(hopper, width):
    """Each softmax is one-hot, so q and k get no gradient but rounding's."""
    (q, k, v), dout = make(hopper, [70], width=width)
    for size in (300, 3e3, 1e5):
        leaves = [*((size * x.detach()).requires_grad_() for x in (q, k)), v]
        found = results(leaves, dout, attention(hopper, [70]))
        assert all(x.isfinite().all() for x in found)
        for ours, right in zip(found[::3], exact(leaves, dout, [70])[::3]):
            assert (ours.cpu() - right).norm() < 0.004 * right.norm(), size


def test_nan_in_keys_without_queries(hopper):
    """Spare keys stand in a sequence of their own, which has no query."""
    leaves, dout = make(hopper, [9, 0], [20, 12])
    leaves[1].data[20:] = leaves[2].data[20:] = math.nan
    probe(hopper, leaves, dout, [9, 0], [20, 12])


def test_fmhalib_backward_on_two_streams(h100):
    """They share S, in which backward must then not count its tasks."""
    qkv, bounds = randn(h100, BF16, 8192, 3, 8, 64).detach(), bounds_of([512] * 16, h100)
    out = FMHAFun.apply(qkv, bounds, 0.0, 512, True)
    saved = fmhalib.fwd(qkv, bounds, 0.0, 512, True, None)[1]
    douts, streams = [torch.randn_like(out) for _ in range(2)], [torch.cuda.Stream() for _ in "ab"]
    alone = [fmhalib.bwd(dout, qkv, saved, bounds, 0.0, 512)[0] for dout in douts]
    for turn in range(4):
        found, gate = [], torch.cuda.Event()
        torch.cuda.synchronize()
        torch.cuda._sleep(20_000_000)
        gate.record()
        for stream, dout in zip(streams, douts):
            with torch.cuda.stream(stream):
                torch.full_like(qkv, math.nan)
                stream.wait_event(gate)
                found.append(fmhalib.bwd(dout, qkv, saved, bounds, 0.0, 512)[0])
        torch.cuda.synchronize()
        assert all(map(torch.equal, found, alone)), turn


def test_ordinary_sinks_beside_blind_rows(h100):
    leaves, dout = make(h100, [70, 5, 3], [4, 140, 0], heads=6, width=128)
    low = torch.finfo(torch.float32).min
    leaves.append(torch.tensor([-math.inf, low, -1e4, 0, 8, 1e4], device=h100, requires_grad=True))
    probe(h100, leaves, dout, [70, 5, 3], [4, 140, 0], causal=True)


@pytest.mark.parametrize("width", [64, 128])
def test_layouts_of_heads_and_of_the_gradient(h100, width):
    """All with one shape and one set of options, so that they share a key among the launches."""
    t, h, w = 75, 2, width

    def new(*shape):
        return torch.randn(shape).to(h100, BF16)

    def fenced():
        x = new(t + 2, h + 1, w + 16).fill_(math.nan)[1:-1, 1:, 8:-8]
        return x.copy_(new(t, h, w))

    layouts = [
        lambda: new(t, h, w),
        lambda: new(h, t, w).transpose(0, 1),
        lambda: new(w, h, t).permute(2, 1, 0),
        lambda: new(t, 1, w).expand(t, h, w),
        lambda: new(t * h * w + 3)[3:].view(t, h, w),
        lambda: new(t, h, w + 4)[..., :w],
        lambda: new(t * 8 + 2 * w).as_strided((t, h, w), (8, 16, 1)),  # Rows overlap.
        fenced,
    ]
    for i, layout in enumerate(layouts):
        leaves = [layouts[(i + j) % len(layouts)]().requires_grad_() for j in (1, 2, 3)]
        probe(h100, leaves, layout(), [5, 70], causal=True)
    for dout in (new(1, h, w), new(1, 1, 1), torch._neg_view(new(t, h, w))):
        probe(h100, leaves, dout.expand(t, h, w), [5, 70], causal=True)


def test_rows_that_lie_far_apart(h100):
    """The tensor map's address must wrap around for any stride. This takes 320 MB."""
    memory = torch.empty(5, 2**25 + 8, dtype=BF16, device=h100)
    x = memory[:, -4 * 128 :].view(5, 4, 2, 64).copy_(torch.randn(5, 4, 2, 64))
    probe(h100, [x[:, i].detach().requires_grad_() for i in range(3)], x[:, 3], [2, 3])


@pytest.mark.parametrize("width", [8, 40, 72, 136, 192])
def test_padded_widths_beside_nan(h100, width):
    leaves, dout = make(h100, [66, 3], heads=3, key_heads=1, width=width + 8)
    for x in (*leaves, dout):
        x.data[..., width:] = math.nan
    leaves = [x.detach()[..., :width].requires_grad_() for x in leaves]
    probe(h100, leaves, dout[..., :width], [66, 3], causal=True)


def test_one_shape_with_other_options(h100):
    leaves, dout = make(h100, [140, 9])
    windows = [(0, 0), (0, None), (None, 0), (1, 0), (63, 64), (138, 138), (2**31, 2**70)]
    cases = [{}, {"scale": 0.3}, {"scale": 1e-20}, {"causal": True}]
    for options in [*cases, *({"window": window} for window in windows), *cases[:2]]:
        probe(h100, leaves, dout, [140, 9], **options)
    for lengths in ([9, 140], [140, 0, 9], [140, 9]):
        probe(h100, leaves, dout, lengths)


@pytest.mark.parametrize("width", [64, 128])
def test_narrow_windows_over_other_keys(h100, width):
    """Whole tiles of queries see no key, and whole tiles of keys no query."""
    lengths, keys = [270, 2, 0, 65], [3, 280, 130, 0]
    leaves, dout = make(h100, lengths, keys, heads=3, key_heads=1, width=width)
    for window in ((0, 0), (1, 64), (128, None), (None, 127)):
        probe(h100, leaves, dout, lengths, keys, window=window)


@pytest.mark.parametrize(("width", "softcap"), [(64, None), (128, None), (128, 2.0)])
def test_poisoned_neighbours(h100, width, softcap):
    """NaN and inf in q, k, v and dout of every other sequence, with sinks, groups and a window."""
    lengths, keys = [3, 70, 65, 2, 130, 5], [66, 9, 1, 70, 129, 5]
    leaves, dout = make(h100, lengths, keys, width=width)
    leaves.append(randn(h100, torch.float32, 4))
    options = {"window": (70, 3), "softcap": softcap}
    right = exact(leaves, dout, lengths, keys, **options)
    of_q, of_k = (
        (torch.arange(6) % 2 == 0).repeat_interleave(torch.tensor(n)) for n in (lengths, keys)
    )
    for poison in (math.nan, math.inf):
        for x, good in zip((dout, *leaves), (of_q, of_q, of_k, of_k)):
            x.data[~good.to(h100)] = poison
        found = results(leaves, dout, attention(h100, lengths, keys, **options))
        close(
            *(
                [x.cpu()[good] for x, good in zip(xs, (of_q, of_q, of_k, of_k))]
                for xs in (found, right)
            )
        )


def test_soft_caps_small_and_large(h100):
    leaves, dout = make(h100, [140, 9], [70, 30], width=128)
    for softcap, scale in ((1000.0, None), (50.0, 0.3), (0.5, 1.0)):
        probe(h100, leaves, dout, [140, 9], [70, 30], softcap=softcap, scale=scale, causal=True)


@pytest.mark.parametrize("width", [64, 128])
def test_all_scores_far_below_zero(h100, width):
    """The zeros that stand for rows after a sequence then weigh infinitely much, unless hidden."""
    leaves, dout = make(h100, [70, 5], width=width)
    leaves[0].data[..., 0], leaves[1].data[..., 0] = 48, -48
    found = results(leaves, dout, attention(h100, [70, 5]))
    assert all(x.isfinite().all() for x in found)
    close(*([x[..., 1:] for x in xs] for xs in (found, exact(leaves, dout, [70, 5]))))


def test_the_most_sequences(h100):
    lengths = [0] * 65535
    for place in (0, 65534, *random.Random(0).sample(range(65535), 40)):
        lengths[place] = 1 + place % 7
    leaves, dout = make(h100, lengths)
    found = results(leaves, dout, attention(h100, lengths, causal=True))
    close(found, exact(leaves, dout, [n for n in lengths if n], causal=True))


@pytest.mark.parametrize("lengths", [[3, 66], [0, 0]], ids=["some", "none"])
def test_nan_after_the_last_sequence(h100, lengths):
    qkv, bounds, end = randn(h100, BF16, 80, 3, 2, 64), bounds_of(lengths, h100), sum(lengths)
    dout = torch.randn_like(qkv[:, 0])
    qkv.data[end:] = dout[end:] = math.nan
    high = results([qkv], dout, lambda x: FMHAFun.apply(x, bounds, 0.0, 66, True))
    low, saved = fmhalib.fwd(qkv, bounds, 0.0, 66, True, None)
    for out, dqkv in (high, (low, fmhalib.bwd(dout, qkv, saved, bounds, 0.0, 66)[0])):
        assert not out[end:].any() and not dqkv[end:].any()
        if end:
            right = exact(qkv[:end].unbind(1), dout[:end], lengths)
            close((out[:end], *dqkv[:end].unbind(1)), right)


def test_changes_between_forward_and_backward_raise(hopper):
    for place in range(6):
        (leaves, dout), bounds = make(hopper, [4, 5]), bounds_of([4, 5], hopper)
        sinks = randn(hopper, torch.float32, 4)
        out = varlen_attention(*leaves, bounds, 5, sinks=sinks)
        (*leaves, sinks, bounds, out)[place].detach().mul_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            out.backward(dout)


@pytest.mark.parametrize("how", ["checkpoint", "offload", "moved"])
def test_saved_tensors_that_travel(h100, how):
    def moved(x):
        flipped = x.new_empty(x.numel() + 1)[1:].view(x.shape[::-1])
        return flipped.permute(*reversed(range(x.dim()))).copy_(x.detach())

    leaves, dout = make(h100, [70, 5])
    leaves.append(randn(h100, torch.float32, 4))
    attend, graph = attention(h100, [70, 5], causal=True), torch.autograd.graph

    def run(*given):
        if how == "checkpoint":
            return checkpoint(attend, *given, use_reentrant=False)
        moving = graph.saved_tensors_hooks(moved, lambda x: x)
        with graph.save_on_cpu(True) if how == "offload" else moving:
            return attend(*given)

    close(results(leaves, dout, run), exact(leaves, dout, [70, 5], causal=True))


def test_two_streams_share_a_launch(h100):
    lengths = [130, 70] * 4
    cases, found = [make(h100, lengths, heads=16) for _ in range(2)], []
    attend = attention(h100, lengths, causal=True)
    torch.cuda.synchronize()
    for leaves, dout in cases:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # A launch on another stream would come too early.
            found.append(
                results([x.detach().clone().requires_grad_() for x in leaves], dout, attend)
            )
    torch.cuda.synchronize()
    for ours, (leaves, dout) in zip(found, cases):
        close(ours, exact(leaves, dout, lengths, causal=True))


def test_a_graph_takes_new_values_and_both_bounds(h100):
    """With a window, sinks, strided bounds and a head that must be copied."""
    leaves, dout = make(h100, [200], [260], width=128)
    leaves[2] = randn(h100, BF16, 260, 1, 128)
    leaves.append(randn(h100, torch.float32, 4))
    both = torch.stack((bounds_of([50] * 4, h100), bounds_of([65] * 4, h100)), 1)

    def attend(q, k, v, z):
        apart = {"key_bounds": both[:, 1], "longest_key": 260, "window": (70, 2)}
        return varlen_attention(q, k, v.expand(k.shape), both[:, 0], 200, sinks=z, **apart)

    def step():
        return results([x.detach().requires_grad_() for x in leaves], dout, attend)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    for lengths, keys in (([200, 0, 0, 0], [9, 0, 0, 251]), ([1, 0, 150, 49], [130, 1, 129, 0])):
        both.copy_(torch.stack((bounds_of(lengths), bounds_of(keys)), 1))
        [x.data.normal_() for x in (*leaves, dout)]
        graph.replay()
        close(found, exact(leaves, dout, lengths, keys, window=(70, 2)))


def test_fp16_gradients_under_a_large_loss_scale(h100):
    leaves, dout = make(h100, [140, 9], dtype=FP16)
    probe(h100, leaves, dout * 512, [140, 9], causal=True)
