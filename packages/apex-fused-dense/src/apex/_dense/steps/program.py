"""A list of launches that is written once for a call's shapes, and then runs on bare addresses.

A model of GPT-2's size waits for the host, and dense layers are half of its calls. So a run decides
nothing, and allocates only its results and one buffer for everything else.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from operator import itemgetter, or_
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core.compat.tensors import allocator
from apex._dense.products.cublaslt import NoAlgorithm
from apex._dense.steps.postponed import waiting

_ALIGNMENT = 256
_address = Tensor.data_ptr


def _item_size(dtype: torch.dtype) -> int:
    return torch.finfo(dtype).bits // 8 if dtype.is_floating_point else 1


class Array(NamedTuple):
    """Stands for a tensor while a program is written. All its leading dimensions count as rows."""

    memory: int  # A call's tensors come first, and then what the program makes.
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, int]  # From row to row, and from column to column.
    start: int = 0  # In elements.

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def cols(self) -> int:
        return math.prod(self.shape[-1:])

    def t(self) -> Array:
        return self._replace(shape=(self.cols, self.rows), strides=self.strides[::-1])

    def columns(self, start: int, count: int) -> Array:
        first = self.start + start * self.strides[1]
        return self._replace(shape=(*self.shape[:-1], count), start=first)


class _Step(NamedTuple):
    run: Callable[..., Any]
    arrays: Sequence[Array | None]
    rest: tuple[Any, ...]
    on_tensors: bool


def _form(array: Array) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The shape, strides and dtype of a contiguous tensor for it."""
    sizes = [max(size, 1) for size in array.shape]
    return array.shape, tuple(math.prod(sizes[at + 1 :]) for at in range(len(sizes))), array.dtype


def _layout(tensor: Tensor, rows_apart: bool) -> tuple[tuple[int, ...] | None, int]:
    """The strides with which a tensor is read, or None for a contiguous copy, and a row's."""
    shape, strides = tensor.shape, tensor.stride()
    if tensor.is_contiguous():
        return strides, math.prod(shape[-1:])
    leading = [(size, stride) for size, stride in zip(shape[:-1], strides) if size != 1]
    regular = all(outer[1] == math.prod(inner) for outer, inner in zip(leading, leading[1:]))
    if rows_apart and leading and regular and strides[-1] == 1 and leading[-1][1] >= shape[-1]:
        return strides, leading[-1][1]
    return None, shape[-1]


class Program:
    """Takes steps until `finish`. From then on, `run` serves all tensors like the given ones.

    `inputs` stand for those. They are contiguous, but in the places `rows_apart` a gap may lie
    between one row and the next.
    """

    def __init__(self, tensors: Sequence[Any], rows_apart: Sequence[int] = ()) -> None:
        self.inputs: list[Any] = [None] * len(tensors)
        self._strides = {}
        for place, tensor in enumerate(tensors):
            if tensor is not None:
                self._strides[place], row = _layout(tensor, place in rows_apart)
                self.inputs[place] = Array(place, tuple(tensor.shape), tensor.dtype, (row, 1))
        self._arrays = list(self.inputs)
        self._written: list[_Step] = []
        self._last: int | None = None

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Array:
        array = Array(len(self._arrays), tuple(shape), dtype, (math.prod(shape[-1:]), 1))
        self._arrays.append(array)
        return array

    def add(
        self,
        run: Callable[..., Any],
        arrays: Sequence[Array | None],
        *rest: Any,
        on_tensors: bool = False,
    ) -> None:
        """`run` will get the address of each array, or else its matrix, and then `rest`."""
        self._written.append(_Step(run, arrays, rest, on_tensors))

    def begin_last(self) -> None:
        """The steps from here on make the first result alone, and so may be postponed."""
        self._last = len(self._written)

    def finish(self, results: Sequence[Array | None], instead: Callable[..., Any]) -> None:
        """`instead` serves a call if cuBLASLt refuses a product that it had offered."""
        used = [[a.memory for a in step.arrays if a is not None] for step in self._written]
        last_use = {memory: index for index, memories in enumerate(used) for memory in memories}
        self._read = [memory for memory in last_use if memory < len(self.inputs)]
        self._copies = any(self._strides[place] is None for place in self._read)
        returned = [array.memory for array in results if array is not None]
        # The tensors of a run are those that it reads, those that it returns, and the buffer.
        self._homes = {memory: (slot, 0) for slot, memory in enumerate(self._read + returned)}
        self._made = [_form(self._arrays[memory]) for memory in returned]
        size = self._share_a_buffer(used, last_use)
        self._made += [((size,), (1,), torch.uint8)] if size else []
        self._returned = [None if a is None else self._homes[a.memory][0] for a in results]
        self._instead = instead

        arrays = list({a: None for step in self._written for a in step.arrays if a is not None})
        self._places = [self._place(array) for array in arrays]
        index = {array: at for at, array in enumerate([*arrays, None])}
        self._steps: list[tuple[Callable[..., Any], Any, Any, bool]] = [
            (run, arrays if on_tensors else itemgetter(*map(index.get, arrays)), rest, on_tensors)
            for run, arrays, rest, on_tensors in self._written
        ]

    def _share_a_buffer(self, used: list[list[int]], last_use: dict[int, int]) -> int:
        """Give each remaining array the first gap that fits it while it lives. Return the size."""
        slot, size = len(self._homes), 0
        live: list[tuple[int, int, int]] = []  # Start, end and last use.
        for index, memories in enumerate(used):
            live = [span for span in live if span[2] >= index]
            for memory in memories:
                if memory in self._homes:
                    continue
                array, start = self._arrays[memory], 0
                length = math.prod(array.shape) * _item_size(array.dtype)
                length = max(1, -(-length // _ALIGNMENT)) * _ALIGNMENT
                for taken, end, _ in sorted(live):
                    if taken < start + length:
                        start = end
                live.append((start, start + length, last_use[memory]))
                self._homes[memory], size = (slot, start), max(size, start + length)
        return size

    def _place(self, array: Array) -> tuple[int, int]:
        slot, offset = self._homes[array.memory]
        return slot, offset + array.start * _item_size(array.dtype)

    def run(self, *given: Any) -> Sequence[Any]:
        tensors = [given[place] for place in self._read]
        bases = list(map(_address, tensors))
        if self._copies or reduce(or_, bases, 0) & 15:
            tensors = list(map(self._readable, self._read, tensors))
            bases = list(map(_address, tensors))
        empty = allocator(given[0])
        for form in self._made:
            tensor = empty(*form)
            tensors.append(tensor)
            bases.append(_address(tensor))
        addresses = [bases[slot] + offset for slot, offset in self._places]
        addresses.append(0)
        results: list[Any] = [None if slot is None else tensors[slot] for slot in self._returned]
        steps, later = self._steps, None if self._last is None else waiting.products
        if not self._launch(steps if later is None else steps[: self._last], tensors, addresses):
            return self._instead(*given)  # type: ignore[no-any-return]
        if later is not None:
            later.append(partial(self._launch_last, given, results[0], tensors, addresses))
        return results

    def _launch(self, steps: Sequence[Any], tensors: list[Tensor], addresses: list[int]) -> bool:
        """False if cuBLASLt refuses one of the steps."""
        try:
            for run, pick, rest, on_tensors in steps:
                if on_tensors:
                    run(*[self._matrix(array, tensors) for array in pick], *rest)
                else:
                    run(*pick(addresses), *rest)
        except NoAlgorithm:
            return False
        return True

    def _launch_last(self, given: Sequence[Any], y: Tensor, *memory: Any) -> None:
        if not self._launch(self._steps[self._last :], *memory):
            y.copy_(self._instead(*given)[0])

    def _readable(self, place: int, tensor: Tensor) -> Tensor:
        strides = self._strides[place]
        if strides is None:
            return tensor.contiguous()
        if tensor.data_ptr() & 15:
            return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        return tensor

    def _matrix(self, array: Array | None, tensors: list[Tensor]) -> Tensor | None:
        if array is None:
            return None
        slot, offset = self._place(array)
        tensor = (
            tensors[slot].view(array.dtype) if tensors[slot].dtype is torch.uint8 else tensors[slot]
        )
        start = tensor.storage_offset() + offset // _item_size(array.dtype)
        return tensor.as_strided((array.rows, array.cols), array.strides, start)
