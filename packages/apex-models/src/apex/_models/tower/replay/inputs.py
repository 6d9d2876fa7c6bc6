"""Memory for the arguments that the layers of a packed pass have in common, such as positions.

All graphs read them there, so they are copied once a pass, and not for each layer.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core.compat.tensors import version_of


class _Memory:
    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.source: Tensor | None = None  # The tensor whose values it has.
        self.version = 0


class Input:
    """The start of such memory, in the shape that one graph reads."""

    def __init__(self, memory: _Memory, shape: Sequence[int]) -> None:
        self._memory, self.tensor = memory, memory.values[: math.prod(shape)].view(shape)

    def write(self, source: Tensor) -> None:
        memory, version = self._memory, version_of(source)
        if memory.source is not source or memory.version != version:
            # Through `.data`, since what a graph has saved of it is written again for backward.
            self.tensor.data.copy_(source.detach())
            memory.source, memory.version = source, version


class SharedInputs:
    def __init__(self) -> None:
        self._latest: dict[Any, _Memory] = {}
        self._all: list[_Memory] = []

    def input(self, at: int, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Input:
        """For the tensor at this place among a layer's arguments."""
        key, count = (at, dtype, device), math.prod(shape)
        if key not in self._latest or len(self._latest[key].values) < count:
            self._latest[key] = _Memory(torch.empty(count, dtype=dtype, device=device))
            self._all.append(self._latest[key])
        return Input(self._latest[key], shape)

    def forget(self) -> None:
        """Between passes, a tensor may have been written without a trace."""
        for memory in self._all:
            memory.source = None
