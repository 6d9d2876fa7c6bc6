"""Argument checks of every entry point. They raise `RuntimeError`, as Apex and PyTorch do."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
CASTABLE = FLOATS[:3]


def describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return "None" if value is None else f"a {type(value).__name__}"
    return f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"


def check_input(name: str, x: Tensor, rank: int = 1) -> None:
    if not isinstance(x, Tensor) or x.dim() < rank or x.dtype not in FLOATS:
        dimensions = " with at least one dimension" if rank else ""
        raise RuntimeError(
            f"{name} must be a float32, float16, bfloat16 or float64 tensor{dimensions}, "
            f"got {describe(x)}"
        )


def check_like(name: str, tensor: Tensor, shape: Sequence[int], x: Tensor) -> None:
    """Require `shape`, and the dtype and device of `x`."""
    fits = isinstance(tensor, Tensor) and tensor.shape == tuple(shape)
    if not fits or tensor.dtype is not x.dtype or tensor.device != x.device:
        raise RuntimeError(
            f"{name} must be {x.dtype} of shape {tuple(shape)} on {x.device}, "
            f"got {describe(tensor)}"
        )


def check_parameter(
    name: Callable[[], str], tensor: Any, shape: Sequence[Any], dtypes: Sequence[Any], x: Tensor
) -> None:
    """Require `shape`, in which None is any size, one of `dtypes`, and the device of `x`."""
    if isinstance(tensor, Tensor) and tensor.dtype in dtypes and tensor.device == x.device:
        found = tensor.shape
        if (
            len(found) == len(shape)
            and (shape[0] is None or shape[0] == found[0])
            and (shape[-1] is None or shape[-1] == found[-1])
        ):
            return
    sizes = ", ".join(["n" if size is None else str(size) for size in shape])
    sizes += "," if len(shape) == 1 else ""
    raise RuntimeError(
        f"{name()} must be {' or '.join(map(str, dtypes))} of shape ({sizes}) on {x.device}, "
        f"for an input of shape {tuple(x.shape)}; got {describe(tensor)}"
    )
