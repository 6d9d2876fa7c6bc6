"""LayerNorm from the norm family where that is installed, and else from PyTorch."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apex._core.tensors import compute_type

try:
    from apex.normalization import normalize
except ModuleNotFoundError:
    normalize = None  # type: ignore[assignment]


def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Contiguous and in the dtype of `x`, whatever autocast says."""
    if normalize is not None:
        y: Tensor = normalize(x, weight, bias, eps=eps, shape=shape)
    else:
        wide = compute_type(x.dtype)
        y = torch.layer_norm(x.to(wide), shape, weight.to(wide), bias.to(wide), eps).to(x.dtype)
    return y.contiguous()
