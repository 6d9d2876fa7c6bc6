"""Casts the tensors inside a model's inputs and outputs, and keeps the containers' types."""

from __future__ import annotations

import copy
import types
from collections import UserDict, UserString
from collections.abc import Mapping, Sequence, Set
from typing import Any, Callable, Optional

import torch
from torch import Tensor

_ATOMS = (str, bytes, bytearray, memoryview, range, UserString, type, int, float, type(None))
Visit = Optional[Callable[[Tensor], None]]


def cast_all(value: Any, dtype: torch.dtype, visit: Visit = None) -> Any:
    """`value` with its floating tensors in `dtype`. `visit` is shown each of them."""
    return _cast(value, dtype, visit)[0]


def _cast(value: Any, dtype: torch.dtype, visit: Visit) -> tuple[Any, bool]:
    """Also tells whether anything changed. If not, a container is passed on, and not a copy."""
    if isinstance(value, Tensor):
        if not value.is_floating_point():
            return value, False
        if visit is not None:
            visit(value)
        return value.to(dtype), value.dtype != dtype
    if isinstance(value, _ATOMS):
        return value, False
    if isinstance(value, (types.GeneratorType, map, zip)):
        return (cast_all(item, dtype, visit) for item in value), True
    # A mapping may answer for any attribute, so only its class is asked.
    if hasattr(type(value) if isinstance(value, Mapping) else value, "to"):
        return value.to(dtype), True
    if not isinstance(value, (Mapping, Sequence, Set)):
        return value, False
    members = value.values() if isinstance(value, Mapping) else value
    results = [_cast(member, dtype, visit) for member in members]
    if not any(changed for _, changed in results):
        return value, False
    return rebuilt(value, [item for item, _ in results]), True


def rebuilt(container: Any, items: list[Any]) -> Any:
    """A container of the same type, with `items` as its members or values."""
    kind = type(container)
    if not isinstance(container, Mapping):
        return kind(*items) if hasattr(kind, "_make") else kind(items)
    if kind is dict or not isinstance(container, (dict, UserDict)):
        return kind(dict(zip(container.keys(), items)))
    result = copy.copy(container)  # Subclasses have constructors and attributes of their own.
    for key, item in zip(container.keys(), items):
        result[key] = item
    return result
