"""OpenFold's attention, with a mask in which 1 means visible, and a bias that gets a gradient."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apex._attention.dot_product import attend

_enabled = False
# By (heads, positions, channels), the batches for which Apex chooses `AttnTri`.
_BATCHES = {
    (4, 256, 16): (32, 64, 128, 256),
    (4, 256, 32): (32, 64, 128, 256),
    (8, 128, 32): (32, 64, 128, 256),
    (8, 256, 32): (16, 32, 64, 128),
}


def enable() -> None:
    """Set a flag that only OpenFold reads."""
    global _enabled
    _enabled = True


def disable() -> None:
    global _enabled
    _enabled = False


def is_enabled() -> bool:
    return _enabled


def CanSchTriMHA(
    in_shape: Sequence[int], has_bias: bool = True, inf: float = 1e9, training: bool = True
) -> bool:
    """Whether Apex would choose `AttnTri` for such a query. Ours takes any shape."""
    if not has_bias or inf != 1e9 or len(in_shape) != 5 or in_shape[0] != 1:
        return False
    _, batch, heads, positions, channels = in_shape
    if not training and (positions == 128 or (batch, channels) == (128, 32)):
        return False
    return batch in _BATCHES.get((heads, positions, channels), ())


def AttnTri(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    inf: float = 1e9,
    is_training: bool = True,
) -> Tensor:
    """softmax(q kT / sqrt(d) + bias - inf * (mask == 0)) v, for any shapes that broadcast."""
    result = _attention(q, k, v, None if mask is None else mask != 0, bias, inf)
    return result.squeeze(0) if result.dim() > q.dim() else result


def AttnBiasJIT(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, bias: Tensor, inf: float
) -> Tensor:
    """softmax(query keyT / sqrt(d) + bias + (mask - 1) * inf) value."""
    return _attention(query, key, value, mask, bias, inf)


def AttnNoBiasJIT(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, inf: float) -> Tensor:
    return _attention(query, key, value, mask, None, inf)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, inf: float
) -> Tensor:
    bias = None if bias is None else bias.to(q.dtype)
    if mask is not None:
        # Shifting a row changes no softmax. This way a fully hidden row keeps its scores.
        mask = mask.to(torch.promote_types(q.dtype, torch.float32))
        penalty = (mask - mask.amax(-1, keepdim=True)) * min(inf, torch.finfo(mask.dtype).max)
        bias = penalty.to(q.dtype) if bias is None else bias + penalty.to(q.dtype)
    tensors = [q, k, v] if bias is None else [q, k, v, torch.atleast_2d(bias)]
    leading = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in tensors))
    # PyTorch's fused kernels take exactly four dimensions.
    folded = (leading[:-1].numel(), leading[-1:].numel())
    q, k, v, *rest = (t.expand(*leading, -1, -1).reshape(*folded, *t.shape[-2:]) for t in tensors)
    return attend(q, k, v, rest[0] if rest else None).reshape(*leading, q.shape[-2], v.shape[-1])
