"""The types of an operator's options, and the plain values that a launch is made for."""

from __future__ import annotations

from typing import Any, Hashable

from torch import Tensor

_NUMBERS = {"bool": bool, "int": int, "float": float}


def field_types(Options: Any) -> dict[str, tuple[str, bool]]:
    """Each field's annotation without `| None`, and whether it had that."""
    types = {}
    for name, annotation in Options.__annotations__.items():
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        required, optional, _ = text.partition(" | None")
        types[name] = required, bool(optional)
    return types


def plain(types: dict[str, tuple[str, bool]], options: Any) -> list[Any]:
    """The options in their declared types. Equal ones, such as 2 and 2.0, share a launch."""
    return [
        None if value is None and optional else _converted(name, kind, value)
        for (name, (kind, optional)), value in zip(types.items(), options)
    ]


def _converted(name: str, kind: str, value: Any) -> Any:
    if kind.startswith("tuple["):
        return tuple([_converted(name, kind[len("tuple[") : -len(", ...]")], v) for v in value])
    if kind not in _NUMBERS:
        return value
    try:
        number = _NUMBERS[kind](value)
        if kind != "int" or number == value:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise TypeError(f"{name} must be of type {kind}, got {value!r}")


def is_fixed(value: Any) -> bool:
    """Whether options can be a key. A tensor is hashed by identity, whatever it holds by now."""
    if isinstance(value, tuple):
        return all(map(is_fixed, value))
    return isinstance(value, Hashable) and not isinstance(value, Tensor)
