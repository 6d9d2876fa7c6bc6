"""Where each parameter lies: in one flat bucket, which is cut into a shard for each rank.

NeMo reads the attributes of `ParameterFragment` and `StateBucket`, and old checkpoints name both.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from apex._core.tensors import ceil_div
from apex._optimizers.distributed.grid import Grid

# Parameters and shards start at multiples of this many elements, so kernels load whole vectors.
ALIGNMENT = 128

Range = Tuple[int, int]
Dtypes = Tuple[torch.dtype, torch.dtype, torch.dtype]


@dataclass
class ParameterFragment:
    """A parameter's half-open ranges. The last three are those of this rank's piece, if any."""

    param_group_id: int
    param_id: int
    bucket_id: int
    param_range: Range
    bucket_range: Range
    in_local_shard: bool
    shard_range: Range | None
    shard_bucket_range: Range | None
    shard_param_range: Range | None


class Master(enum.Enum):
    """How a bucket holds its precise weights."""

    NONE = enum.auto()  # Each step starts from the parameter.
    PARAMETER = enum.auto()  # A copy would always equal the parameter, so there is none.
    COPY = enum.auto()
    REMAINDER = enum.auto()  # The 16 bits that the bf16 parameter lacks.
    SCALED = enum.auto()  # A copy. It and the moments have a scale for each piece.


class Kind(NamedTuple):
    """What the parameters of one bucket have in common."""

    dtype: torch.dtype
    grad_sync_dtype: torch.dtype
    param_sync_dtype: torch.dtype
    param_dtype: torch.dtype
    master: Master


class Member(NamedTuple):
    param: Tensor
    group_id: int
    param_id: int


class StateBucket:
    """Parameters of one kind, whose gradients are reduced and whose weights are sent together."""

    def __init__(
        self, number: int, kind: Kind, members: Sequence[Member], offset: int, grid: Grid
    ) -> None:
        self.kind, self.contiguous_buffer_offset = kind, offset
        starts = [0]
        for member in members:
            starts.append(starts[-1] + padded(member.param.numel()))
        self.shard_size = padded(max(ceil_div(starts[-1], grid.shards), 1))
        self.bucket_size = self.shard_size * grid.shards
        device = members[0].param.device

        def zeros(dtype: torch.dtype) -> Tensor:
            return torch.zeros(self.shard_size, dtype=dtype, device=device)

        copied = kind.master in (Master.COPY, Master.SCALED)
        self.params_shard = zeros(kind.dtype) if copied else None
        self.param_remainders_shard = (
            zeros(torch.int16) if kind.master is Master.REMAINDER else None
        )
        self.exp_avg_shard, self.exp_avg_sq_shard = zeros(kind.dtype), zeros(kind.dtype)
        self.slots = [
            Slot(self, number, member, start, grid.rank) for member, start in zip(members, starts)
        ]
        self.own_slots = [slot for slot in self.slots if slot.fragment.in_local_shard]
        ends = [slot.in_bucket.stop for slot in self.slots]
        gaps = zip(ends, [*starts[1:-1], self.bucket_size])
        self.padding = [slice(start, stop) for start, stop in gaps if start < stop]
        # NeMo appends empty fragments, to make the bucket wait for further parameters.
        self.fragments = [slot.fragment for slot in self.slots]

    def dtypes(self) -> Dtypes:
        """Those of the state, of gradients, and of weights on their way to the model."""
        return self.kind[:3]

    def within(self, buffer: Tensor) -> Tensor:
        """This bucket's part of a buffer that holds all buckets of its dtypes."""
        return buffer.narrow(0, self.contiguous_buffer_offset, self.bucket_size)


class Slot:
    """One parameter in its bucket, in the order that its elements have in memory."""

    def __init__(
        self, bucket: StateBucket, number: int, member: Member, start: int, rank: int
    ) -> None:
        self.param, self.group_id, self.param_id = member
        self.kind, self.bucket_id, self.strides = bucket.kind, number, self.param.stride()
        size, first = self.param.numel(), rank * bucket.shard_size
        low = max(start, first)
        high = max(low, min(start + size, first + bucket.shard_size))
        own = [(low - base, high - base) if high > low else None for base in (first, 0, start)]
        self.fragment = ParameterFragment(
            *member[1:], number, (0, size), (start, start + size), high > low, *own
        )
        self.in_bucket = slice(start, start + size)
        # This rank's piece, which may be empty.
        self.in_shard, self.in_param = (slice(*(own[at] or (0, 0))) for at in (0, 2))
        shards = (bucket.params_shard, bucket.param_remainders_shard)
        self.master, self.remainder = (None if s is None else s[self.in_shard] for s in shards)
        self.moments = [bucket.exp_avg_shard[self.in_shard], bucket.exp_avg_sq_shard[self.in_shard]]
        # Of the master and the two moments.
        scaled = bucket.kind.master is Master.SCALED
        self.scales = self.param.new_zeros(3, dtype=torch.float32) if scaled else None
        self._address = -1

    def weights(self) -> Tensor:
        """The whole parameter, as a 1-D view."""
        self._follow()
        return self._weights

    def piece(self) -> Tensor:
        """This rank's piece of the parameter, as a 1-D view."""
        self._follow()
        return self._piece

    def shaped(self, flat: Tensor) -> Tensor:
        """A view, with the parameter's shape and strides, of as many elements."""
        return flat.as_strided(self.param.shape, self.strides)

    def flattened(self, values: Tensor) -> Tensor:
        """The inverse of `shaped`, for a tensor of any strides and device. It is a copy."""
        flat = self.param.new_empty(values.numel(), dtype=values.dtype)
        self.shaped(flat).copy_(values)
        return flat

    def _follow(self) -> None:
        param = self.param
        if param.data_ptr() == self._address:
            return
        expected = (self.kind.param_dtype, self.moments[0].device, self.strides)
        found = (param.dtype, param.device, param.stride())
        if found != expected:
            raise RuntimeError(
                f"parameter {self.param_id} of group {self.group_id} must keep the dtype, device "
                f"and strides that its state was made for, {expected}, got {found}; "
                "convert the model before the optimizer's first use"
            )
        self._address, self._weights = param.data_ptr(), flat_view(param)
        self._piece = self._weights[self.in_param]


def padded(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def flat_view(dense: Tensor) -> Tensor:
    return dense.detach().as_strided((dense.numel(),), (1,))


def width(dtype: torch.dtype) -> int:
    """Bytes in an element."""
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).bits // 8


def buffer_sizes(buckets: Sequence[StateBucket]) -> dict[Dtypes, int]:
    sizes: dict[Dtypes, int] = {}
    for bucket in buckets:
        sizes[bucket.dtypes()] = sizes.get(bucket.dtypes(), 0) + bucket.bucket_size
    return sizes


def fill(
    members: Sequence[Member], kinds: Sequence[Kind], cap_bytes: float
) -> list[tuple[Kind, list[Member]]]:
    """Share the members out, in order. Buckets are listed as their last members are."""
    lots: list[tuple[Kind, list[int]]] = []
    filling: dict[Kind, tuple[list[int], int]] = {}
    for at, (member, kind) in enumerate(zip(members, kinds)):
        size = padded(member.param.numel()) * width(kind.grad_sync_dtype)
        lot, used = filling.get(kind, ([], 0))
        if not lot or used + size > cap_bytes:
            lot, used = [], 0
            lots.append((kind, lot))
        lot.append(at)
        filling[kind] = lot, used + size
    lots.sort(key=lambda entry: entry[1][-1])
    return [(kind, [members[at] for at in lot]) for kind, lot in lots]
