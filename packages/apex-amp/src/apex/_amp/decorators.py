"""Casts for functions of the user's choice. They act only while O1 does."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor

from apex._amp import casting
from apex._amp.containers import rebuilt
from apex._amp.options import HALF_DTYPES

Function = TypeVar("Function", bound=Callable[..., Any])
Rule = Callable[["set[torch.dtype]", torch.dtype], "torch.dtype | None"]

_CASTABLE = (torch.float32, *HALF_DTYPES)
_registered: dict[tuple[Any, str], Callable[[Any], Any]] = {}


def half_function(fn: Function) -> Function:
    """Cast the floating arguments of `fn` to 16 bits."""
    return _casting(fn, lambda found, half: half)


def float_function(fn: Function) -> Function:
    """Cast the floating arguments of `fn` to fp32."""
    return _casting(fn, lambda found, half: torch.float32)


def promote_function(fn: Function) -> Function:
    """Cast the floating arguments of `fn` to fp32, if their dtypes differ."""
    return _casting(fn, lambda found, half: torch.float32 if len(found) > 1 else None)


def register_half_function(module: Any, name: str) -> None:
    """Have the next O1 `initialize` apply `half_function` to `module.name`."""
    _register(module, name, half_function)


def register_float_function(module: Any, name: str) -> None:
    """Have the next O1 `initialize` apply `float_function` to `module.name`."""
    _register(module, name, float_function)


def register_promote_function(module: Any, name: str) -> None:
    """Have the next O1 `initialize` apply `promote_function` to `module.name`."""
    _register(module, name, promote_function)


def apply_registered(handle: casting.Handle) -> None:
    """Wrap what was registered, until `handle` is deactivated."""
    for (owner, name), decorator in _registered.items():
        if name in getattr(owner, "__dict__", ()):
            handle._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            handle._undo.callback(delattr, owner, name)
        wrapped = decorator(getattr(owner, name))
        if isinstance(owner, type) and not _takes_self(owner, name):
            wrapped = staticmethod(wrapped)
        setattr(owner, name, wrapped)


def _takes_self(owner: type, name: str) -> bool:
    attribute = inspect.getattr_static(owner, name, None)
    return hasattr(attribute, "__get__") and not isinstance(attribute, (staticmethod, classmethod))


def _register(module: Any, name: str, decorator: Callable[[Any], Any]) -> None:
    if not hasattr(module, name):
        raise ValueError(f"name must be a function of {module!r}, got {name!r}, which it lacks")
    _registered[module, name] = decorator


def _casting(fn: Any, rule: Rule) -> Any:
    # Autocast acts inside PyTorch's operations, where it would undo the cast that was asked for.
    primitive = (
        inspect.isbuiltin(fn)
        or inspect.ismethoddescriptor(fn)
        or getattr(fn, "__module__", None) in ("torch.functional", "torch.nn.functional")
    )

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        handle = casting.active
        if handle is None or casting.thread.suspended:
            return fn(*args, **kwargs)
        kind = handle.device_type
        values = (*args, *kwargs.values())
        dtype = rule({t.dtype for value in values for t in _tensors(value, kind)}, handle.dtype)
        if dtype is not None:
            args = tuple(_cast(value, kind, dtype) for value in args)
            kwargs = {key: _cast(value, kind, dtype) for key, value in kwargs.items()}
        if not primitive:
            return fn(*args, **kwargs)
        with torch.autocast(kind, enabled=False):
            return fn(*args, **kwargs)

    return wrapper


def _tensors(value: Any, device_type: str) -> list[Tensor]:
    """The tensors to cast in an argument. A list or tuple must consist of such alone."""
    if isinstance(value, Tensor):
        return [value] if value.dtype in _CASTABLE and value.device.type == device_type else []
    if isinstance(value, (list, tuple)):
        parts = [_tensors(item, device_type) for item in value]
        return [tensor for part in parts for tensor in part] if all(parts) else []
    return []


def _cast(value: Any, device_type: str, dtype: torch.dtype) -> Any:
    if not _tensors(value, device_type):
        return value
    if isinstance(value, Tensor):
        return value.to(dtype)
    return rebuilt(value, [_cast(item, device_type, dtype) for item in value])
