"""Hands a kernel a tensor's tokens where they lie, such as in a slice of a wider projection."""

from __future__ import annotations

from torch import Tensor

from apex._core.tensors import addressable


class Rows:
    """For tensors like `x`, whose rows a kernel reads `vec` elements at a time."""

    def __init__(self, x: Tensor, vec: int) -> None:
        self._width, self._misfit = x.shape[-1], min(16, vec * x.element_size()) - 1
        outer = [(size, step) for size, step in zip(x.shape[:-1], x.stride()) if size > 1]
        self._stride = outer[-1][1] if outer else self._width
        is_even = all(step == size * inner for (_, step), (size, inner) in zip(outer, outer[1:]))
        self._fits = is_even and x.stride(-1) == 1 and self._stride % vec == 0

    def __call__(self, x: Tensor) -> tuple[Tensor, int]:
        """`x` or a copy, and the distance from one row to the next."""
        if self._fits and not x.data_ptr() & self._misfit:
            return x, self._stride
        return addressable(x), self._width
