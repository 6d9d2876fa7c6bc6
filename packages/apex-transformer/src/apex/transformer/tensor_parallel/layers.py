"""The attributes that say how a tensor is split over the tensor-parallel ranks."""

from __future__ import annotations

from torch import Tensor

from apex._core import lacking

__all__ = [
    "copy_tensor_model_parallel_attributes",
    "set_defaults_if_not_set_tensor_model_parallel_attributes",
    "set_tensor_model_parallel_attributes",
]
__getattr__ = lacking.explained(__name__)

_DEFAULTS = {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 1}


def set_tensor_model_parallel_attributes(
    tensor: Tensor, is_parallel: bool, dim: int, stride: int
) -> None:
    present = [name for name in _DEFAULTS if hasattr(tensor, name)]
    if present:
        raise AssertionError(f"tensor must not be marked yet, but has {present}")
    for name, value in zip(_DEFAULTS, (is_parallel, dim, stride)):
        setattr(tensor, name, value)


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    for name, default in _DEFAULTS.items():
        setattr(tensor, name, getattr(tensor, name, default))


def copy_tensor_model_parallel_attributes(
    destination_tensor: Tensor, source_tensor: Tensor
) -> None:
    for name in _DEFAULTS:
        if hasattr(source_tensor, name):
            setattr(destination_tensor, name, getattr(source_tensor, name))
