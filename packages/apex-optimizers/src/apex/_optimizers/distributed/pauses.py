"""The steps that a sharded optimizer's parameters have missed, while frozen or not yet added."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor


class Pauses:
    """`step` is the optimizer's count. One on a device is read only when something has changed."""

    def __init__(self) -> None:
        self._params: list[Tensor] = []
        self._trained: list[bool] = []
        # The steps that were missed in pauses that have ended, where that is any.
        self.missed: dict[Tensor, int] = {}
        # The count at which each present pause began.
        self._since: dict[Tensor, int] = {}

    def join(self, params: Sequence[Tensor], step: Any) -> None:
        self._params += params
        self._trained += [param.requires_grad for param in params]
        count = int(step)
        self.missed.update((param, count) for param in params if count)
        self._since.update((param, count) for param in params if not param.requires_grad)

    def follow(self, step: Any) -> None:
        """Call before a step is counted."""
        if self._trained != [param.requires_grad for param in self._params]:
            self.restore(self.so_far(step), step)

    def so_far(self, step: Any) -> list[int]:
        """For each parameter, in the order that they joined."""
        count = int(step)
        pauses = (self.missed.get(p, 0) + count - self._since.get(p, count) for p in self._params)
        return [min(max(pause, 0), count) for pause in pauses]

    def restore(self, missed: Sequence[int], step: Any) -> None:
        self._trained = [param.requires_grad for param in self._params]
        self.missed = {param: steps for param, steps in zip(self._params, missed) if steps}
        self._since = dict.fromkeys((p for p in self._params if not p.requires_grad), int(step))
