"""Reads and writes a rank's masters and moments in each of their forms, and delivers weights.

The model stays the truth: a weight that its master would not give was set from outside, and wins.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._optimizers import counts, narrow
from apex._optimizers.controls import Controls
from apex._optimizers.distributed.buckets import (
    Dtypes,
    Kind,
    Master,
    Slot,
    StateBucket,
    buffer_sizes,
    width,
)
from apex._optimizers.distributed.grid import Grid
from apex._optimizers.engine import Batch
from apex._optimizers.layout import HALF_DTYPES

_NAMES = ("grads", "weights", "exp_avg", "exp_avg_sq")


def sync_is_exact(sync: torch.dtype, param: torch.dtype) -> bool:
    """Whether a weight comes out the same with and without a detour through `sync`."""
    return sync is param or (sync is torch.float32 and param in HALF_DTYPES)


def to_weights(kind: Kind, masters: Tensor) -> Tensor:
    """What the model gets for 1-D fp32 masters."""
    if kind.master is Master.REMAINDER:
        return narrow.split_weights(masters, torch.int16)[0].bfloat16()
    values = masters if kind.master is Master.SCALED else masters.to(kind.dtype)
    if kind.param_sync_dtype.is_floating_point:
        return values.to(kind.param_sync_dtype).to(kind.param_dtype)
    weights = torch.zeros_like(values, dtype=kind.param_dtype)
    leading = min(map(width, (values.dtype, kind.param_sync_dtype, kind.param_dtype)))
    target, source = (t.unsqueeze(1).view(torch.uint8)[:, -leading:] for t in (weights, values))
    target.copy_(source)
    return weights


def read(slot: Slot) -> list[Tensor]:
    """This rank's piece of the master and the two moments, in fp32. The last two may be views."""
    piece, kind = slot.piece(), slot.kind
    if slot.remainder is not None:
        master = narrow.join_weights(piece, slot.remainder)
    elif slot.master is not None:
        master = _unscaled(slot, 0, slot.master)
        master = torch.where(to_weights(kind, master) == piece, master, piece.float())
    else:
        master = piece.to(kind.dtype).to(torch.float32, copy=True)
    return [master, *(_unscaled(slot, at, t) for at, t in enumerate(slot.moments, 1))]


def write(slot: Slot, state: Sequence[Tensor]) -> Tensor:
    """The inverse of `read`, but for the parameter itself. Returns the master as it is now held."""
    for at, (target, values) in enumerate(zip((slot.master, *slot.moments), state)):
        if target is None:
            continue
        if slot.scales is not None:
            # bf16 has the range of fp32, so its scale would vanish.
            scale = values.abs().max() / (torch.finfo(target.dtype).max / 2)
            slot.scales[at] = 1.0 if target.dtype is torch.bfloat16 else scale
            values = (values / slot.scales[at]).masked_fill_(slot.scales[at] == 0, 0.0)
        target.copy_(values)
    if slot.remainder is not None:
        slot.remainder.copy_(narrow.split_weights(state[0], torch.int16)[1])
    return state[0] if slot.master is None else _unscaled(slot, 0, slot.master)


def take_master(slot: Slot) -> None:
    if slot.master is not None:
        write(slot, [slot.piece().float()])


class Work(NamedTuple):
    """This rank's pieces of some parameters of one group, as a batch for an update rule."""

    group_id: int
    slots: list[Slot]
    batch: Batch
    unpacked: bool
    # How many of the optimizer's steps they have missed.
    missed: int

    def counted(self, controls: Controls) -> Controls:
        """`controls`, with the step count of these parameters."""
        if not self.missed:
            return controls
        return controls._replace(step=counts.own(controls.step, self.missed))

    def finish(self, skip: Tensor | None) -> None:
        """Store what the rule has computed, unless it has done so itself."""
        for slot, *state in zip(self.slots, *self.batch.lists[1:]) if self.unpacked else ():
            piece, weights = slot.piece(), to_weights(slot.kind, write(slot, state))
            piece.copy_(weights if skip is None else torch.where(skip.bool(), piece, weights))


def work(
    buckets: Iterable[StateBucket], gradient: Callable[[Slot], Tensor], missed: Mapping[Tensor, int]
) -> Iterator[Work]:
    """All that is trainable. State that no kernel reads is unpacked to fp32, a bucket at a time."""
    lots: dict[tuple[int, Master | None, StateBucket | None, int], list[Slot]] = {}
    for bucket in buckets:
        route, apart = (bucket.kind.master, None) if _fits_kernel(bucket.kind) else (None, bucket)
        for slot in bucket.own_slots:
            if slot.param.requires_grad:
                slot.piece()  # Raises for a parameter that no longer fits, before any is updated.
                behind = missed.get(slot.param, 0) if missed else 0
                lots.setdefault((slot.group_id, route, apart, behind), []).append(slot)
    return (_work(slots, route, gradient, behind) for (_, route, _, behind), slots in lots.items())


def _work(
    slots: list[Slot], route: Master | None, gradient: Callable[[Slot], Tensor], missed: int
) -> Work:
    rows: list[list[Any]]
    last: list[str] = []
    if route is None:
        rows = list(map(read, slots))
    elif route is Master.COPY:
        rows, last = [[s.master, *s.moments, s.piece()] for s in slots], ["params"]
    elif route is Master.REMAINDER:
        rows, last = [[s.piece(), *s.moments, s.remainder] for s in slots], [narrow.REMAINDERS[16]]
    else:
        rows = [[slot.piece(), *slot.moments] for slot in slots]
    lists = [list(map(gradient, slots)), *map(list, zip(*rows))]
    batch = Batch(lists, [*_NAMES, *last], "u" if last else "", range(2, 4))
    return Work(slots[0].group_id, slots, batch, route is None, missed)


def share(bucket: StateBucket, grid: Grid, buffer: Tensor | None) -> None:
    """Give the model the pieces that the other ranks have updated. A collective."""
    if buffer is not None:
        flat = bucket.within(buffer)
        if all(s.param.data_ptr() == flat[s.in_bucket].data_ptr() for s in bucket.slots):
            grid.gather(flat)
            return
    sync, dtype = bucket.kind.param_sync_dtype, bucket.kind.param_dtype
    narrower = sync.is_floating_point and width(sync) < width(dtype)
    flat = bucket.exp_avg_shard.new_empty(bucket.bucket_size, dtype=sync if narrower else dtype)
    own, shard = bucket.own_slots, grid.own(flat)
    compat.copy_tensors([shard[slot.in_shard] for slot in own], [slot.piece() for slot in own])
    grid.gather(flat)
    trained = [slot for slot in bucket.slots if slot.param.requires_grad]
    compat.copy_tensors([s.weights() for s in trained], [flat[s.in_bucket] for s in trained])


def move_into_buffers(buckets: Sequence[StateBucket]) -> dict[Dtypes, Tensor]:
    """Make the parameters views of a new flat buffer for each triple of dtypes."""
    for kind in {bucket.kind for bucket in buckets}:
        sync, dtype = kind.param_sync_dtype, kind.param_dtype
        if sync is not dtype and (sync.is_floating_point or width(sync) != width(dtype)):
            raise RuntimeError(
                f"contiguous_param_buffer needs a param_sync_dtype that is the parameters' dtype, "
                f"{dtype}, or an integer type as wide, got {sync}"
            )
    like = buckets[0].exp_avg_shard
    buffers = {key: like.new_zeros(n, dtype=key[2]) for key, n in buffer_sizes(buckets).items()}
    for bucket in buckets:
        flat = bucket.within(buffers[bucket.dtypes()]).view(bucket.kind.param_dtype)
        for slot in bucket.slots:
            slot.param.data = slot.shaped(flat[slot.in_bucket].copy_(slot.weights()))
    return buffers


def _fits_kernel(kind: Kind) -> bool:
    """Whether a kernel can update this kind of state where it lies."""
    if not sync_is_exact(kind.param_sync_dtype, kind.param_dtype):
        return False
    widened = kind.dtype is torch.float32 and kind.param_dtype in HALF_DTYPES
    if kind.master in (Master.NONE, Master.PARAMETER):
        return widened or kind.dtype is kind.param_dtype
    return widened


def _unscaled(slot: Slot, at: int, stored: Tensor) -> Tensor:
    return stored.float() if slot.scales is None else stored.float() * slot.scales[at]
