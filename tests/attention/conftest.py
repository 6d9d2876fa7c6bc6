"""The routes of attention: ours, and flash attention's contract on the CPU, by formula."""

import math

import pytest
import torch

from apex._attention.varlen.hopper import route
from apex._core.compat import TORCH_VERSION, attention
from apex._core.dispatch import CALLS


def require_hopper(device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("needs compute capability 9.0")
    return device


@pytest.fixture
def hopper(kernel_device):
    before = CALLS["varlen_attention"].kernel
    yield require_hopper(kernel_device)
    route._loaded.cache_clear()
    assert CALLS["varlen_attention"].kernel > before


@pytest.fixture
def h100(cuda):
    return require_hopper(cuda)


def _scores(q, k, bounds, key_bounds, is_causal, scale, window_size_left=None, **window):
    """[heads, queries, keys], in which all that a query may not see is -inf."""
    right = 0 if is_causal else window.get("window_size_right")
    rows, cols = torch.arange(len(q))[:, None], torch.arange(len(k))
    visible = torch.zeros(len(q), len(k), dtype=torch.bool)
    for a, b, c, d in zip(bounds, bounds[1:], key_bounds, key_bounds[1:]):
        ahead = (cols - d) - (rows - b)
        seen = (a <= rows) & (rows < b) & (c <= cols) & (cols < d)
        seen &= ahead <= (math.inf if right is None else right)
        visible |= seen & (-ahead <= (math.inf if window_size_left is None else window_size_left))
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) * scale
    return scores.masked_fill(~visible, -math.inf)


def _unwritten(x, bounds, like):
    x[bounds[-1] :] = math.nan
    return x.to(like.dtype).contiguous()


def _forward(q, k, v, bounds, key_bounds, longest, longest_key, p, is_causal, debug, **options):
    assert not p and longest > 1 and q.shape[2] == v.shape[2] and q.shape[2] % 8 == 0
    assert bounds.diff().max() <= longest and key_bounds.diff().max() <= longest_key
    for x in (q, k, v):
        assert x.stride(2) == 1 and x.stride(0) % 8 == x.stride(1) % 8 == x.data_ptr() % 16 == 0
    scores = _scores(q, k, bounds, key_bounds, is_causal, **options)
    sums = scores.logsumexp(2).nan_to_num(neginf=math.inf)
    values = v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    out = torch.einsum("hqk,khd->qhd", (scores - sums[..., None]).exp(), values)
    state = torch.zeros(2, dtype=torch.uint64)
    return _unwritten(out, bounds, q), sums.float(), state, state.clone(), q.new_empty(0)


def _backward(dout, q, k, v, out, sums, bounds, key_bounds, *rest, **options):
    """As the kernel does, it trusts the result and the log-sum-exp that it is given."""
    group, is_causal = q.shape[1] // k.shape[1], rest[3]
    weights = (_scores(q, k, bounds, key_bounds, is_causal, **options) - sums[..., None]).exp()
    keys, values = (x.double().repeat_interleave(group, 1) for x in (k, v))
    dout, delta = dout.double(), (dout.double() * out.nan_to_num()).sum(2).t()[..., None]
    ds = weights * (torch.einsum("qhd,khd->hqk", dout, values) - delta) * options["scale"]
    dk, dv = (
        torch.einsum("hqk,qhd->khd", a, b).unflatten(1, (-1, group)).sum(2)
        for a, b in ((ds, q.double()), (weights, dout))
    )
    dq = torch.einsum("hqk,khd->qhd", ds, keys)
    return _unwritten(dq, bounds, q), _unwritten(dk, key_bounds, k), _unwritten(dv, key_bounds, v)


@pytest.fixture
def flash(monkeypatch):
    """The CPU passes for an H100 with flash attention alone. Gives a list of the calls made."""
    if TORCH_VERSION < (2, 8):
        pytest.skip("needs PyTorch 2.8")
    calls = []
    monkeypatch.setenv("APEX_ATTENTION", "pytorch")

    def forward(*args, **options):
        calls.append(options)
        return _forward(*args, **options)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    monkeypatch.setattr(attention, "_capability", lambda device: (9, 0))
    monkeypatch.setattr(attention, "has_efficient", lambda device, dtype: False)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    yield calls
    library._destroy()
