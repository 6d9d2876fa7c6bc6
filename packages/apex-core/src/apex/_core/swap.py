"""Gives one module a faster `forward`, and leaves everything else about it as it was."""

from __future__ import annotations

import copy
import functools
from types import MethodType
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from apex._core import modes
from apex._core.compat.state import dispatch_modes_paused

_PLAIN_TYPES = (Tensor, nn.Parameter)


class Swap(NamedTuple):
    """A family's offer for one module. Traced and compiled calls get the original `forward`."""

    name: str
    # Called with the module and a plain tensor on a GPU. None leaves this call to the original.
    forward: Callable[..., Any]
    # Then `forward` gets every call as it came, on any device, and declines with NotImplemented.
    any_arguments: bool = False
    # For a norm: given the module and an input, its `Norm` or None.
    norm: Callable[[Any, Tensor], Norm | None] | None = None
    # For a layer: given x, three such layers and an activation's name, their gated MLP or None.
    gated_mlp: Callable[..., Any] | None = None


class Norm(NamedTuple):
    """What a swapped norm would do to an input, for a swap that joins it with its neighbours."""

    weight: Tensor | None
    bias: Tensor | None
    shape: tuple[int, ...]
    eps: float
    centered: bool
    zero_centered: bool
    dtype: torch.dtype  # Of the output.


class Unproven(Exception):
    """A module resembles what a family can swap, but might compute something else."""


def swap_of(module: nn.Module) -> Swap | None:
    """None after a parametrization, which would run again each time that a proof reads a weight."""
    kind = type(module)
    swap: Swap | None = getattr(kind, "_apex_swap", None)
    if swap is None or "_apex_swap" in vars(kind):
        return swap
    return None if parametrize.is_parametrized(module) else swap


def class_forward(module: nn.Module) -> Any:
    """The `forward` of the module's class, or of the class that it had before its swap.

    The class of a scripted module has none.
    """
    forward = getattr(type(module), "forward", None)
    base = getattr(forward, "_apex_base", None)
    return forward if base is None else base.forward


def probe(module: nn.Module, x: Tensor) -> Tensor:
    """What the original `forward` gives for `x`, unseen by autograd and by dispatch modes."""
    with torch.no_grad(), dispatch_modes_paused():
        y: Tensor = class_forward(module)(module, x)
    torch.clear_autocast_cache()  # It may now hold copies of weights that pass no gradient on.
    return y


def is_plain(tensor: Any) -> bool:
    """Whether this is a tensor for our kernels, and no subclass, which may behave otherwise."""
    return type(tensor) in _PLAIN_TYPES and modes.on_nvidia_gpu(tensor) and not tensor.is_nested


def apply(module: nn.Module, swap: Swap) -> None:
    """Move `module` to a subclass of its class that has the same name, or to another such."""
    kind: Any = type(module)
    base = kind.__base__ if "_apex_swap" in vars(kind) else kind
    if class_forward(module) is None:
        raise Unproven("it is scripted")
    # A library that wraps `forward` keeps the method under another name. Only the wrapper of
    # `device_map` is known to look it up there for each call.
    kept = [name for name, value in vars(module).items() if _is_method(value, module, kind.forward)]
    if "forward" in vars(module) and {"forward", "_old_forward"}.isdisjoint(kept):
        raise Unproven("another library has replaced its forward; fuse before that happens")
    if parametrize.is_parametrized(module):
        raise Unproven("it is parametrized; fuse before that happens")
    for name in ("__new__", "__reduce__", "__reduce_ex__", "__deepcopy__"):
        if getattr(base, name, None) is not getattr(nn.Module, name, None):
            raise Unproven(f"its class has its own {name}; with FSDP2, fuse before fully_shard")
    module.__class__ = _subclass(base, base.forward, swap)
    vars(module).update(dict.fromkeys(kept, MethodType(type(module).forward, module)))


def _is_method(value: Any, module: nn.Module, function: Any) -> bool:
    return isinstance(value, MethodType) and value.__self__ is module and value.__func__ is function


def _forward(base: Any, proven: Any, swap: Swap) -> Any:
    """A compiler gets the original operations, which it can fuse with their neighbours."""
    fast = swap.forward

    def of_any_arguments(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not modes.is_traced() and base.forward is proven:
            result = fast(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return base.forward(self, *args, **kwargs)

    def of_one_tensor(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not modes.is_traced() and len(args) + len(kwargs) == 1 and base.forward is proven:
            x = args[0] if args else kwargs.get(proven.__code__.co_varnames[1])
            y = fast(self, x) if is_plain(x) and swap_of(self) is not None else None
            if y is not None:
                return y
        return base.forward(self, *args, **kwargs)

    forward: Any = functools.wraps(proven)(
        of_any_arguments if swap.any_arguments else of_one_tensor
    )
    forward._apex_base = base
    return forward


@functools.lru_cache(maxsize=None)
def _subclass(base: Any, proven: Any, swap: Swap) -> type:
    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        """A pickle holds the original class, so it opens without us."""
        return (object.__new__, (base,), *base.__reduce_ex__(self, 2)[2:])

    def __deepcopy__(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(self)] = object.__new__(type(self))
        # Not `self.__getstate__`, which a later parametrization makes raise.
        twin.__setstate__(copy.deepcopy(getattr(base, "__getstate__", vars)(self), memo))
        return twin

    members = {member.__name__: member for member in (__reduce_ex__, __deepcopy__)}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    swapped = {"forward": _forward(base, proven, swap), "_apex_swap": swap}
    return type(base)(base.__name__, (base,), {**swapped, **members, **names})
