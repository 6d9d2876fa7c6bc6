"""Apex's form of packed attention: qkv [total, 3, heads, d], whose last rows may be unused."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._attention.varlen import op, plans
from apex._core.checks import check_integers, refuse
from apex._core.dispatch import Operation
from apex._core.gpu import get_gpu


def checked(qkv: Tensor, bounds: Tensor, p: float, longest: int) -> tuple[Tensor, int]:
    """The bounds and the longest length, as `varlen_attention` takes them."""
    if qkv.dim() != 4 or qkv.shape[1] != 3 or not qkv.is_floating_point():
        refuse("qkv", "a floating-point tensor of shape [total, 3, heads, channels]", qkv)
    check_integers("cu_seqlens", bounds, (max(bounds.numel(), 2),), qkv)
    op.check_dropout(p)
    bounds = op.checked_values("cu_seqlens", bounds, int(longest), 0, len(qkv))
    return op.settled_bounds("cu_seqlens", bounds.int(), "max_s", int(longest), qkv)


def attention(qkv: Tensor, bounds: Tensor, p: float, longest: int) -> Tensor:
    """Rows after the last sequence are zeros, in the gradient too."""
    bounds, longest = checked(qkv, bounds, p, longest)
    q, k, v = qkv.unbind(1)
    if q.grad_fn is not None:
        q.grad_fn.register_hook(
            lambda grads, _: None if grads[0] is None else (without_tail(grads[0], bounds),)
        )
    out = op.varlen_attention(q, k, v, bounds, longest, dropout=p, check_bounds=False)
    return without_tail(out.to(qkv.dtype), bounds)


def _clear(x: Tensor, bounds: Tensor) -> Tensor:
    kernel, x = get_gpu(x.get_device()).load(plans.CLEAR_TAIL), x.contiguous()
    if x.numel():
        end, pairs = bounds.data_ptr() + 4 * (len(bounds) - 1), x.numel() * x.element_size() // 2
        kernel.launch(plans.CLEAR_BLOCKS, x.data_ptr(), end, len(x), pairs // len(x))
    return x


def _masked(x: Tensor, bounds: Tensor) -> Tensor:
    inside = torch.arange(len(x), device=x.device) < bounds[-1]
    return torch.where(inside.view(-1, *[1] * (x.dim() - 1)), x, x.new_zeros(()))


# It may write to `x` unseen by autograd, which is right where those rows were never written.
without_tail: Operation[Tensor] = Operation("clear_tail", _clear, _masked)
