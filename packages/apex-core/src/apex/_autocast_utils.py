"""Autocast helpers that Apex's clients import."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from apex._core.compat import autocast_dtype


def _cast(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if not value.is_floating_point() or value.dtype is torch.float64:
            return value
        dtype = autocast_dtype(value.device.type)
        return value if dtype is None else value.to(dtype)
    if isinstance(value, Mapping):
        return {key: _cast(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_cast, value))
    return value


def _cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """Cast floating tensors, fp64 aside, to the autocast dtype of their device, if it has one."""
    return tuple(map(_cast, args))


def _get_autocast_dtypes() -> list[torch.dtype]:
    """The dtypes that autocast can use on this machine."""
    if torch.cuda.is_available() and not torch.cuda.is_bf16_supported():
        return [torch.half]
    return [torch.half, torch.bfloat16]


def _get_current_dtype(dtype: torch.dtype | None = None) -> torch.dtype:
    """The CUDA autocast dtype, else fp32. As in Apex, `dtype` has no effect."""
    return autocast_dtype("cuda") or torch.float
