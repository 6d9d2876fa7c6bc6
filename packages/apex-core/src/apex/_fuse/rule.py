"""A rule looks at one module, and offers to change it in one of three ways."""

from __future__ import annotations

import functools
from typing import Any, Callable, Hashable, NamedTuple, Sequence

from torch import Tensor, nn

from apex._core import modes
from apex._core.family import resolve


class Unproven(Exception):
    """The original code is to run. The message says why, for the report."""


class Replacement(NamedTuple):
    """Another `forward`. A call for which it raises `Unproven` gets the original."""

    forward: Callable[..., Any]  # Called with the module and a plain tensor on a GPU.
    any_arguments: bool = False  # Then `forward` gets every call as it came, on any device.
    # For a rule that joins several modules: what a call would do, or None. See `parts`.
    part: Callable[..., Any] | None = None


class Edit(NamedTuple):
    """Changes to single statements, in a copy of the module's own `forward`."""

    # `(definition, its globals, *facts)`: edits the syntax tree, and tells whether it did.
    rewrite: Callable[..., bool]
    facts: tuple[Hashable, ...]
    helpers: tuple[Callable[..., Any], ...]  # The new statements call `f` as `_apex_f`.


class Wrapper(NamedTuple):
    """Code around a module. Each member is called as `(inner, module, *args, **kwargs)`."""

    call: Callable[..., Any] | None = None  # Outside the module's hooks and checkpointing.
    forward: Callable[..., Any] | None = None  # Inside them.
    listed: bool = True  # False keeps a module that only serves others out of the report.


class Rule(NamedTuple):
    """A module takes the first replacement or else all edits, and then all wrappers, inside out."""

    name: str
    # Gives None for a module that is not of its kind, and raises `Unproven` for a near miss.
    offer: Callable[[Any], Replacement | Edit | Wrapper | None]
    needs: Sequence[str] = ()  # The public functions of other families that it calls.


@functools.lru_cache(maxsize=None)
def public(path: str) -> Any:
    """What "module:name" names. Raises `Unproven`, with the remedy, if its family is absent."""
    try:
        return resolve(path)
    except (ModuleNotFoundError, AttributeError) as error:  # Absent, or of another release.
        raise Unproven(str(error)) from None


def is_plain(tensor: Any) -> bool:
    """Whether this is a tensor for our kernels, and no subclass, which may behave otherwise."""
    plain = type(tensor) in modes.PLAIN_TYPES
    return plain and modes.on_nvidia_gpu(tensor) and not tensor.is_nested


def why_not_plain(*values: Any) -> str:
    odd = next(value for value in values if not is_plain(value))
    if isinstance(odd, Tensor) and not modes.on_nvidia_gpu(odd):
        return "its input is not on an NVIDIA GPU"
    return f"its input is a {type(odd).__name__}, not a plain tensor"


def names_of(module: nn.Module, wanted: Callable[[nn.Module], Any]) -> frozenset[str]:
    """The children that an edit may treat as `wanted`."""
    return frozenset(name for name, child in module.named_children() if wanted(child))
