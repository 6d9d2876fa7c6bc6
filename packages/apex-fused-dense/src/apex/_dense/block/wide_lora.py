"""Adapters that keep their own dtype, beside an fp16 input without autocast.

Nothing there suggests a loss scale, and what passes a young adapter's small B underflows in fp16.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex._dense.activations import NONE
from apex._dense.block import op
from apex._dense.block.calls import call_block


def is_needed(x: Any, casting: bool, layers: Sequence[Sequence[Any]]) -> bool:
    if casting or not isinstance(x, Tensor) or x.dtype is not torch.float16:
        return False
    factors = [factor for layer in layers for factor in layer[2:4] if isinstance(factor, Tensor)]
    return len([factor for factor in factors if factor.dtype is not torch.float16]) > 0


def linear(x: Tensor, layer: Sequence[Any], transposed: bool = False) -> Tensor:
    """A layer as `calls.whole_layer` gives it, with its adapter in fp32."""
    weight, bias, a, b, scale, dropout = layer
    y: Tensor = call_block(op.dense, op.Options((NONE,), transposed=transposed), x, weight, bias)
    if a is None and b is None:
        return y
    require = partial(op.require_of_layer, op.ONE_LAYER, x, 0, 1)
    op.check_adapter(require, x, a, b, y.shape[-1], x.shape[-1])
    low = functional.linear(functional.dropout(x.float(), dropout), a.float())
    return (y + functional.linear(low * scale, b.float())).to(x.dtype)
