"""What a tensor subclass needs of PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.compat.names import Private

_MAKE_WRAPPER = Private("torch:Tensor._make_wrapper_subclass", since=(2, 1))
HAS_WRAPPERS, _make_wrapper = _MAKE_WRAPPER.expected, _MAKE_WRAPPER.function()

# A context in which no subclass's `__torch_function__` is asked.
functions_disabled = Private("torch._C:DisableTorchFunctionSubclass", since=(2, 1)).function()


def wrapper(kind: type, like: Tensor, device: torch.device) -> Any:
    """A tensor of that class without memory, which has the layout and the dtype of `like`."""
    layout = {"strides": like.stride(), "storage_offset": like.storage_offset()}
    return _make_wrapper(kind, like.shape, dtype=like.dtype, device=device, **layout)
