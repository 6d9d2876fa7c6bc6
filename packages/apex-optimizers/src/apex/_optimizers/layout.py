"""Checks parallel lists of tensors, and sorts their positions into buckets of one kind.

A layout depends on shapes, strides, dtypes and devices alone. It holds no tensor and no address,
and is reused only after all of those have been compared, so it cannot go stale.
"""

from __future__ import annotations

from typing import Any, Hashable, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._optimizers import narrow

Lists = Sequence[Sequence[Tensor]]

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
HALF_DTYPES = (torch.float16, torch.bfloat16)
# The cache counts tensors, and so many more for each layout. It holds about 14,000 small ones.
_LAYOUT_WEIGHT = 32
_MAX_WEIGHT = 2**19
_MAX_LAYOUTS_PER_KEY = 8


class Bucket:
    """The positions whose tensors have the same device and dtypes, and so share their launches.

    At each position of a `flat` bucket, all tensors are dense and in the same memory order.
    """

    def __init__(self, device: torch.device, dtypes: tuple[torch.dtype, ...], flat: bool) -> None:
        self.device = device
        self.dtypes = dtypes
        self.flat = flat
        self.compute_dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.indices: list[int] = []
        self.sizes: list[int] = []
        self.launchers: dict[Hashable, Any] = {}


class Layout:
    def __init__(self, lists: Lists, names: Sequence[str]) -> None:
        if len(set(map(len, lists))) > 1:
            counts = ", ".join(f"{len(tensors)} in {name}" for name, tensors in zip(names, lists))
            raise RuntimeError(f"the tensor lists must be equally long, got {counts}")
        buckets: dict[Hashable, Bucket] = {}
        # For each list that cannot be written, a position whose elements share memory.
        self.expanded: dict[int, int] = {}
        for index, row in enumerate(zip(*lists)):
            _check_row(row, names, index)
            kind = (row[0].device, tuple([tensor.dtype for tensor in row]), _is_flat(row))
            key = (*kind, *map(type, row))
            bucket = buckets.get(key) or buckets.setdefault(key, Bucket(*kind))
            bucket.indices.append(index)
            bucket.sizes.append(row[0].numel())
            if not bucket.flat:
                self.expanded.update((at, index) for at, t in enumerate(row) if _is_expanded(t))
        self.buckets = list(buckets.values())
        self.on_gpu = any(bucket.device.type == "cuda" for bucket in self.buckets)
        self._guards = [compat.metadata_guard(tensors) for tensors in lists if tensors]

    def fits(self, lists: Lists) -> bool:
        for guard, tensors in zip(self._guards, lists):  # noqa: SIM110 (a generator is slower)
            if not guard(*tensors):
                return False
        return True


class _Cache:
    """Layouts by a key that is quick to make, and by all their shapes where that key is crowded."""

    def __init__(self) -> None:
        self.layouts: dict[Hashable, list[Layout]] = {}
        self.weight = 0

    def find(self, lists: Lists, names: Sequence[str]) -> Layout | None:
        key = _key(lists, names)
        candidates = self.layouts.get(key, ())
        for layout in candidates:
            if layout.fits(lists):
                return layout
        if len(candidates) < _MAX_LAYOUTS_PER_KEY:
            return None
        others = self.layouts.get((key, *_shapes(lists)), ())
        return next((layout for layout in others if layout.fits(lists)), None)

    def add(self, lists: Lists, names: Sequence[str]) -> Layout:
        layout, key = Layout(lists, names), _key(lists, names)
        if self.weight >= _MAX_WEIGHT:
            self.layouts, self.weight = {}, 0
        self.weight += _LAYOUT_WEIGHT + sum(map(len, lists))
        if len(self.layouts.get(key, ())) >= _MAX_LAYOUTS_PER_KEY:
            key = (key, *_shapes(lists))
        self.layouts[key] = [layout, *self.layouts.get(key, ())][:_MAX_LAYOUTS_PER_KEY]
        return layout


_cache = _Cache()
known_layout, new_layout = _cache.find, _cache.add


def state_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype is torch.float64 else torch.float32


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions, outermost first."""
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def _key(lists: Lists, names: Sequence[str]) -> Hashable:
    return (getattr(lists[0][0], "shape", None) if lists[0] else None, *map(len, lists), *names)


def _shapes(lists: Lists) -> list[Any]:
    return [getattr(tensor, "shape", None) for tensor in lists[0]]


def _check_row(row: Sequence[Tensor], names: Sequence[str], index: int) -> None:
    first = row[0]
    for name, tensor in zip(names, row):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}[{index}] must be a tensor, got {type(tensor).__name__}")
        if tensor.layout is not torch.strided:
            raise RuntimeError(
                f"{name}[{index}] must be dense, got a sparse tensor ({tensor.layout}); "
                "torch.optim has optimizers for sparse gradients"
            )
        if name in narrow.DTYPES:
            if tensor.dtype is not narrow.DTYPES[name]:
                raise RuntimeError(
                    f"{name}[{index}] must be {narrow.DTYPES[name]}, got {tensor.dtype}"
                )
            if name in narrow.REMAINDERS.values() and row[1].dtype is not torch.bfloat16:
                raise RuntimeError(
                    f"{names[1]}[{index}] must be bfloat16 to have a remainder, got {row[1].dtype}"
                )
        elif tensor.dtype not in FLOAT_DTYPES:
            raise RuntimeError(
                f"{name}[{index}] must be float32, float16, bfloat16 or float64, got {tensor.dtype}"
            )
        each = narrow.GROUP if name == narrow.SCALES else 1
        if tensor.numel() * each != first.numel() or tensor.device != first.device:
            raise RuntimeError(
                f"{name}[{index}] must have {first.numel() // each} elements on {first.device} "
                f"to match {names[0]}[{index}], got {tensor.numel()} on {tensor.device}"
            )


def _is_flat(row: Sequence[Tensor]) -> bool:
    if all(map(Tensor.is_contiguous, row)):
        return True
    shape, order = row[0].shape, memory_order(row[0])
    return all(t.shape == shape and t.detach().permute(order).is_contiguous() for t in row)


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride()))
