"""The kernel path: packs a bucket's addresses into kernel parameters, and launches."""

from __future__ import annotations

import functools
from itertools import accumulate
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core.gpu import Kernel, get_gpu
from apex._core.tensors import ceil_div, pointer, type_name
from apex._optimizers import plans
from apex._optimizers.controls import Controls
from apex._optimizers.job import Job

_NO_BLOCK = 2**31 - 1
_address = Tensor.data_ptr


def launch(job: Job) -> None:
    key = (job.spec, job.model, job.stochastic)
    launcher = job.bucket.launchers.get(key)
    if launcher is None:
        launcher = job.bucket.launchers[key] = _Launcher(job)
    launcher.launch(job)


class _Launcher:
    """The kernels of one rule on one bucket, and the parts of their tables that sizes decide."""

    def __init__(self, job: Job) -> None:
        bucket, index = job.bucket, job.lists[0][0].get_device()
        plan, self.kernel, self.finish = _load(
            index, job.spec, bucket.dtypes, job.model, job.stochastic
        )
        self.capacity = plan.capacity
        self.used = [role != "-" for role in job.spec.roles + job.model]
        bounds = [0, *accumulate(ceil_div(size, plan.tile) for size in bucket.sizes)]
        self.blocks = bounds[-1]
        self.tables = []
        for start in range(0, len(bucket.sizes), plan.capacity):
            stop = min(start + plan.capacity, len(bucket.sizes))
            first = bounds[start]
            table = (
                _padded(bucket.sizes[start:stop], plan.capacity)
                + _padded([at - first for at in bounds[start:stop]], plan.capacity, _NO_BLOCK)
                + _padded(bucket.indices[start:stop], plan.capacity)
            )
            self.tables.append((start, bounds[stop] - first, 4 * job.spec.norms * first, table))
        self.padding = [0] * (-len(bucket.sizes) % plan.capacity)
        self.finish_tables = []
        if self.finish is not None:
            capacity = plans.FINISH_CAPACITY
            for start in range(0, len(bucket.sizes), capacity):
                indices = bucket.indices[start : start + capacity]
                table = _padded(bounds[start : start + capacity + 1], capacity + 1)
                self.finish_tables.append((len(indices), table + _padded(indices, capacity)))

    def launch(self, job: Job) -> None:
        device, capacity = job.bucket.device, self.capacity
        scalars = _Scalars(device)
        tail = scalars.controls(job.controls) + scalars.arguments(job.arguments)
        partials = 0
        if job.norms is not None:
            scratch = job.norms.new_empty(self.blocks * job.spec.norms)
            partials = scratch.data_ptr()
        # A launch's addresses are read just before it, so that the GPU starts early.
        for start, blocks, offset, table in self.tables:
            values: list[float] = []
            for used, tensors in zip(self.used, job.lists):
                some = tensors[start : start + capacity]
                values += map(_address, some) if used else [0] * len(some)
                if len(some) < capacity:
                    values += self.padding
            self.kernel.launch(blocks, *values, *table, partials + offset, *tail)
        if self.finish is not None and job.norms is not None:
            outputs = (job.norms.data_ptr(), pointer(job.controls.flag), job.norms.shape[1])
            for blocks, table in self.finish_tables:
                self.finish.launch(blocks, *table, partials, *outputs)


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
        return [
            self._address(value, torch.float32) if isinstance(value, Tensor) else value
            for value in [0 if value is None else value for value in values]
        ]

    def _either(self, value: Any, dtype: torch.dtype) -> tuple[int, Any]:
        if not isinstance(value, Tensor):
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
    plan = plans.plan(spec, [type_name(dtype) for dtype in dtypes], model, stochastic)
    gpu = get_gpu(index)
    finish = gpu.load(plans.finish_variant(spec)) if spec.norms else None
    return plan, gpu.load(plan.variant), finish


def _padded(values: list[int], length: int, filler: int = 0) -> list[int]:
    return values + [filler] * (length - len(values))
