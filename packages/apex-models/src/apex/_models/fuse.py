"""This family's part in `apex.fuse`."""

from __future__ import annotations

from typing import Any, Callable

from torch import nn

from apex._core.fuse import FuseReport, require_module, swap_modules
from apex._core.swap import Swap

# Each returns a swap, or None for a module that is not of its kind, or raises `Unproven`.
_CHOOSERS: tuple[Callable[[nn.Module], Swap | None], ...] = ()


def choose(module: nn.Module) -> Swap | None:
    return next(filter(None, (chooser(module) for chooser in _CHOOSERS)), None)


def fuse(target: Any, loss: bool | None) -> FuseReport:
    require_module(target)
    report = swap_modules(target)
    return report
