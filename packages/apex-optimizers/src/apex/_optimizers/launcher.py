"""The kernel path: packs a bucket's addresses into kernel parameters, and launches."""

from __future__ import annotations

import functools
import struct
from collections import deque
from itertools import accumulate
from typing import Any, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core.gpu import Kernel, get_gpu
from apex._core.overlap import overlapping_spans
from apex._core.tensors import ceil_div, pointer, type_name
from apex._optimizers import plans
from apex._optimizers.controls import Controls
from apex._optimizers.job import Job

_NO_BLOCK = 2**31 - 1
_REMEMBERED = 8
# Telling that something is no tensor is slow.
_NUMBERS = {float, int, bool}
_INTEGERS = {torch.int8: "i8", torch.uint8: "u8", torch.int16: "i16", torch.int32: "i32"}


def launch(job: Job) -> None:
    key = (job.spec, job.model, job.stochastic)
    launcher = job.bucket.launchers.get(key)
    if launcher is None:
        launcher = job.bucket.launchers[key] = _Launcher(job)
    launcher.launch(job)


class _Table(NamedTuple):
    """One launch. Each list gives the `addresses` slice of its own, then `padding`."""

    blocks: int
    addresses: slice
    padding: bytes
    rest: bytes
    partials_offset: int


class _Launcher:
    """The kernels of one rule on one bucket, and the parts of their tables that sizes decide."""

    def __init__(self, job: Job) -> None:
        bucket, index = job.bucket, job.lists[0][0].get_device()
        plan, self.kernel, self.finish = _load(
            index, job.spec, bucket.dtypes, job.model, job.stochastic
        )
        count = len(bucket.sizes)
        self.used = [role != "-" for role in job.spec.roles + job.model]
        self.pack_addresses = struct.Struct(f"{count}P").pack
        self.nowhere = bytes(8 * count)
        self.bounds = bounds = [0, *accumulate(ceil_div(size, plan.tile) for size in bucket.sizes)]
        self.blocks, self.capacity = bounds[-1], plan.capacity
        self.tables = self._tables(job, ())
        roles = job.spec.roles + job.model
        # For each list that is written: its position, the bytes of its tensors, and the latest
        # addresses at which those did not overlap.
        self.written: list[tuple[int, list[int], deque[bytes]]] = [
            (at, [t.numel() * t.element_size() for t in job.lists[at]], deque(maxlen=_REMEMBERED))
            for at, role in enumerate(roles)
            if role in "wu" and count > 1
        ]
        self.finish_tables = []
        capacity = plans.FINISH_CAPACITY
        for start in range(0, count if self.finish else 0, capacity):
            indices = bucket.indices[start : start + capacity]
            table = _packed("i", bounds[start : start + capacity + 1], capacity + 1)
            self.finish_tables.append((len(indices), table + _packed("i", indices, capacity)))

    def launch(self, job: Job) -> None:
        scalars = _Scalars(job.bucket.device)
        tail = scalars.controls(job.controls) + scalars.arguments(job.arguments)
        partials = 0
        if job.norms is not None:
            scratch = job.norms.new_empty(self.blocks * job.spec.norms)
            partials = scratch.data_ptr()
        columns = []
        for at, used in enumerate(self.used):
            if used and at not in job.addresses:
                job.addresses[at] = self.pack_addresses(*map(Tensor.data_ptr, job.lists[at]))
            columns.append(job.addresses[at] if used else self.nowhere)
        launch: Any = self.kernel.launch
        for blocks, addresses, padding, rest, offset in self._safe_tables(job, columns):
            table = padding.join([*[column[addresses] for column in columns], rest])
            launch(blocks, table, partials + offset, *tail)
        if self.finish is not None and job.norms is not None:
            launch = self.finish.launch
            outputs = (job.norms.data_ptr(), pointer(job.controls.flag), job.norms.shape[1])
            for blocks, table in self.finish_tables:
                launch(blocks, table, partials, *outputs)

    def _safe_tables(self, job: Job, columns: list[bytes]) -> list[_Table]:
        """Tensors that are written and share memory go in different launches, so none race."""
        cuts: list[int] = []
        for at, sizes, apart in self.written:
            if columns[at] not in apart:
                found = overlapping_spans(memoryview(columns[at]).cast("P").tolist(), sizes)
                cuts += found
                if not found:
                    apart.appendleft(columns[at])
        return self._tables(job, cuts) if cuts else self.tables

    def _tables(self, job: Job, cuts: Iterable[int]) -> list[_Table]:
        """A launch starts at each of the `cuts`, and wherever the one before it is full."""
        bucket, bounds, capacity = job.bucket, self.bounds, self.capacity
        starts = sorted({*range(0, len(bucket.sizes), capacity), *cuts})
        return [
            _Table(
                blocks=bounds[stop] - bounds[start],
                addresses=slice(8 * start, 8 * stop),
                padding=bytes(8 * (start + capacity - stop)),
                rest=_packed("q", bucket.sizes[start:stop], capacity)
                + _packed("i", [b - bounds[start] for b in bounds[start:stop]], capacity, _NO_BLOCK)
                + _packed("i", bucket.indices[start:stop], capacity),
                partials_offset=4 * job.spec.norms * bounds[start],
            )
            for start, stop in zip(starts, [*starts[1:], len(bucket.sizes)])
        ]


class _Scalars:
    """Turns scalars into kernel parameters, and keeps alive any copy that this takes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copies: list[Tensor] = []

    def controls(self, controls: Controls) -> list[float]:
        lr, step, scale, norm, max_norm, clip_eps, skip, flag, seed = controls
        lr_at, lr = self._either(lr, torch.float32)
        step_at, step = self._either(step, torch.int32)
        scale_at, scale = self._either(scale, torch.float32)
        norm_at = 0 if norm is None else self._address(norm, torch.float32)
        skip_at = 0 if skip is None else self._address(skip, torch.int32)
        addresses = (lr_at, step_at, scale_at, norm_at, skip_at, pointer(flag))
        return [*addresses, lr, int(step), scale, max_norm, clip_eps, (seed or 0) & 0xFFFFFFFF]

    def arguments(self, values: Sequence[Any]) -> list[float]:
        if _NUMBERS.issuperset(map(type, values)):
            return list(values)
        return [
            self._address(value, torch.float32) if isinstance(value, Tensor) else value
            for value in [0 if value is None else value for value in values]
        ]

    def _either(self, value: Any, dtype: torch.dtype) -> tuple[int, Any]:
        if type(value) in _NUMBERS or not isinstance(value, Tensor):
            return 0, value
        if value.device != self.device and value.device.type == "cpu":
            return 0, value.item()
        return self._address(value, dtype), 0

    def _address(self, tensor: Tensor, dtype: torch.dtype) -> int:
        if tensor.dtype is not dtype or tensor.device != self.device or not tensor.is_contiguous():
            tensor = tensor.to(self.device, dtype).contiguous()
            self.copies.append(tensor)
        return tensor.data_ptr()


@functools.lru_cache(maxsize=None)
def _load(
    index: int, spec: plans.Spec, dtypes: tuple[torch.dtype, ...], model: str, stochastic: bool
) -> tuple[plans.Plan, Kernel, Kernel | None]:
    types = [_INTEGERS.get(dtype) or type_name(dtype) for dtype in dtypes]
    plan = plans.plan(spec, types, model, stochastic)
    gpu = get_gpu(index)
    finish = gpu.load(plans.finish_variant(spec)) if spec.norms else None
    return plan, gpu.load(plan.variant), finish


def _packed(code: str, values: list[int], length: int, filler: int = 0) -> bytes:
    return struct.pack(f"{length}{code}", *values, *[filler] * (length - len(values)))
