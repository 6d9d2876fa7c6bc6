"""Notices any change to what a layer's Python code could read, which a graph would have frozen."""

from __future__ import annotations

import contextlib
from types import FunctionType, MethodType, ModuleType
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._core.compat.tensors import version_of
from apex._core.swap import is_plain
from apex._models.replay.arguments import Declined

_UNWATCHED = (type, ModuleType, FunctionType)
_MOST_CONTAINERS = 100_000


class Snapshot:
    """Copies of every dict, list and set that a layer leads to, and the places of its tensors.

    That covers hooks, adapters, `training`, configurations and replaced modules alike.
    """

    def __init__(self, layer: nn.Module) -> None:
        self._modules = list(layer.modules())
        if any(map(compat.call_is_observed, self._modules[1:])):
            raise Declined("a module inside a layer has a hook, or a forward of its own")
        self._containers: list[Any] = []
        self._tensors: list[Tensor] = []
        self._collect(layer)
        if not all(is_plain(tensor) for tensor in self._tensors):
            raise Declined("a layer holds a tensor that is sharded, quantized or not on the GPU")
        self.trained = [weight for weight in layer.parameters() if weight.requires_grad]
        known = set(map(id, layer.parameters()))
        self._others = [tensor for tensor in self._tensors if id(tensor) not in known]
        if any(tensor.requires_grad for tensor in self._others):
            raise Declined("a layer holds a tensor that needs a gradient and is not its parameter")
        self._copies = [dict(c) if isinstance(c, dict) else c.copy() for c in self._containers]
        self._places = [
            (table, name, value)
            for table in self._containers
            if isinstance(table, dict)
            for name, value in table.items()
            if isinstance(value, Tensor)
        ]
        self._classes: list[Any] = list(map(type, self._modules))
        self._forwards = {kind: kind.forward for kind in self._classes}
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._described = self._describe()
        self._versions = list(map(version_of, self._others))

    def _collect(self, layer: nn.Module) -> None:
        waiting: list[Any] = [layer]
        seen = set()
        while waiting:
            value = waiting.pop()
            if id(value) in seen or isinstance(value, _UNWATCHED):
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                self._tensors.append(value)
            elif isinstance(value, (dict, list, set, tuple)):
                self._containers += [] if isinstance(value, tuple) else [value]
                waiting += value.values() if isinstance(value, dict) else value
            elif isinstance(value, MethodType):
                waiting.append(value.__self__)
            elif value is layer:  # Its own hooks run outside its `forward`.
                self._containers.append(vars(layer))
                waiting += [v for name, v in vars(layer).items() if "_hook" not in name]
            elif hasattr(value, "__dict__"):
                waiting.append(vars(value))
            if len(self._containers) > _MOST_CONTAINERS:
                raise Declined("a layer's attributes lead to too many objects to watch")

    def _describe(self) -> list[Any]:
        return [(t.dtype, t.shape, t.stride(), t.requires_grad) for t in self._tensors]

    def is_in_place(self) -> bool:
        """Whether every tensor still has the memory that it had."""
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def holds(self) -> bool:
        if not all(table.get(name) is tensor for table, name, tensor in self._places):
            return False
        try:
            same = self._containers == self._copies
        except (RuntimeError, ValueError):  # One tensor or array was compared with another.
            return False
        return (
            same
            and self.is_in_place()
            and self._describe() == self._described
            and list(map(type, self._modules)) == self._classes
            and all(kind.forward is forward for kind, forward in self._forwards.items())
            and not compat.has_global_module_hooks()
        )

    def buffers_are_unwritten(self) -> bool:
        return list(map(version_of, self._others)) == self._versions

    @contextlib.contextmanager
    def aliased(self) -> Iterator[list[nn.Parameter]]:
        """Give the layer other Parameters in the same memory, for as long as the block lasts.

        They have no hooks, and no node in the autograd graph that belongs to another stream.
        """
        aliases = {id(weight): nn.Parameter(weight.detach()) for weight in self.trained}
        places = [place for place in self._places if id(place[2]) in aliases]
        try:
            for table, name, weight in places:
                table[name] = aliases[id(weight)]
            yield list(aliases.values())
        finally:
            for table, name, weight in places:
                table[name] = weight


def settings(x: Tensor) -> tuple[Any, ...]:
    """PyTorch's switches that choose a layer's kernels."""
    cuda = torch.backends.cuda
    return (
        x.device,
        compat.autocast_dtype(x.device.type),
        compat.matmul_uses_tf32(),
        torch.are_deterministic_algorithms_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )
