"""The ranks of a sharded optimizer, and every collective that it uses.

State is split over the D ranks of one group, and repeated over the R ranks of another. A group of
one rank is never called, so all of this works without `torch.distributed` too.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from apex._core.compat import training


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class Grid:
    def __init__(self, whole: Any = None, split: Any = None, repeated: Any = None) -> None:
        if whole is None and dist.is_available() and dist.is_initialized():
            whole = dist.group.WORLD
        self.whole, self.repeated = whole, repeated
        self.split = whole if split is None else split
        self.size, self.shards, self.copies = map(_size, (self.whole, self.split, self.repeated))
        if self.shards * self.copies != self.size:
            raise RuntimeError(
                f"the sizes of distributed_process_group ({self.shards}) and "
                f"redundant_process_group ({self.copies}) must multiply to that of process_group "
                f"({self.size})"
            )
        self.rank = 0 if self.split is None else dist.get_rank(self.split)

    @classmethod
    def of_consecutive(cls, shards: int) -> Grid:
        """The world, split over each run of `shards` ranks. A collective."""
        size = world_size()
        if shards == size:
            return cls()
        rows = [dist.new_group(list(range(at, at + shards))) for at in range(0, size, shards)]
        columns = [dist.new_group(list(range(at, size, shards))) for at in range(shards)]
        row, column = divmod(dist.get_rank(), shards)
        return cls(None, rows[row], columns[column])

    def own(self, flat: Tensor) -> Tensor:
        """This rank's shard of a bucket."""
        return flat.view(self.shards, -1)[self.rank]

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values of the first, in 1-D tensors."""
        if self.size > 1:
            for work in [self.whole.broadcast(_bytes(t), 0) for t in tensors if t.numel()]:
                work.wait()

    def start_sum(self, flat: Tensor) -> Callable[[], Tensor]:
        """Begin to sum a bucket, which is used up, over all ranks.

        Returns a function, itself a collective, that waits and gives this rank's shard.
        """
        if self.shards == 1:
            return _after(dist.all_reduce(flat, group=self.repeated, async_op=True), lambda: flat)
        shard = torch.empty_like(self.own(flat))
        scatters = training.has_flat_collectives(self.split, flat.device)
        if scatters:
            work = training.reduce_scatter(shard, flat, group=self.split, async_op=True)
        else:
            work = dist.all_reduce(flat, group=self.split, async_op=True)

        def finish() -> Tensor:
            if not scatters:
                shard.copy_(self.own(flat))
            if self.copies > 1:
                dist.all_reduce(shard, group=self.repeated)
            return shard

        return _after(work, finish)

    def gather(self, flat: Tensor) -> Tensor:
        """Fill a bucket, in which this rank's shard is set, with the shards of the others."""
        if self.shards > 1:
            raw = _bytes(flat)
            if training.has_flat_collectives(self.split, flat.device):
                training.all_gather(raw, self.own(raw), group=self.split)
            else:
                dist.all_gather(list(raw.chunk(self.shards)), self.own(raw).clone(), self.split)
        return flat

    def sum_over_shards(self, values: Tensor) -> Tensor:
        if self.shards > 1:
            dist.all_reduce(values, group=self.split)
        return values


def _size(group: Any) -> int:
    size = 1 if group is None else dist.get_world_size(group)
    if size < 1:
        raise RuntimeError("this rank must be a member of each process group that it is given")
    return size


def _bytes(flat: Tensor) -> Tensor:
    """Every backend can move bytes, whatever dtypes it knows."""
    return flat.view(torch.uint8)


def _after(work: Any, finish: Callable[[], Tensor]) -> Callable[[], Tensor]:
    def wait() -> Tensor:
        work.wait()
        return finish()

    return wait
