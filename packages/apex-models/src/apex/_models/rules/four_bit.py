"""Moves bitsandbytes' four-bit layers onto our dense functions, which read them in place.

Nothing is kept from call to call, so a merge or a new quantization takes effect at once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._fuse.parts.linear import FOUR_BITS, Dense, has_few_tokens, in_dtype, in_format
from apex._fuse.rule import Replacement, Rule, Unproven, public
from apex._models.libraries import bitsandbytes

_KERNEL = "apex.fused_dense:fused_dense_function"
FEW_TOKENS = "bitsandbytes' own kernel suits few tokens without gradients, as in generation"


def _layer(module: nn.Module, dtype: torch.dtype, cast: Any) -> Dense:
    weight, bias, compute = bitsandbytes.read(module, dtype)
    return Dense(
        in_format(module, weight), bias, None, None, 1.0, 0.0, False, cast or compute, dtype
    )


def _part(module: nn.Module, dtype: torch.dtype, cast: Any, few: bool) -> Dense | None:
    try:
        return None if few else _layer(module, dtype, cast)
    except Unproven:
        return None


def _forward(module: nn.Module, x: Tensor) -> Tensor:
    if has_few_tokens(x):
        raise Unproven(FEW_TOKENS)
    layer = _layer(module, x.dtype, modes.autocast_dtype(x))
    y = public(_KERNEL)(in_dtype(x, layer.compute), layer.weight, layer.bias)
    return in_dtype(y, layer.result)


def _offer(module: nn.Module) -> Replacement | None:
    if bitsandbytes.is_eight_bit(module):
        raise Unproven("its weight has eight bits, and we read only four")
    if not bitsandbytes.is_four_bit(module):
        return None
    if not bitsandbytes.has_known_code(module):
        raise Unproven(bitsandbytes.UNKNOWN_CODE)
    return Replacement(_forward, part=_part)


RULE = Rule(FOUR_BITS, _offer, [_KERNEL, bitsandbytes.WEIGHT])
