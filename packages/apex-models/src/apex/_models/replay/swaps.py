"""Finds a model's layers, and sends their calls through its `Stack`."""

from __future__ import annotations

import functools
from typing import Any, Iterator

from torch import nn

from apex._core import swap
from apex._core.fuse import FuseReport
from apex._core.swap import Swap, Unproven
from apex._models.replay import cuda
from apex._models.replay.stack import Stack

_NAME = "CUDA graph"


class _Seat:
    """A layer's place in its stack. A copy or a pickle of the layer has None, and runs eagerly."""

    __slots__ = ("owner", "place", "stack")

    def __init__(self, layer: nn.Module, place: int, stack: Stack) -> None:
        self.owner, self.place, self.stack = id(layer), place, stack

    def __reduce__(self) -> Any:
        return (tuple, ())


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists that hold several composite modules of one class."""
    children = list(module.named_children())
    if isinstance(module, (nn.ModuleList, nn.Sequential)) and len(children) > 1:
        kinds = {type(child).__qualname__ for _, child in children}
        if len(kinds) == 1 and all(
            next(child.children(), None) is not None for _, child in children
        ):
            yield from ((prefix + name, child) for name, child in children)
            return
    for name, child in children:
        yield from _layers(child, f"{prefix}{name}.")


@functools.lru_cache(maxsize=None)
def _replaying(inner: Swap | None) -> Swap:
    def eagerly(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = NotImplemented if inner is None else inner.forward(layer, *args, **kwargs)
        if result is NotImplemented:
            return swap.class_forward(layer)(layer, *args, **kwargs)
        return result

    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        seat = vars(layer).get("_apex_seat")
        if not seat or seat.owner != id(layer):
            return eagerly(layer, *args, **kwargs)
        return seat.stack.call(seat.place, layer, eagerly, args, kwargs)

    return Swap(_NAME if inner is None else f"{inner.name}, {_NAME}", forward, any_arguments=True)


def replay_layers(model: nn.Module, report: FuseReport) -> None:
    if not cuda.is_available():
        report.notes.append("graphs=True does nothing here: it needs an NVIDIA GPU and PyTorch 2.5")
        return
    layers, stack = list(_layers(model)), Stack()
    if not layers:
        report.notes.append("graphs=True does nothing here: the model has no list of like layers")
        return
    for place, (name, layer) in enumerate(layers):
        inner = swap.swap_of(layer)
        try:
            if inner is None or not inner.name.endswith(_NAME):
                if inner is not None and not inner.any_arguments:
                    raise Unproven("it is one kernel call already")
                swap.apply(layer, _replaying(inner))
        except Unproven as reason:
            report.left_alone[name] = f"{type(layer).__name__}: {reason}"
        else:
            vars(layer)["_apex_seat"] = _Seat(layer, place, stack)
            report.swapped[name] = swap.swap_of(layer).name  # type: ignore[union-attr]
    report.graphs = stack.statistics
