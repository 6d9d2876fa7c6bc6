"""Notes the steps of a layer's proof, so that two runs can be compared.

A layer that was given no mask gets a `Batch` when it is packed, and nothing can keep its code from
asking `mask is None`. So it is also run without one, and must do the same.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterable

from torch import Tensor

from apex._core.compat.modules import tree_flatten


class Course:
    """Tensors are numbered as they appear, after those that are `given`."""

    def __init__(self, given: Iterable[Tensor]) -> None:
        self.steps: list[Any] = []
        self._fresh = itertools.count()
        self._numbers = {id(tensor): (next(self._fresh), tensor) for tensor in given}
        self._is_paused = False

    def note(self, step: Any, arguments: Any, result: Any) -> None:
        if not self._is_paused:
            self.steps.append((step, [*map(self._name, tree_flatten((arguments, result))[0])]))

    def as_if_same(self, copy: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`copy(x)`, which goes by the name of `x`, and is no step."""
        self._is_paused = True
        y = copy(x)
        self._is_paused = False
        self._numbers[id(y)] = self._name(x), y
        return y

    def _name(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value)
        if id(value) not in self._numbers:
            self._numbers[id(value)] = next(self._fresh), value
        return self._numbers[id(value)][0]
