"""Decides whether buckets may be reduced while backward still runs.

A rank that does not reach some parameter starts its buckets later than the others do. That is
harmless, unless backward has collectives of its own on the same ranks, which would then pair with
ours, or a gradient arrives twice, which would cost only some ranks another round. So the first step
overlaps nothing and looks for both, and a later pass that has either raises.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from apex._core.compat.optimizers import collective_counter
from apex._optimizers.distributed.grid import Grid


class Overlap:
    def __init__(self, grid: Grid, device: torch.device) -> None:
        self.grid, self.device = grid, device
        groups = dict.fromkeys((grid.whole, grid.split, grid.repeated)) if grid.size > 1 else ()
        counters = [collective_counter(group, device) for group in groups if group is not None]
        self._counters = [counter for counter in counters if counter is not None]
        # None until the ranks have agreed.
        self.allowed: bool | None = None if counters else True
        self._unsafe = len(self._counters) < len(counters)
        self.forget_pass()

    def forget_pass(self) -> None:
        self._arrived: set[int] = set()
        self._count = 0

    def look(self, param: Tensor | None, started: bool) -> None:
        """Call as the gradient of `param` arrives, and with None as the pass ends.

        `started` says whether this pass has begun to reduce.
        """
        if self.allowed is False or not self._counters:
            return
        twice = id(param) in self._arrived
        if twice or (self._arrived and self._count != self._collectives()):
            self._unsafe = True
            if started:
                what = "reached a parameter twice" if twice else "run a collective of its own"
                raise RuntimeError(
                    f"backward has {what}, as it did not in the first step, so the ranks' "
                    "collectives may no longer pair; pass overlap_grad_sync=False"
                )
        self._arrived.add(id(param))

    def note_own_collectives(self) -> None:
        self._count = self._collectives()

    def agree(self) -> None:
        """A collective, which waits for the device, the first time that it is called."""
        capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if self.allowed is None and not capturing:
            votes = torch.tensor(float(self._unsafe), device=self.device)
            dist.all_reduce(votes, group=self.grid.whole)
            self.allowed = not votes.item()

    def _collectives(self) -> int:
        return sum([counter() for counter in self._counters])
