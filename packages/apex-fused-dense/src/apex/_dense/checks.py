"""Argument checks of every entry point. They raise `RuntimeError`, as Apex and PyTorch do."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apex._dense.settings import GELUS, Settings
from apex._dense.steps import Tensors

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


def _name(index: int, settings: Settings) -> str:
    kind, layer = "bias" if index % 2 else "weight", index // 2
    if settings.gated:
        return f"{('gate', 'up', 'down')[layer]}_{kind}"
    if settings.activations[0] in GELUS:
        return f"{kind}{layer + 1}"
    return kind if len(settings.activations) == 1 else f"{kind}_{layer}"


def check_block(x: Tensor, parameters: Tensors, settings: Settings, casting: bool = False) -> int:
    """Check a block's arguments, and return the width of its output."""
    check_input("input", x)
    dtypes, device = CASTABLE if casting else (x.dtype,), x.device
    width = features = x.shape[-1]
    for index, tensor in enumerate(parameters):
        is_up = settings.gated and index == 2  # It reads x, as the gate does.
        if index % 2:
            if tensor is None:
                continue
            fits = isinstance(tensor, Tensor) and tensor.shape == (width,)
        elif not isinstance(tensor, Tensor) or tensor.dim() != 2:
            fits = False
        elif is_up:
            fits = tensor.shape == (width, features)
        else:
            rows, cols = tensor.shape
            fits = cols == width
            width = rows if fits else width
        if not fits or tensor is None or tensor.dtype not in dtypes or tensor.device != device:
            shape = f"{width}," if index % 2 else f"{width}, {features}" if is_up else f"n, {width}"
            if fits and tensor is not None:
                shape = str(tuple(tensor.shape))[1:-1]
            raise RuntimeError(
                f"{_name(index, settings)} must be {' or '.join(map(str, dtypes))} of shape "
                f"({shape}) on {device}, for an input of shape {tuple(x.shape)}; "
                f"got {describe(tensor)}"
            )
    return width
