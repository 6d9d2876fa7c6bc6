"""What launchers need to know about tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core.errors import KernelUnavailable

_TYPE_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def type_name(dtype: torch.dtype) -> str:
    """The prelude's name for `dtype`. Any other dtype sends the operation to its fallback."""
    name = _TYPE_NAMES.get(dtype)
    if name is None:
        raise KernelUnavailable(
            f"there is no kernel for {dtype}",
            "Use float32, float16 or bfloat16.",
            expected=dtype is torch.float64,
        )
    return name


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic on such values."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def widest_vector(limit: int, length: int, *tensors: Tensor | None) -> int:
    """The most elements, a power of two up to `limit`, that one aligned access may move.

    It divides `length`. A contiguous view can start anywhere, so addresses limit it too.
    """
    bits = limit | length
    for tensor in tensors:
        if tensor is not None:
            bits |= tensor.data_ptr() // tensor.element_size()
    return bits & -bits


def addressable(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it is not contiguous from a 16-byte boundary on."""
    if tensor.is_contiguous() and not tensor.data_ptr() & 15:
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)
