"""FusedAdamSWA, and attention and its adapters forward plus backward in bf16, beside PyTorch."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import fmhalib
from apex.attention import varlen_attention, varlen_attention_is_own
from apex.contrib.fmha import FMHAFun
from apex.contrib.multihead_attn import SelfMultiheadAttn
from apex.contrib.openfold_triton import AttnTri, LayerNormSmallShapeOptImpl
from apex.contrib.openfold_triton.fused_adam_swa import FusedAdamSWA
from benchmarks.harness import OURS, Bench
from benchmarks.suites.transducer import steps
from benchmarks.suites.vision import Pair

RAGGED = (1290, 905, 742, 610, 520, 455, 398, 341, 296, 250, 204, 160, 110, 60)
# The lengths, the heads, the key heads, the width, how many earlier keys a query sees, and how
# many times as fast as PyTorch we mean to be.
CAUSAL = {
    "ragged, width 64": (RAGGED, 32, 8, 64, None, 1.9),
    "ragged, width 128": (RAGGED, 32, 8, 128, None, 1.9),
    "ragged, width 256": (RAGGED, 4, 1, 256, None, 1.6),
    "ragged, width 256, window": (RAGGED, 4, 1, 256, 511, 1.6),
    "4 x 2048": ((2048,) * 4, 32, 8, 128, None, 1.05),
    "1 x 16384": ((16384,), 32, 8, 128, None, 1.05),
}


def run(bench: Bench) -> None:
    if bench.wants("FusedAdamSWA"):
        adam_swa(bench)
    for name, shape in CAUSAL.items():
        case = f"varlen_attention {name}"
        is_own = varlen_attention_is_own("cuda", torch.bfloat16, shape[3])
        if is_own and bench.has_peer("pytorch") and bench.wants(case):
            causal(bench, case, *shape)
    for adapter in (triangle, layer_norm, multihead, padded_multihead, packed):
        case = f"adapter {adapter.__name__}"
        if bench.has_peer("pytorch") and bench.wants(case):
            ours, plain, leaves = adapter()
            grad = torch.randn_like(plain())
            calls = steps({OURS: ours, "pytorch": plain}, leaves, grad)
            bench.compare(case, calls, versus="pytorch", target=1.05)
    if bench.has_peer("pytorch") and bench.wants("adapter fmhalib"):
        low_level(bench)


def adam_swa(bench: Bench) -> None:
    """About as many tensors and elements as OpenFold has: 4,000 and 93 million."""
    params = [torch.randn(size, device="cuda") for size in [128, 256, 27_000, 65_536] * 1000]
    copies, averages = [p.bfloat16() for p in params], [p.clone() for p in params]
    for p, copy in zip(params, copies):
        p.grad, copy.grad = torch.randn_like(p), torch.randn_like(copy)
    adam = torch.optim.Adam(params, fused=True)

    def plain() -> None:
        """Its gradients are fp32 already, and are not scaled, which spares it two passes."""
        adam.step()
        torch._foreach_copy_(copies, params)
        torch._foreach_lerp_(averages, params, 0.001)

    ours, scale = FusedAdamSWA(params, copies, averages, 0.999), torch.ones((), device="cuda")
    calls = {OURS: lambda: ours.step(grad_clip_scale=scale), "pytorch": plain}
    options: Any = {"versus": "pytorch", "target": 1.0, "calls": 3}
    bench.compare("FusedAdamSWA", calls, measure="wall", **options)
    bench.compare("FusedAdamSWA", calls, floor_bytes=36 * sum(map(len, params)), **options)


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def causal(
    bench: Bench,
    case: str,
    lengths: tuple[int, ...],
    heads: int,
    key_heads: int,
    width: int,
    left: int | None,
    speedup: float,
) -> None:
    """PyTorch runs rows of one length on cuDNN's kernels, and others on its flash attention."""
    leaves = [leaf(sum(lengths), count, width) for count in (heads, key_heads, key_heads)]
    (q, k, v), longest = leaves, max(lengths)
    bounds = torch.tensor([0, *lengths]).cumsum(0).int().cuda()
    window = {} if left is None else {"window_size_left": left, "window_size_right": 0}

    def ours() -> Tensor:
        return varlen_attention(q, k, v, bounds, longest, window=(left, 0), check_bounds=False)

    def flash() -> Tensor:
        arguments = q, k, v, bounds, bounds, longest, longest, 0.0, True, False
        return torch.ops.aten._flash_attention_forward(*arguments, **window)[0]  # type: ignore[no-any-return]

    def rows() -> Tensor:
        q, k, v = (x.unflatten(0, (-1, longest)).transpose(1, 2) for x in leaves)
        y = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).flatten(0, 1)

    plain = rows if min(lengths) == longest else flash
    calls = steps({OURS: ours, "pytorch": plain}, leaves, torch.randn_like(q))
    bench.compare(case, calls, versus="pytorch", target=1 / speedup)


def triangle() -> Pair:
    q, k, v = (leaf(1, 256, 4, 256, 32) for _ in range(3))
    bias, mask = leaf(1, 1, 4, 256, 256), (leaf(1, 256, 1, 1, 256) < 1).bfloat16()

    def plain() -> Tensor:
        added = bias + (mask - 1) * 1e9
        return scaled_dot_product_attention(*(t.squeeze(0) for t in (q, k, v, added)))[None]

    return lambda: AttnTri(q, k, v, mask, bias), plain, [q, k, v, bias]


def layer_norm() -> Pair:
    x, weight, bias = leaves = leaf(65536, 128), leaf(128), leaf(128)
    return (
        lambda: LayerNormSmallShapeOptImpl.apply(x, (128,), weight, bias),
        lambda: torch.layer_norm(x, (128,), weight, bias),
        leaves,
    )


def multihead(mask: Tensor | None = None) -> Pair:
    x, ours = leaf(512, 32, 1024), SelfMultiheadAttn(1024, 16, bias=True).cuda().bfloat16()
    plain = torch.nn.MultiheadAttention(1024, 16)
    plain.in_proj_weight, plain.in_proj_bias = ours.in_proj_weight, ours.in_proj_bias  # type: ignore[assignment]
    plain.out_proj.weight, plain.out_proj.bias = ours.out_proj_weight, ours.out_proj_bias  # type: ignore[assignment]
    return (
        lambda: ours(x, x, x, mask)[0],
        lambda: plain(x, x, x, mask, need_weights=False)[0],
        [x, *ours.parameters()],
    )


def padded_multihead() -> Pair:
    return multihead((torch.arange(512) >= torch.randint(256, 513, (32, 1))).cuda())


def sequences() -> tuple[Tensor, Tensor, Any]:
    """56 sequences of up to 512 tokens, and PyTorch's public call for them."""
    lengths = torch.cat([torch.zeros(1), torch.randint(256, 513, (56,))])
    bounds = lengths.cumsum(0).int().cuda()
    qkv = leaf(int(bounds[-1]), 3, 16, 64)
    varlen_attn = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    return qkv, bounds, lambda: varlen_attn(*qkv.unbind(1), bounds, bounds, 512, 512)


def packed() -> Pair:
    qkv, bounds, plain = sequences()
    return lambda: FMHAFun.apply(qkv, bounds, 0.0, 512, True, False), plain, [qkv]


def low_level(bench: Bench) -> None:
    qkv, bounds, plain = sequences()
    grad = torch.randn_like(plain())

    def ours() -> None:
        _, saved = fmhalib.fwd(qkv, bounds, 0.0, 512, True, None)
        fmhalib.bwd(grad, qkv, saved, bounds, 0.0, 512)

    calls = {OURS: ours, **steps({"pytorch": plain}, [qkv], grad)}
    bench.compare("adapter fmhalib", calls, versus="pytorch", target=1.05)
