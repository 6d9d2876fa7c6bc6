"""Gives a processor's attention without a mask to our own kernels, where those are the fastest.

On such rows cuDNN's are faster by a few percent, so ours only take the place of flash attention.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import modes
from apex._fuse.rule import Unproven, is_plain, public
from apex._models.libraries import diffusers
from apex._models.tower.packing.batch import KERNEL

_IS_OWN = "apex.attention:varlen_attention_is_own"
LEAST_SCORES = 2**26  # A smaller call takes the GPU less time than the host.
_UNUSED = ("attn_mask", "dropout_p", "is_causal", "enable_gqa", *diffusers.DISPATCH_OPTIONS)


def _is_due(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Of heads [rows, tokens, heads, width]."""
    rows, tokens, heads, width = q.shape
    if k.shape != v.shape or k.shape != (rows, k.shape[1], heads, width):
        return False
    if rows * heads * tokens * k.shape[1] < LEAST_SCORES or not q.device == k.device == v.device:
        return False
    cast = modes.autocast_dtype(q)
    dtypes = {cast if cast and x.dtype is torch.float32 else x.dtype for x in (q, k, v)}
    if len(dtypes) > 1 or (cast and dtypes != {cast}) or torch.backends.cuda.cudnn_sdp_enabled():
        return False
    try:
        return public(_IS_OWN)(q.device, dtypes.pop(), width)  # type: ignore[no-any-return]
    except Unproven:
        return False


def _bounds(x: Tensor) -> Tensor:
    rows, tokens = x.shape[:2]
    return torch.arange(0, rows * tokens + 1, tokens, dtype=torch.int32, device=x.device)


def attend(function: Any, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    """`function(q, k, v, **options)`, for a function of which `diffusers.is_attention` holds."""
    is_bare = all(name in _UNUSED and _is_unset(value) for name, value in options.items())
    if not is_bare or modes.is_traced() or not all(is_plain(x) and x.dim() == 4 for x in (q, k, v)):
        return function(q, k, v, **options)
    is_direct = function is functional.scaled_dot_product_attention
    heads = [x.transpose(1, 2) if is_direct else x for x in (q, k, v)]
    if not (_is_due(*heads) and (is_direct or diffusers.dispatches_to_pytorch(function))):
        return function(q, k, v, **options)
    (rows, tokens), keys, apart = heads[0].shape[:2], heads[1].shape[1], {}
    if keys != tokens:
        apart = {"key_bounds": _bounds(heads[1]), "longest_key": keys}
    flat = [x.flatten(0, 1) for x in heads]
    y = public(KERNEL)(*flat, _bounds(heads[0]), tokens, check_bounds=False, **apart)
    y = y.unflatten(0, (rows, tokens))
    return y.transpose(1, 2) if is_direct else y


def _is_unset(value: Any) -> bool:
    return value is None or (type(value) in (bool, int, float) and not value)
