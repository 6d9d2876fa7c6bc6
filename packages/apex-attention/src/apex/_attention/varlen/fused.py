"""The routes over PyTorch's fused kernels. Neither reads the bounds on the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._attention.varlen.sinks import DRAIN, TERMS
from apex._core import modes
from apex._core.compat import attention
from apex._core.compat.attention import Pattern


def flash(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern) -> Tensor:
    value_width = v.shape[2]
    width = attention.flash_width(max(q.shape[2], value_width))
    heads = fitted(q, width), fitted(k, width), fitted(v, width)
    if sinks is None:
        out = attention.flash_forward(*heads, pattern)[0]
    else:
        out = _WithSinks.apply(*heads, sinks, pattern)
    return out if width == value_width else out[..., :value_width]


def efficient(q: Tensor, k: Tensor, v: Tensor, sinks: None, pattern: Pattern) -> Tensor:
    value_width, group = v.shape[2], q.shape[1] // k.shape[1]
    q, k, v = [fitted(x, x.shape[2] + -x.shape[2] % 8) for x in (q, k, v)]
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    out = attention.efficient(q, k, v, pattern, modes.is_differentiated((q, k, v)))
    return out[..., :value_width] if value_width % 8 else out


def fitted(x: Tensor, width: int) -> Tensor:
    """`x`, widened with zeros, in a layout that the kernels can load 16 bytes at a time."""
    if x.shape[2] != width:
        return functional.pad(x, (0, width - x.shape[2])).contiguous()
    row, head, channel = x.stride()
    if channel == 1 and row and head and not (row | head | int(x.storage_offset())) & 7:
        return x
    return x.clone(memory_format=torch.contiguous_format)


class _WithSinks(torch.autograd.Function):
    """A sink z only rescales a result, by sigmoid(L - z), where L is the log-sum-exp without it.

    Flash attention's backward is right as it is, given the new result and logaddexp(L, z).
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, pattern: Pattern
    ) -> Tensor:
        out, sums, state = attention.flash_forward(q, k, v, pattern)
        sums = sums.contiguous()
        DRAIN(out, sums, sinks.float().contiguous())
        ctx.save_for_backward(q, k, v, sinks, out, sums, state, *pattern[:2])
        ctx.options = pattern[2:]
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("flash attention has no second derivative; use fp32 heads for one")
        q, k, v, sinks, out, sums, state, bounds, key_bounds = ctx.saved_tensors
        pattern = Pattern(bounds, key_bounds, *ctx.options)
        grads = attention.flash_backward(dout, (q, k, v), (out, sums, state), pattern)
        if not ctx.needs_input_grad[3]:
            return (*grads, None, None)
        out, dout = fitted(out, out.shape[2]), fitted(dout, out.shape[2])
        terms = TERMS(out, sums.contiguous(), sinks.float().contiguous(), dout)
        return (*grads, terms.sum(1).to(sinks.dtype), None)
