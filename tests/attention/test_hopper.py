"""Our own attention kernels, on the emulator and on a Hopper GPU."""

import math
import random

import pytest
import torch

import fmhalib
from apex import FallbackWarning
from apex._attention.varlen.hopper import plans, route
from apex._core import gpu
from apex._core.compat import TORCH_VERSION
from apex._core.dispatch import CALLS
from apex._core.errors import CompileError
from apex.attention import varlen_attention, varlen_attention_is_fused
from apex.contrib.fmha import FMHAFun
from tests.attention.checking import assert_matches, formula, randn
from tests.attention.conftest import require_hopper
from tests.attention.test_varlen import bounds_of, by_formula, check, one_sequence

pytestmark = pytest.mark.skipif(TORCH_VERSION < (2, 8), reason="needs PyTorch 2.8")
BF16 = torch.bfloat16


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


SHORT, OTHER = [5, 0, 140, 1], {"lengths": [70, 3, 0, 9], "key_lengths": [20, 0, 4, 150]}
CASES = {
    "grouped": {"lengths": SHORT, "causal": True, "key_heads": 1},
    "other keys": {**OTHER, "causal": True, "sinks": True},
    "window": {"lengths": [200, 2], "window": (66, 3), "key_heads": 2},
}


@pytest.mark.parametrize("width", [64, slow(128), slow(256), slow(72)])
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(hopper, case, width):
    check(hopper, BF16, width=width, **CASES[case])


@pytest.mark.slow
def test_a_soft_cap_in_fp16(hopper):
    check(hopper, torch.float16, width=128, softcap=1.5, sinks=True, **CASES["grouped"])


def test_one_task_sums_a_whole_group(hopper, monkeypatch):
    monkeypatch.setattr(plans, "heads_of_a_key_task", lambda group, *others: group)
    check(hopper, BF16, width=64, **CASES["grouped"])


def test_a_nan_stays_in_its_sequence_and_heads_are_read_in_place(hopper):
    x, bounds = randn(hopper, BF16, 3, 1, 20, 64), bounds_of([3, 9, 8], hopper)
    x.data[:, :, 3:12] = math.nan
    out = varlen_attention(*x.transpose(1, 2), bounds, 9)
    assert out.grad_fn.saved_tensors[0].data_ptr() == x.data_ptr()
    (dx,) = torch.autograd.grad(out, x, out.detach())
    for found in (out, dx.transpose(0, 2)):
        assert found[:3].isfinite().all() and found[12:].isfinite().all()


def test_backward_runs_twice_and_may_be_recorded(hopper):
    x = randn(hopper, BF16, 9, 1, 64)
    out = varlen_attention(x, x, x, bounds_of([4, 5], hopper), 5)
    first, second = (torch.autograd.grad(out.sum(), x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    (recorded,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    assert recorded.requires_grad  # So a second derivative is right, or raises.
    assert (recorded - first).norm() < 0.02 * first.norm()


def test_a_call_like_an_earlier_one_may_lie_elsewhere(hopper):
    """It skips its checks, but neither those of its bounds nor those of its addresses."""
    memory = randn(hopper, BF16, 3, 9 * 64 + 8)
    for start, lengths in ((0, [4, 5]), (8, [5, 4]), (3, [5, 4])):

        def heads(x, start=start):
            return x[:, start : start + 9 * 64].view(3, 9, 1, 64).unbind()

        found = varlen_attention(*heads(memory), bounds_of(lengths, hopper), 5)
        assert_matches(found, lambda x, at=lengths: by_formula(at, at)(*heads(x)), [memory])
    if hopper.type == "cpu":
        with pytest.raises(RuntimeError, match="bounds"):
            varlen_attention(*heads(memory), bounds_of([6, 3]), 5)


@pytest.mark.parametrize("growth", [-0.2, 0.03, 3.0])
def test_scores_that_rise_or_fall_along_the_keys(hopper, growth):
    """Forward rescales its sums only when a score is far above the earlier ones."""
    q, k, v = (randn(hopper, BF16, count, 1, 64) for count in (3, 400, 400))
    q.data[..., 0], k.data[:, 0, 0] = 8, growth * torch.arange(400)
    apart = {"key_bounds": bounds_of([400], hopper), "longest_key": 400}
    found = varlen_attention(q, k, v, bounds_of([3], hopper), 3, **apart)
    exact = formula(*(x.double().transpose(0, 1) for x in (q, k, v))).transpose(0, 1)
    assert (found - exact).norm() < 2**-8 * exact.norm()


def test_apex_calls_run_on_them(hopper):
    qkv, bounds = randn(hopper, BF16, 15, 3, 1, 64), bounds_of([4, 6], hopper)
    out = FMHAFun.apply(qkv, bounds, 0.0, 6, True, False)
    dout = torch.randn_like(out)
    (dqkv,) = torch.autograd.grad(out, qkv, dout)
    assert all(x[:10].any() and not x[10:].any() for x in (out, dqkv))
    found, saved = fmhalib.fwd(qkv, bounds, 0.0, 6, True, None)
    assert saved.dtype is torch.float32 and torch.equal(found, out)
    before = saved.view(torch.int32).clone()
    assert torch.equal(fmhalib.bwd(dout, qkv, saved, bounds, 0.0, 6)[0], dqkv)
    assert torch.equal(saved.view(torch.int32), before)


@pytest.mark.no_launch
def test_what_keeps_pytorchs_kernels(kernel_device, monkeypatch):
    q = randn(require_hopper(kernel_device), BF16, 9, 1, 64)

    def is_ours(q=q, v=q, **options):
        before = CALLS["varlen_attention"].kernel
        varlen_attention(q, q, v, bounds_of([4, 5], q.device), 5, **options)
        return CALLS["varlen_attention"].kernel > before

    assert is_ours()
    assert not is_ours(softcap=1e6)
    assert not is_ours(dropout=0.1) and not is_ours(v=q[..., :32])
    assert not is_ours(q.float(), q.float()) and not is_ours(q[..., :60], q[..., :60])
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert not is_ours()
    monkeypatch.setenv("APEX_ATTENTION", "pytorch")
    assert not is_ours()

    def fail(variant):
        raise CompileError("staged")

    monkeypatch.delenv("APEX_ATTENTION")
    monkeypatch.delenv("APEX_STRICT")
    monkeypatch.setattr(gpu.get_gpu(q.get_device()), "load", fail)
    route._loaded.cache_clear()
    try:
        with pytest.warns(FallbackWarning, match="staged"):
            assert not is_ours(check_bounds=False)
    finally:
        route._loaded.cache_clear()


def results(leaves, dout, function):
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, dout.to(out))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("full_width", plans.WIDTHS)
def test_errors_stay_within_twice_pytorchs(h100, monkeypatch, full_width, dtype):
    """And gradients repeat bit for bit."""
    for seed in range(8):
        rng = random.Random(f"{seed} {full_width} {dtype}")
        sizes = [0, 1, 2, 63, 64, 65, 127, 128, 129, 256, rng.randrange(400), rng.randrange(1500)]
        lengths = [*rng.choices(sizes, k=3), 300]
        keys = rng.choice([lengths, lengths, [*rng.choices(sizes, k=3), 333]])
        key_heads, group = rng.choice([1, 2, 8]), rng.choice([1, 2, 3, 4, 6])
        width = full_width - rng.choice([0, 0, 8, 24])
        options = {
            "causal": rng.random() < 0.6,
            "window": rng.choice([(None, None), (rng.randrange(1, 300), rng.randrange(300))]),
            "softcap": 2.0 if seed == 0 else None,
        }
        leaves = [randn(h100, dtype, sum(lengths), key_heads * group, width)]
        leaves += [randn(h100, dtype, sum(keys), key_heads, width) for _ in range(2)]
        leaves += [randn(h100, torch.float32, key_heads * group)] * (seed % 3 == 1)
        given = {**options, "key_bounds": bounds_of(keys, h100), "longest_key": 4096}

        def attend(q, k, v, sinks=None, lengths=lengths, given=given):
            return varlen_attention(q, k, v, bounds_of(lengths, h100), 4096, sinks=sinks, **given)

        dout, before = torch.randn_like(leaves[0]), CALLS["varlen_attention"].kernel
        wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
        exact = results(wide, dout, by_formula(lengths, keys, **options))
        [torch.full_like(leaf, math.nan) for leaf in leaves * 4]  # What is unwritten then shows.
        ours, again = results(leaves, dout, attend), results(leaves, dout, attend)
        assert CALLS["varlen_attention"].kernel == before + 2 and all(map(torch.equal, ours, again))
        with monkeypatch.context() as patch:  # PyTorch has no fused soft cap to compare with.
            patch.setenv("APEX_ATTENTION", "pytorch")
            theirs = results(leaves, dout, attend)
        for a, b, right in zip(ours, theirs, exact):
            few = seed == 0 or right.dim() == 1
            floor = 2 * torch.finfo(dtype).eps * right.norm() * few
            assert (a - right).norm() <= max(2 * (b - right).norm(), floor), (seed, a.shape)


@pytest.mark.parametrize("width", plans.WIDTHS)
def test_many_tasks_and_a_graph_that_takes_new_bounds(h100, monkeypatch, width):
    leaves = [randn(h100, BF16, 6000, heads, width) for heads in (16, 8, 8)]
    bounds, dout = bounds_of([3] * 2000, h100), torch.randn_like(leaves[0])

    def step():
        fresh = [leaf.detach().requires_grad_() for leaf in leaves]
        return results(fresh, dout, lambda *qkv: varlen_attention(*qkv, bounds, 6000, causal=True))

    assert varlen_attention_is_fused(h100, BF16, width, softcap=True)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    monkeypatch.setenv("APEX_ATTENTION", "pytorch")
    for lengths in ([3] * 2000, [6000] + [0] * 1999, [0] * 1995 + [700, 1, 2299, 0, 3000]):
        bounds.copy_(bounds_of(lengths))
        graph.replay()
        for ours, theirs in zip(found, step()):
            assert (ours.float() - theirs).norm() < 0.01 * theirs.float().norm()


@pytest.mark.slow
def test_beyond_two_to_the_31_elements(h100):
    if torch.cuda.mem_get_info()[0] < 15 * 2**30:
        pytest.skip("needs 15 GiB")
    lengths = [500] * 1050
    x = torch.randn(sum(lengths), 32, 128, device=h100, dtype=BF16)
    assert x[:-500].numel() > 2**31
    leaves = [part.detach().requires_grad_() for part in (x, x[:, :2], x[:, -2:])]
    bounds = bounds_of(lengths, h100)
    found = results(leaves, x, lambda *qkv: varlen_attention(*qkv, bounds, 500, scale=0.01))
    for rows in (slice(500), slice(-1000, -500), slice(-500, None)):
        wide = [leaf[rows].detach().double().requires_grad_() for leaf in leaves]
        exact = results(wide, x[rows], lambda *qkv: one_sequence(*qkv, None, scale=0.01))
        for ours, right in zip(found, exact):
            assert (ours[rows] - right).norm() < 0.01 * right.norm()
