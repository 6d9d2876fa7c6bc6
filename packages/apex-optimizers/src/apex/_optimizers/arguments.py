"""Checks of the arguments of `amp_C`'s functions, which are named as its users know them."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

import torch
from torch import Tensor

from apex._core import compat
from apex._optimizers.engine import Batch
from apex._optimizers.layout import Lists

Function = TypeVar("Function", bound=Callable[..., Any])

_NAMES = tuple(f"tensor_lists[{at}]" for at in range(5))


def untraced(function: Function) -> Function:
    """Under torch.compile, run `function` as it is between two graphs."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return compat.outside_compiler(function)(*args, **kwargs)

    return cast(Function, call)


def batch_of(
    flag: Tensor, lists: Lists, contents: str, order: tuple[int, ...] = (), model: str = ""
) -> Batch:
    """Check the flag, and the lists that `contents` names. The rule takes them in `order`."""
    if len(lists) != contents.count(",") + 1 or any(isinstance(x, Tensor) for x in lists):
        kinds = ", ".join(type(entry).__name__ for entry in lists)
        raise RuntimeError(f"tensor_lists must be the lists [{contents}], got [{kinds}]")
    if order:
        batch = Batch([lists[at] for at in order], [_NAMES[at] for at in order], model)
    else:
        batch = Batch(lists, _NAMES, model)
    if not isinstance(flag, Tensor) or flag.dtype is not torch.int32 or flag.numel() == 0:
        raise RuntimeError(f"noop_flag must be an int32 tensor of one element, got {_show(flag)}")
    for bucket in batch.layout.buckets:
        if bucket.device != flag.device:
            raise RuntimeError(
                f"{batch.names[0]}[{bucket.indices[0]}] must be on {flag.device}, as noop_flag is, "
                f"got {bucket.device}"
            )
    return batch


def first(flag: Tensor) -> Tensor:
    """The element of `noop_flag` that counts."""
    return flag if flag.numel() == 1 else flag[(0,) * flag.dim()]


def scalar(name: str, value: Any) -> Any:
    """A number, or a tensor of one element that is left on its device."""
    if not isinstance(value, Tensor):
        return float(value)
    if value.numel() != 1:
        raise RuntimeError(f"{name} must be a number or have one element, got {_show(value)}")
    return value


def per_tensor_values(name: str, value: Any, batch: Batch) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != len(batch):
        raise RuntimeError(
            f"{name} must have an element for each of the {len(batch)} tensors, got {_show(value)}"
        )
    return value


def choice(name: str, value: Any, *allowed: int) -> int:
    if value not in allowed:
        raise RuntimeError(f"{name} must be one of {allowed}, got {value!r}")
    return int(value)


def one_element(name: str, value: Any, dtype: torch.dtype, like: Any) -> None:
    device = getattr(like, "device", None)
    if not isinstance(value, Tensor) or (value.dtype, value.numel(), value.device) != (
        dtype,
        1,
        device,
    ):
        raise RuntimeError(f"{name} must be one {dtype} element on {device}, got {_show(value)}")


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {tuple(value.shape)} on {value.device}"
    return type(value).__name__
