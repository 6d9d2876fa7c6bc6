"""Gives one module a faster `forward`, and leaves everything else about it as it was."""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable, NamedTuple, Optional

from torch import Tensor, nn
from torch.nn.utils import parametrize

from apex._core import modes


class Swap(NamedTuple):
    """A family's offer for one module."""

    name: str
    # Called with the module and a plain tensor on a GPU. None leaves this call to the original.
    forward: Callable[[Any, Tensor], Optional[Tensor]]  # noqa: UP045  (evaluated on Python 3.8)


class Unproven(Exception):
    """A module resembles what a family can swap, but might compute something else."""


def swap_of(module: nn.Module) -> Swap | None:
    return getattr(type(module), "_apex_swap", None)


def original_forward(module: nn.Module, x: Tensor) -> Tensor:
    """What a swapped module computed before."""
    return type(module)._apex_original(module, x)  # type: ignore[attr-defined]


def apply(module: nn.Module, swap: Swap) -> None:
    """Move `module` to a subclass of its class that has the same name."""
    kind: Any = type(module)
    if "forward" in vars(module):
        raise Unproven("another library has replaced its forward; fuse before that happens")
    if parametrize.is_parametrized(module):
        raise Unproven("it is parametrized; fuse before that happens")
    for name in ("__new__", "__reduce__", "__reduce_ex__", "__deepcopy__"):
        if getattr(kind, name, None) is not getattr(nn.Module, name, None):
            raise Unproven(f"its class has its own {name}; with FSDP2, fuse before fully_shard")
    module.__class__ = _subclass(kind, kind.forward, swap)


@functools.lru_cache(maxsize=None)
def _subclass(base: Any, proven: Any, swap: Swap) -> type:
    keyword = proven.__code__.co_varnames[1]
    fast = swap.forward

    @functools.wraps(proven)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler gets the original operations, which it can fuse with their neighbours.
        if not modes.is_traced() and len(args) + len(kwargs) == 1 and base.forward is proven:
            x = args[0] if args else kwargs.get(keyword)
            if type(x) is Tensor and modes.on_nvidia_gpu(x) and not x.is_nested:
                y = fast(self, x)
                if y is not None:
                    return y
        return base.forward(self, *args, **kwargs)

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
    marks = {"_apex_swap": swap, "_apex_original": staticmethod(proven)}
    return type(base)(base.__name__, (base,), {"forward": forward, **members, **names, **marks})
