"""One step over many tensors: a launch for each device and dtype, and PyTorch for the rest."""

from __future__ import annotations

from array import array
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._attention.adam_swa import plans
from apex._core import compat
from apex._core.dispatch import Operation
from apex._core.errors import KernelUnavailable
from apex._core.gpu import get_gpu
from apex._core.overlap import overlapping
from apex._core.tensors import ceil_div, compute_type, pointer, type_name

NAMES = ("params", "exp_avg", "exp_avg_sq", "swa_params", "compute_params")


class Scalars(NamedTuple):
    """In the kernel's order."""

    rate1: float  # 1 - beta1
    rate2: float
    eps: float
    coupled_decay: float
    shrink: float
    step_size: float
    debias2: float
    keep: float  # The old average's share.
    take: float  # 1 - keep, which fp32 would find with a large error.


class Step:
    """Serves parallel lists, as `NAMES` has them, for as long as no tensor moves."""

    def __init__(self, lists: Sequence[Sequence[Tensor]]) -> None:
        self.addresses = _addresses(lists)
        self.buckets: dict[Any, _Bucket] = {}
        # PyTorch's operators update these in turn, where the kernel's blocks would race.
        shared = {at for tensors in lists for at in overlapping(tensors)}
        for at, row in enumerate(zip(*lists)):
            p, copy = row[0], row[-1]
            for name, tensor in zip(NAMES, row):
                if tensor.shape != p.shape or tensor.device != p.device:
                    raise ValueError(
                        f"{name} must match params, got shape {tuple(tensor.shape)} on "
                        f"{tensor.device} beside {tuple(p.shape)} on {p.device}"
                    )
            suits_kernel = at not in shared and all(map(Tensor.is_contiguous, row))
            suits_kernel &= all(tensor.dtype is torch.float32 for tensor in row[:-1])
            key = (p.device, copy.dtype, suits_kernel)
            if key not in self.buckets:
                self.buckets[key] = _Bucket(suits_kernel)
            self.buckets[key].add(row)

    def serves(self, lists: Sequence[Sequence[Tensor]]) -> bool:
        return self.addresses == _addresses(lists)

    def __call__(self, scale: Any, scalars: Scalars) -> None:
        for bucket in self.buckets.values():
            _adam_swa(bucket.rows[0][0], bucket, scale, scalars)


def _addresses(lists: Sequence[Sequence[Tensor]]) -> list[list[int]]:
    return [list(map(Tensor.data_ptr, tensors)) for tensors in lists]


class _Bucket:
    def __init__(self, suits_kernel: bool) -> None:
        self.suits_kernel = suits_kernel
        self.rows: list[Sequence[Tensor]] = []
        self.copies: list[Any] = []
        self.written: list[Tensor] = []
        self.tables: tuple[Tensor, Tensor] | None = None

    def add(self, row: Sequence[Tensor]) -> None:
        self.rows.append(row)
        self.copies.append(row[-1])
        self.written += [row[0], *row[3:]]

    def make_tables(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The kernel's `tensors` and `blocks`."""
        tensors = torch.tensor([[*map(Tensor.data_ptr, row), row[0].numel()] for row in self.rows])
        tiles = torch.tensor([ceil_div(row[0].numel(), plans.TILE) for row in self.rows])
        owners = torch.repeat_interleave(tiles)
        places = torch.arange(len(owners)) - (tiles.cumsum(0) - tiles)[owners]
        return tensors.to(device), torch.stack([owners, places], 1).to(device, torch.int32)


def _launch(first: Tensor, bucket: _Bucket, scale: Any, scalars: Scalars) -> None:
    if not bucket.suits_kernel:
        raise KernelUnavailable("the kernel takes separate contiguous fp32 weights", expected=True)
    dtype, device = bucket.copies[0].dtype, first.device
    kernel = get_gpu(first.get_device()).load(plans.variant(type_name(dtype)))
    tensors, blocks = bucket.tables = bucket.tables or bucket.make_tables(device)
    grads = [copy.grad.contiguous() for copy in bucket.copies]
    if {grad.dtype for grad in grads} != {dtype}:
        raise KernelUnavailable("the kernel takes gradients of their weights' dtype", expected=True)
    addresses = torch.frombuffer(array("q", map(Tensor.data_ptr, grads)), dtype=torch.int64)
    addresses = addresses.to(device, non_blocking=True)
    scale_at, scale = (scale.to(first), 0.0) if isinstance(scale, Tensor) else (None, scale)
    pointers = map(pointer, (tensors, addresses, blocks, scale_at))
    kernel.launch(len(blocks), *pointers, scale, *scalars)
    compat.mark_written(bucket.written)


def _reference(first: Tensor, bucket: _Bucket, scale: Any, s: Scalars) -> None:
    for row in bucket.rows:
        dtype = compute_type(row[0].dtype)
        p, m, v, average = wide = [tensor.to(dtype) for tensor in row[:4]]
        g = row[4].grad.to(dtype) * (scale.to(p) if isinstance(scale, Tensor) else scale)  # type: ignore[union-attr]
        g.add_(p, alpha=s.coupled_decay)
        m.lerp_(g, s.rate1)
        v.lerp_(g.square_(), s.rate2)
        p.mul_(s.shrink).addcdiv_(m, (v * s.debias2).sqrt_().add_(s.eps), value=-s.step_size)
        wide[3] = average.lerp_(p, s.take) if s.keep else p
        for tensor, result in zip(row, [*wide, p]):
            tensor.copy_(result)


_adam_swa: Operation[None] = Operation("adam_swa", _launch, _reference)
