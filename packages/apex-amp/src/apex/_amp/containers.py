"""Casts the tensors inside a model's inputs and outputs, and keeps the containers' types."""

from __future__ import annotations

import copy
import types
from collections import UserDict, UserString
from collections.abc import Mapping, MutableMapping, MutableSequence, MutableSet, Sequence, Set
from typing import Any, Callable, Optional, Tuple

import torch
from torch import Tensor

from apex._core import modes
from apex._core.compat.tensors import version_of

_ATOMS = (str, bytes, bytearray, memoryview, range, UserString, type, int, float, type(None))
Visit = Optional[Callable[[Tensor], None]]
_Copy = Tuple[Any, Any]  # What the caller gave, and what was made of it.


def cast_all(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its floating tensors in `dtype`."""
    return _cast(value, dtype, None, [])[0]


def call_with_casts(
    function: Callable[..., Any], args: Any, kwargs: Any, dtype: torch.dtype, visit: Visit = None
) -> Any:
    """Call it on cast arguments. What it writes to one of them is written to the caller's too.

    `visit` is shown each floating tensor.
    """
    copies: list[_Copy] = []
    args = [_cast(value, dtype, visit, copies)[0] for value in args]
    kwargs = {key: _cast(value, dtype, visit, copies)[0] for key, value in kwargs.items()}
    before = [_contents(twin) for _, twin in copies]
    result = function(*args, **kwargs)
    for (original, twin), old in zip(copies, before):
        _write_back(original, twin, old, copies)
    return result


def _cast(value: Any, dtype: torch.dtype, visit: Visit, copies: list[_Copy]) -> tuple[Any, bool]:
    """Also tells whether anything changed. If not, a container is passed on, and not a copy."""
    result, changed = _converted(value, dtype, visit, copies)
    if changed and result is not value:
        copies.append((value, result))
    return result, changed


def _converted(
    value: Any, dtype: torch.dtype, visit: Visit, copies: list[_Copy]
) -> tuple[Any, bool]:
    if isinstance(value, Tensor):
        if not value.is_floating_point():
            return value, False
        if visit is not None:
            visit(value)
        if value.dtype != dtype and not modes.is_traced() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # Or else a write to the copy would leave no trace.
                return value.detach().to(dtype), True
        return value.to(dtype), value.dtype != dtype
    if isinstance(value, _ATOMS):
        return value, False
    if isinstance(value, (types.GeneratorType, map, zip)):
        return (_cast(item, dtype, visit, [])[0] for item in value), True
    # A mapping may answer for any attribute, so only its class is asked.
    if hasattr(type(value) if isinstance(value, Mapping) else value, "to"):
        return value.to(dtype), True
    if not isinstance(value, (Mapping, Sequence, Set)):
        return value, False
    members = value.values() if isinstance(value, Mapping) else value
    results = [_cast(member, dtype, visit, copies) for member in members]
    if not any(changed for _, changed in results):
        return value, False
    return rebuilt(value, [item for item, _ in results]), True


def _contents(value: Any) -> Any:
    """What a write to `value` changes, or None if no write can be seen."""
    if isinstance(value, Tensor):
        return None if modes.is_traced() or value.is_inference() else version_of(value)
    if isinstance(value, MutableMapping):
        return dict(value.items())
    return list(value) if isinstance(value, (MutableSequence, MutableSet)) else None


def _write_back(original: Any, twin: Any, old: Any, copies: list[_Copy]) -> None:
    def uncast(member: Any) -> Any:
        for source, copied in copies:
            if copied is member:
                return source
        return member

    if old is None or (type(original) is not type(twin) and not isinstance(twin, Tensor)):
        return
    new = _contents(twin)
    if isinstance(twin, Tensor):
        if new != old and isinstance(original, Tensor):  # Other elements keep their precision.
            same = original.to(twin.dtype) == twin
            original.copy_(original.where(same, twin.to(original.dtype)))
    elif isinstance(twin, MutableMapping):
        for key in old:
            if key not in new and key in original:
                del original[key]
        for key, member in new.items():
            if key not in old or member is not old[key]:
                original[key] = uncast(member)
    elif len(new) != len(old) or any(ours is not theirs for ours, theirs in zip(new, old)):
        original.clear()
        for member in new:
            (original.add if isinstance(original, MutableSet) else original.append)(uncast(member))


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
