"""Collects gradients in their buckets, and reduces them.

Buckets are reduced in rounds, each of which takes every bucket once, first to last. Ranks that
finish their buckets in different orders, or lack some gradients, thus still pair their collectives.
"""

from __future__ import annotations

from collections import deque
from typing import Callable, Iterable

import torch
from torch import Tensor

from apex._core.compat.tensors import version_of
from apex._optimizers.distributed.buckets import Dtypes, Slot, StateBucket, buffer_sizes
from apex._optimizers.distributed.grid import Grid
from apex._optimizers.distributed.stand_ins import StandIn


class Gradients:
    """With `contiguous`, local gradients lie in lasting buffers, which clients may write into.

    At most `depth` reductions are under way at a time, since each holds a whole bucket.
    """

    def __init__(
        self, grid: Grid, device: torch.device, average: bool, contiguous: bool, depth: int
    ) -> None:
        self.grid, self.device, self.contiguous, self.depth = grid, device, contiguous, depth
        self.divisor = grid.size if average else 1
        self.buckets: list[StateBucket] = []
        self._params: dict[tuple[int, int], Tensor] = {}
        self._buffers: dict[Dtypes, Tensor] = {}
        self._sizes: dict[Dtypes, int] = {}
        self._under_way: deque[tuple[StateBucket, Callable[[], Tensor]]] = deque()
        self.clear()

    def extend(self, buckets: list[StateBucket]) -> None:
        # A buffer that grows moves with its contents, so a `.grad` left there would count twice.
        for slot in (s for bucket in self.buckets for s in bucket.slots) if self._buffers else ():
            if slot.param.grad is not None and self.holds(slot, slot.param.grad):
                slot.param.grad = None
        self.buckets += buckets
        self._sizes = buffer_sizes(self.buckets)
        self._params.update(((s.group_id, s.param_id), s.param) for b in buckets for s in b.slots)
        self._unreduced.update(buckets)

    def clear(self, keep_buffers: bool = False) -> None:
        self.wait()
        for buffer in () if keep_buffers else self._buffers.values():
            buffer.zero_()
        # Without lasting buffers, a bucket is left uninitialised outside the slots in `_filled`.
        self._local: dict[StateBucket, Tensor] = {}
        self._filled: set[Slot] = set()
        self._shards: dict[StateBucket, Tensor] = {}
        self._unreduced = set(self.buckets)
        self._done: set[int] = set()
        self._next = 0
        self._round_in_this_pass = False
        self._versions = self._current_versions()

    def written_directly(self) -> bool:
        """Whether a lasting buffer has changed since the last round."""
        return self._versions != self._current_versions()

    def view(self, slot: Slot) -> Tensor:
        return slot.shaped(self._bucket(self.buckets[slot.bucket_id])[slot.in_bucket])

    def holds(self, slot: Slot, grad: Tensor) -> bool:
        """Whether `grad` is the slot's own place in a lasting buffer."""
        if not self.contiguous or isinstance(grad, StandIn) or grad.is_sparse:
            return False
        return grad.data_ptr() == self.view(slot).data_ptr()

    def add(self, slot: Slot, grad: Tensor | None) -> None:
        self._unreduced.add(self.buckets[slot.bucket_id])
        if grad is None or self.holds(slot, grad):
            return
        grad = (grad.to_dense() if grad.is_sparse else grad).detach()
        if self.contiguous or slot in self._filled:
            self.view(slot).add_(grad)
        else:
            self.view(slot).copy_(grad)
            self._filled.add(slot)

    def discard(self, slots: Iterable[Slot]) -> None:
        """Zero what these slots hold, reduced or not."""
        self.wait()
        for slot in slots:
            if self.contiguous or slot in self._filled:
                self.view(slot).zero_()
            if self.buckets[slot.bucket_id] in self._shards:
                self.piece(slot).zero_()

    def has_started(self) -> bool:
        """Whether the present backward pass has begun to reduce."""
        return bool(self._next) or self._round_in_this_pass

    def advance(self, finished: Iterable[Tensor]) -> None:
        """Note that these parameters have their gradients, and start the buckets that may go."""
        self._done.update(map(id, finished))
        while self._done and self._is_complete(self.buckets[self._next]):
            self._start_next()

    def end_pass(self) -> None:
        """Make sure that the backward pass that has just ended started one whole round."""
        if self._next or not self._round_in_this_pass:
            self._finish_round()
        self._round_in_this_pass = False

    def reduce(self) -> bool:
        """Finish all reductions. Tells whether any had yet to start."""
        due = bool(self._next or self._unreduced) or self.written_directly()
        if due:
            self._finish_round()
        if self._unreduced:  # They got further gradients after their turn.
            self._finish_round()
        self._round_in_this_pass = False
        self.wait()
        return due

    def wait(self, leave: int = 0) -> None:
        while len(self._under_way) > leave:
            bucket, finish = self._under_way.popleft()
            shard, earlier = finish(), self._shards.get(bucket)
            self._shards[bucket] = shard if earlier is None else earlier.add_(shard)

    def piece(self, slot: Slot) -> Tensor:
        """This rank's piece of the reduced gradient."""
        return self._shards[self.buckets[slot.bucket_id]][slot.in_shard]

    def _is_complete(self, bucket: StateBucket) -> bool:
        params = (self._params[f.param_group_id, f.param_id] for f in reversed(bucket.fragments))
        return all(id(param) in self._done or not param.requires_grad for param in params)

    def _finish_round(self) -> None:
        for _ in self.buckets[self._next :]:
            self._start_next()

    def _start_next(self) -> None:
        bucket = self.buckets[self._next]
        flat = self._bucket(bucket)
        for slot in () if self.contiguous else bucket.slots:
            if slot not in self._filled:
                flat[slot.in_bucket].zero_()
                self._filled.add(slot)
        if self.grid.size == 1:
            self._shards[bucket] = flat
        else:
            self.wait(leave=self.depth - 1)
            self._under_way.append((bucket, self.grid.start_sum(self._take_out(bucket, flat))))
        self._unreduced.discard(bucket)
        self._next += 1
        if self._next == len(self.buckets):
            self._next, self._round_in_this_pass = 0, True
            self._done.clear()
            self._versions = self._current_versions()

    def _take_out(self, bucket: StateBucket, flat: Tensor) -> Tensor:
        """What to sum. Further gradients can arrive at once, since they go to other memory."""
        if self.contiguous:
            sent = flat / self.divisor
            flat.zero_()
            return sent
        for gap in bucket.padding:  # Nothing reads it, but NCCL can be set to look for NaNs.
            flat[gap].zero_()
        del self._local[bucket]
        self._filled.difference_update(bucket.slots)
        return flat.div_(self.divisor) if self.divisor > 1 else flat

    def _bucket(self, bucket: StateBucket) -> Tensor:
        dtype = bucket.kind.grad_sync_dtype
        if not self.contiguous:
            if bucket not in self._local:
                size = bucket.bucket_size
                self._local[bucket] = torch.empty(size, dtype=dtype, device=self.device)
            return self._local[bucket]
        key = bucket.dtypes()
        old = self._buffers.get(key)
        if old is None or len(old) < self._sizes[key]:
            self._buffers[key] = torch.zeros(self._sizes[key], dtype=dtype, device=self.device)
            if old is not None:  # A parameter group was added.
                self._buffers[key][: len(old)] = old
        return bucket.within(self._buffers[key])

    def _current_versions(self) -> list[int]:
        return list(map(version_of, self._buffers.values()))
