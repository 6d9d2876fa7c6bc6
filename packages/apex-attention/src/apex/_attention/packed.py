"""Attention within each of many sequences that lie end to end in qkv [total, 3, heads, d]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._attention.dot_product import attend
from apex._core.checks import check_integers, refuse
from apex._core.compat.attention import flash_backward, flash_forward, takes_flash


def checked(qkv: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    if qkv.dim() != 4 or qkv.shape[1] != 3 or not qkv.is_floating_point():
        refuse("qkv", "a floating-point tensor of shape [total, 3, heads, channels]", qkv)
    check_integers("cu_seqlens", bounds, (max(bounds.numel(), 2),), qkv)
    # Flash attention loads 16 bytes at a time.
    qkv = qkv.clone() if qkv.storage_offset() % 8 else qkv
    return qkv.contiguous(), bounds.int().contiguous()


def attention(qkv: Tensor, bounds: Tensor, p: float, longest: int, zero_tail: bool) -> Tensor:
    """Without `zero_tail`, rows after the last sequence are undefined, in the gradient too."""
    if not takes_flash(qkv):
        return _one_by_one(qkv, bounds, p)
    if not zero_tail:
        return flash(qkv, bounds, p, longest)[0]
    return without_tail(flash(without_tail(qkv, bounds), bounds, p, longest)[0], bounds)


def flash(qkv: Tensor, bounds: Tensor, p: float, longest: int) -> tuple[Tensor, ...]:
    """The result, its log-sum-exp, and the state of the dropout."""
    is_causal = debug = False
    results = flash_forward(*qkv.unbind(1), bounds, bounds, longest, longest, p, is_causal, debug)
    return tuple(results[:3])


def flash_gradient(
    dout: Tensor, qkv: Tensor, bounds: Tensor, p: float, longest: int, *results: Any
) -> Tensor:
    out, sums, state = results
    inputs, is_causal = (dout.contiguous(), *qkv.unbind(1), out, sums), False
    grads = flash_backward(*inputs, bounds, bounds, longest, longest, p, is_causal, state, state)
    return torch.stack(grads, 1)


def without_tail(x: Tensor, bounds: Tensor) -> Tensor:
    inside = torch.arange(len(x), device=x.device) < bounds[-1]
    return torch.where(inside.view(-1, *[1] * (x.dim() - 1)), x, x.new_zeros(()))


def _one_by_one(qkv: Tensor, bounds: Tensor, p: float) -> Tensor:
    edges = [*bounds.tolist(), len(qkv)]
    if edges[0] != 0 or edges != sorted(edges):
        raise RuntimeError(f"cu_seqlens must rise from 0 to at most {len(qkv)}, got {edges[:-1]}")
    *sequences, tail = qkv.split([stop - start for start, stop in zip(edges, edges[1:])])
    heads = [part.permute(1, 2, 0, 3)[:, None].unbind() for part in sequences if len(part)]
    results = [attend(q, k, v, None, p)[0].transpose(0, 1).to(qkv.dtype) for q, k, v in heads]
    return torch.cat([*results, tail[:, 0].masked_fill(tail.new_ones((), dtype=torch.bool), 0)])
