"""`varlen_attention` on each of its routes, against each sequence's formula in fp64."""

import math
import random
from itertools import accumulate

import pytest
import torch

from apex._attention.varlen import plain
from apex._attention.varlen.sinks import DRAIN, TERMS
from apex._core.compat import TORCH_VERSION, attention
from apex.attention import varlen_attention, varlen_attention_is_fused
from tests.attention.checking import assert_matches, randn

pytestmark = pytest.mark.no_launch
LENGTHS = [5, 0, 1, 70, 33, 0, 60, 9]
KEY_LENGTHS = [9, 4, 0, 75, 20, 0, 90, 9]
CASES = {
    "plain": {},
    "causal": {"causal": True, "scale": 0.3},
    "grouped": {"causal": True, "key_heads": 2},
    "window": {"causal": True, "window": (7, 7), "key_heads": 1},
    "both sides": {"window": (3, 5)},
    "only left": {"window": (0, None)},
    "only right": {"window": (None, 2)},
    "wide window": {"window": (69, 69)},
    "sinks": {"causal": True, "window": (15, 0), "sinks": True, "key_heads": 2},
    "softcap": {"causal": True, "softcap": 1.5, "sinks": True},
    "odd width": {"width": 13, "key_heads": 2},
    "narrow values": {"causal": True, "width": 192, "value_width": 128},
    "wide values": {"width": 8, "value_width": 200},
    "widest": {"causal": True, "width": 256, "key_heads": 1},
    "too wide": {"width": 272, "lengths": [3, 9]},
    "other keys": {"key_lengths": KEY_LENGTHS},
    "other keys, causal": {"key_lengths": KEY_LENGTHS, "causal": True, "sinks": True},
    "other keys, window": {"key_lengths": KEY_LENGTHS, "window": (4, 2), "key_heads": 2},
    "few keys": {"lengths": [40, 3], "key_lengths": [4, 2], "window": (None, 6)},
    "one query each": {"lengths": [1, 0, 1], "key_lengths": [6, 2, 30], "key_heads": 1},
}


def bounds_of(lengths, device="cpu"):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def one_sequence(q, k, v, sinks, causal=False, window=(None, None), scale=None, softcap=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    left, right = (math.inf if side is None else float(side) for side in window)
    ahead = (torch.arange(-len(k), 0) - torch.arange(-len(q), 0)[:, None]).to(q)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    # The lowest sink leaves the weights as they are, and gives zeros to a query that sees no key.
    sinks = q.new_full(q.shape[1:2], -1e300) if sinks is None else sinks.clamp(-1e300, 1e300)
    weights = torch.cat((scores, sinks[:, None, None].expand(*scores.shape[:2], 1)), 2).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], v)


def by_formula(lengths, key_lengths, **options):
    def reference(q, k, v, sinks=None):
        parts = zip(q.split(lengths), k.split(key_lengths), v.split(key_lengths))
        return torch.cat([one_sequence(*part, sinks, **options) for part in parts])

    return reference


def check(
    device, dtype, lengths=LENGTHS, key_lengths=None, key_heads=4, width=16, value_width=None,
    sinks=False, **options,
):  # fmt: skip
    keys = lengths if key_lengths is None else key_lengths
    leaves = [
        randn(device, dtype, sum(lengths), 4, width),
        randn(device, dtype, sum(keys), key_heads, width),
        randn(device, dtype, sum(keys), key_heads, value_width or width),
    ]
    given = dict(options, sinks=randn(device, torch.float32, 4) if sinks else None)
    if key_lengths is not None:
        given.update(key_bounds=bounds_of(keys, device), longest_key=max(*keys, 1))
    if device.type == "cuda":  # What is left unwritten then shows.
        [torch.full_like(leaf, math.nan) for leaf in leaves * 4]
    found = varlen_attention(*leaves, bounds_of(lengths, device), max(*lengths, 1), **given)
    assert found.dtype is dtype
    assert_matches(found, by_formula(lengths, keys, **options), leaves + [given["sinks"]] * sinks)


@pytest.mark.parametrize("width", [8, 72])
def test_the_steps_of_a_sink(device, width):
    """Heads lie apart as in a projection's result, and the last query sees no key."""
    out, dout = (
        torch.randn(2, 3, 11, width + 8, device=device).bfloat16()[..., :width].transpose(1, 2)
    )
    sums, sinks = 4 * torch.randn(3, 11, device=device), torch.tensor([-90, 0.5, 90], device=device)
    out[-1], sums[:, -1] = 0, math.inf
    share = (sums.double() - sinks[:, None]).sigmoid()
    expected = out * share.T[..., None], torch.logaddexp(sums, sinks[:, None])
    DRAIN(out, sums, sinks)
    torch.testing.assert_close(out.double(), expected[0], rtol=2**-8, atol=1e-30)
    torch.testing.assert_close(sums, expected[1])
    terms = (share - 1) * (dout.double() * out).sum(2).T
    torch.testing.assert_close(TERMS(out, sums, sinks, dout), terms.float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("blind", [-math.inf, math.inf])
def test_a_sink_that_is_switched_off(device, blind):
    out, sinks = torch.ones(2, 1, 8, device=device).bfloat16(), torch.tensor([-math.inf]).to(device)
    out[1], sums = 0, torch.tensor([[0.5, blind]], device=device)
    DRAIN(out, sums, sinks)
    assert out[:, 0, 0].tolist() == [1, 0] and sums[0, 0] == 0.5
    assert TERMS(out, sums, sinks, out).tolist() == [[0, 0]]


def random_case(seed):
    rng = random.Random(seed)

    def lengths():
        return [rng.choice([0, 1, 2, 17, 31, 40, 44, 130]) for _ in range(4)] + [24]

    return {
        "lengths": lengths(),
        "key_lengths": rng.choice([None, lengths()]),
        "key_heads": rng.choice([1, 2, 4]),
        "width": rng.choice([5, 16, 64]),
        "causal": rng.random() < 0.5,
        "window": (rng.choice([None, 1, 9, 50]), rng.choice([None, 0, 9, 50])),
        "sinks": rng.random() < 0.3,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(real_device, dtype, case):
    check(real_device, dtype, **CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_the_calls_of_flash_attention(flash, case):
    check(torch.device("cpu"), torch.bfloat16, **CASES[case])
    assert len(flash) == (case not in ("softcap", "too wide"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_random_calls(real_device, dtype, monkeypatch):
    monkeypatch.setattr(plain, "_BLOCK", 16)
    for seed in range(20):
        check(real_device, dtype, **random_case(seed))


@pytest.mark.skipif(TORCH_VERSION < (2, 8), reason="needs PyTorch 2.8")
@pytest.mark.parametrize("case", CASES)
def test_fp16_without_flash_attention(cuda, case):
    """As on a T4."""
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.EFFICIENT_ATTENTION, backends.MATH]):
        assert varlen_attention_is_fused(cuda, torch.float16, 64)
        assert not varlen_attention_is_fused(cuda, torch.float16, 64, window=True)
        check(cuda, torch.float16, **CASES[case])


def test_the_user_switches_flash_attention_off(flash):
    assert varlen_attention_is_fused("cpu", torch.bfloat16, 64, window=True, dropout=0.1)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert not varlen_attention_is_fused("cpu", torch.bfloat16, 64)
        check(torch.device("cpu"), torch.bfloat16)
    assert not flash


@pytest.mark.parametrize("version", [(2, 11), (2, 13)])
def test_another_flash_attention(flash, monkeypatch, version):
    """PyTorch's hooks for FA4 refuse dropout, and at first refused any window in backward."""
    monkeypatch.setattr(attention, "TORCH_VERSION", version)
    monkeypatch.setattr(attention, "_replacement", lambda: "FA4")
    assert not varlen_attention_is_fused("cpu", torch.bfloat16, 64, dropout=0.1)
    check(torch.device("cpu"), torch.bfloat16, causal=True)
    assert flash.pop().keys() == {"scale"}
    check(torch.device("cpu"), torch.bfloat16, **CASES["window"])
    assert len(flash) == (version == (2, 13))


def check_layouts(device):
    reference, bounds = by_formula([5, 7], [5, 7], causal=True), bounds_of([5, 7], device)
    for shape, heads in [
        ((12, 6, 16), lambda x: x.split([4, 1, 1], 1)),
        ((3, 2, 12, 16), lambda x: x.transpose(1, 2).unbind()),
        ((3, 12, 2, 20), lambda x: x[..., 1:17].unbind()),
        ((3, 12, 16, 2), lambda x: x.transpose(2, 3).unbind()),
        ((3, 12, 1, 16), lambda x: x.expand(3, 12, 2, 16).unbind()),
    ]:
        x = randn(device, torch.bfloat16, *shape)
        found = varlen_attention(*heads(x), bounds.repeat_interleave(2)[::2], 99, causal=True)
        assert_matches(found, lambda x, heads=heads: reference(*heads(x)), [x])


def test_layouts(real_device):
    check_layouts(real_device)


def test_layouts_for_flash_attention(flash):
    check_layouts("cpu")
    assert len(flash) == 5


@pytest.mark.parametrize(("tokens", "keys"), [(0, 0), (3, 0), (0, 3)])
def test_nothing_to_see(real_device, tokens, keys):
    q, k = (randn(real_device, torch.bfloat16, count, 2, 8) for count in (tokens, keys))
    bounds, key_bounds = bounds_of([tokens], real_device), bounds_of([keys], real_device)
    out = varlen_attention(q, k, k, bounds, tokens, key_bounds=key_bounds, longest_key=keys)
    assert out.shape == q.shape
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), (q, k))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_stays_in_its_sequence(real_device, dtype):
    x = randn(real_device, dtype, 20, 2, 8)
    x.data[3:12] = math.nan
    out = varlen_attention(x, x, x, bounds_of([3, 9, 8], real_device), 9)
    for found in (out, *torch.autograd.grad(out.sum(), x)):
        assert found[:3].isfinite().all() and found[12:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sinks", [False, True])
def test_dropout(real_device, dtype, sinks):
    """With v and dout the identity, the result is the dropped weights, and dv their transpose."""
    q, bounds = randn(real_device, dtype, 64, 2, 16), bounds_of([16] * 4, real_device)
    v = torch.eye(16).repeat(4, 1)[:, None].repeat(1, 2, 1).to(q).requires_grad_()
    options = {"sinks": torch.ones(2).to(q) if sinks else None, "scale": 0.05}
    whole, out, none = (
        varlen_attention(q, q, v, bounds, 16, dropout=p, **options) for p in (0, 0.25, 1)
    )
    assert 0.2 < (out == 0).float().mean() < 0.3 and not none.any()
    torch.testing.assert_close(out, whole * (out != 0) / 0.75, rtol=0.03, atol=0)
    dv = torch.autograd.grad(out, v, v.detach())[0].view(4, 16, 2, 16).transpose(1, 3)
    torch.testing.assert_close(dv.reshape(out.shape), out, rtol=0.03, atol=0)


def test_autocast(real_device):
    q, bounds = randn(real_device, torch.float32, 9, 2, 8), bounds_of([4, 5], real_device)
    expected = varlen_attention(*[q.bfloat16()] * 3, bounds, 5)
    with torch.autocast(real_device.type, torch.bfloat16):
        assert torch.equal(varlen_attention(q, q, q.bfloat16(), bounds, 5), expected)
        assert varlen_attention(*[q.double()] * 3, bounds, 5).dtype is torch.float64


def test_second_derivatives_work_or_raise(flash):
    q, sinks = randn("cpu", torch.float64, 5, 1, 2), randn("cpu", torch.float64, 1)

    def attend(q, sinks):
        return varlen_attention(q, q, q, bounds_of([2, 3]), 3, causal=True, sinks=sinks)

    assert torch.autograd.gradgradcheck(attend, (q, sinks))
    for given in (None, sinks):
        with pytest.raises(RuntimeError, match="derivative"):
            (dq,) = torch.autograd.grad(attend(q.bfloat16(), given).sum(), q, create_graph=True)
            dq.sum().backward()


@pytest.mark.skipif(TORCH_VERSION < (2, 4), reason="needs torch.compile")
def test_compiled(real_device):
    def attend(q):
        return varlen_attention(q.sin(), q, q, bounds_of([4, 5], q.device), 5, causal=True).cos()

    q = randn(real_device, torch.bfloat16, 9, 2, 8)
    assert torch.equal(torch.compile(attend, backend="eager")(q), attend(q))


@pytest.mark.parametrize(("dtype", "sinks"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_graph_takes_new_bounds(cuda, dtype, sinks):
    if not varlen_attention_is_fused(cuda, dtype, 64, sinks=sinks):
        pytest.skip("needs a fused kernel")
    leaves = [randn(cuda, dtype, 200, heads, 64) for heads in (4, 2, 2)]
    leaves += [randn(cuda, dtype, 4)] * sinks
    bounds, dout = bounds_of([50] * 4, cuda), torch.randn_like(leaves[0])

    def step():
        q, k, v, *z = inputs = [leaf.detach().requires_grad_() for leaf in leaves]
        out = varlen_attention(q, k, v, bounds, 200, causal=True, sinks=z[0] if z else None)
        return out.detach(), *torch.autograd.grad(out, inputs, dout)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    for lengths in ([200, 0, 0, 0], [1, 0, 150, 49]):
        bounds.copy_(bounds_of(lengths))
        graph.replay()
        torch.testing.assert_close(found, step(), rtol=0.02, atol=0.01)


@pytest.mark.parametrize("name", ["bounds", "key_bounds"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 4, 9], "from 0 to 0, got 1"),
        ([0, 4, 8], "from 9 to 9, got 8"),
        ([0, 5, 10], "from 5 to 9, got 10"),
        ([0, 3, 9], "from 3 to 8, got 9"),
        ([0, 5, 4, 9], "from 5 to 9, got 4"),
    ],
)
def test_bad_bounds(host_device, name, values, message):
    q = torch.randn(9, 1, 8)
    good = bounds_of([4, 5, 0][: len(values) - 1])
    given = {"bounds": good, "key_bounds": good, name: torch.tensor(values).int()}
    with pytest.raises(RuntimeError, match=rf"\b{name}.* {message}"):
        varlen_attention(q, q, q, **given, longest=5, longest_key=5)


def test_bad_arguments():
    q, bounds = torch.randn(9, 4, 8), bounds_of([4, 5])
    good = {"q": q, "k": q, "v": q, "bounds": bounds, "longest": 5}
    for name, values in {
        "q": [q[0], q.long()],
        "k": [q[:, :3], q[..., :4], q.double()],
        "v": [q[:8], q[:, :2]],
        "bounds": [bounds.long(), bounds[None], bounds[:0]],
        "longest": [0, 5.0, None],
        "key_bounds": [bounds],
        "window": [3, (3,), (-1, 0), (1.5, 0)],
        "sinks": [torch.zeros(3)],
        "dropout": [-0.1, 1.1],
        "scale": [0, math.nan],
        "softcap": [-1],
    }.items():
        for value in values:
            with pytest.raises((RuntimeError, ValueError), match=rf"\b{name}\b.* must"):
                varlen_attention(**{**good, name: value})
