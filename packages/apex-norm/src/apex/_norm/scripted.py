"""LayerNorm and RMSNorm in the Python that TorchScript compiles. It cannot see autocast."""

from typing import List, Optional

import torch
from torch import Tensor


def scripted_norm(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    residual: Optional[Tensor],
    shape: List[int],
    eps: float,
    centered: bool,
    mixed: bool,
    zero_centered: bool = False,
) -> Tensor:
    if residual is not None:
        raise RuntimeError("a scripted norm takes no residual: add it first, or use torch.export")
    if x.shape[-len(shape) :] != shape:
        raise RuntimeError("the input's shape must end in normalized_shape")
    h = x if x.dtype == torch.float64 else x.float()
    if centered:
        y = torch.layer_norm(h, shape, None, None, eps)
    else:
        dims = [-1 - dim for dim in range(len(shape))]
        y = h * torch.rsqrt(h.pow(2).mean(dims, keepdim=True) + eps)
    dtype = x.dtype
    if weight is not None:
        y = y * (weight.to(h.dtype) + 1 if zero_centered else weight.to(h.dtype))
        if mixed or (x.dtype == torch.float32 and weight.dtype != torch.float64):
            dtype = weight.dtype
    if bias is not None:
        y = y + bias.to(h.dtype)
    return y.to(dtype).contiguous()
