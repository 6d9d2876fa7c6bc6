"""When a call takes our kernels, and how autograd sees them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from apex._attention.varlen import plain
from apex._attention.varlen.hopper import plans
from apex._attention.varlen.hopper.launch import Call, Kernels
from apex._core import compat, modes
from apex._core.compat import attention
from apex._core.compat.attention import Pattern
from apex._core.dispatch import CALLS, report_fallback
from apex._core.errors import CompileError, KernelUnavailable
from apex._core.gpu import Gpu, get_gpu
from apex._core.tensors import type_name

_HALVES = (torch.bfloat16, torch.float16)
_MOST_ROWS = 2**29  # Sums of three places must fit an int.
_LARGEST_CAP = 1000  # The kernels' tanh is off by about 1e-7, which the cap multiplies.
_calls = CALLS["varlen_attention"]


def is_allowed() -> bool:
    return attention.allows_another_flash() and plans.PATH() == "auto"


@functools.lru_cache(maxsize=None)
def _loaded(gpu: Gpu, dtype: torch.dtype, width: int, capped: bool) -> Kernels | None:
    """Backward's too, which could not turn to PyTorch's once forward has run."""
    if gpu.arch != plans.ARCH or not plans.serves(width):
        return None
    try:
        return Kernels(gpu, *gpu.load_all(plans.variants(type_name(dtype), width, capped)))
    except KernelUnavailable as error:
        if isinstance(error, CompileError):
            report_fallback("Attention", error)
        return None


def kernels_for(x: Tensor, width: int, capped: bool) -> Kernels | None:
    """Those for heads with the dtype and device of `x`, whether or not they are allowed."""
    if x.dtype not in _HALVES or not modes.on_nvidia_gpu(x):
        return None
    return _loaded(get_gpu(x.get_device()), x.dtype, width, capped)


def serves(device: torch.device, dtype: torch.dtype, width: int, capped: bool) -> bool:
    if not is_allowed() or (device.type == "cuda" and not torch.cuda.is_available()):
        return False
    return kernels_for(torch.empty(0, dtype=dtype, device=device), width, capped) is not None


def find(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, softcap: float | None
) -> Kernels | None:
    """The kernels for a valid call without dropout, whose tensors are not empty."""
    (tokens, heads, width), (keys, _, value_width), given = q.shape, v.shape, (q, k, v, sinks)
    if not modes.is_plain_eager(given) or any(map(modes.hides_values, given)) or not is_allowed():
        return None
    fits = width == value_width and max(tokens, keys) * heads < _MOST_ROWS
    if not fits or (softcap or 0) > _LARGEST_CAP:
        return None
    return kernels_for(q, width, softcap is not None)


def attend(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    key_bounds: Tensor,
) -> Tensor:
    _calls.kernel += 1
    if sinks is not None:
        sinks = sinks.float().contiguous()
    if modes.is_differentiated((q, k, v, sinks)):
        return _apply(q, k, v, sinks, bounds, key_bounds, call)  # type: ignore[no-any-return]
    return call.forward(q, k, v, sinks, bounds, key_bounds)[0]


class ApexVarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.call = arguments
        out, notes = ctx.call.forward(*inputs)
        ctx.save_for_backward(*inputs, out, notes)
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, sinks, bounds, key_bounds, out, notes), call = ctx.saved_tensors, ctx.call
        if torch.is_grad_enabled() or not modes.is_plain_eager((dout,)):
            pattern = Pattern(bounds, key_bounds, *call.options)
            return (*_plain_gradients(ctx, dout, (q, k, v, sinks), pattern), None, None, None)
        dout = dout.clone() if modes.hides_values(dout) else dout
        dq, dk, dv, deltas = call.backward(dout, (q, k, v, out, notes))
        needed = sinks is not None and ctx.needs_input_grad[3]
        dsinks = call.sinks_gradient(sinks, notes, deltas) if needed else None
        return dq, dk, dv, dsinks, None, None, None


_apply = compat.bare_apply(ApexVarlenAttention)


def _plain_gradients(
    ctx: Any, dout: Tensor, inputs: tuple[Any, ...], pattern: Pattern
) -> list[Tensor | None]:
    """For second derivatives, batched gradients and dispatch modes."""
    further, needs = torch.is_grad_enabled(), ctx.needs_input_grad[:4]
    with torch.enable_grad():
        # An alias keeps one input's gradient apart from another's, if they are one tensor.
        q, k, v, sinks = inputs = tuple(x if x is None else x.view_as(x) for x in inputs)
        out = plain.attend(q, k, v, sinks, pattern, ctx.call.softcap)
    leaves = [x for x, need in zip(inputs, needs) if need]
    found = iter(torch.autograd.grad(out, leaves, dout, create_graph=further))
    return [next(found) if need else None for need in needs]
