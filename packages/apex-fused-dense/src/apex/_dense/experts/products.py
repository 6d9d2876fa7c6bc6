"""Matrix products over rows that are sorted by expert. Rows after the last expert's are ignored."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.gpu import Kernel
from apex._dense.experts.plans import CLEAR_BLOCKS


class Grouped:
    """One launch for all experts. `clear` zeroes the gradients of those without rows."""

    def __init__(self, ends: Tensor, clear: Kernel | None = None) -> None:
        self.ends, self.clear = ends, clear

    def apply(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each row times its expert's matrix."""
        return compat.grouped_mm(rows, weights, self.ends)

    def weight_gradient(self, grads: Tensor, rows: Tensor) -> Tensor:
        """For each expert, `grads.T @ rows` over its rows."""
        results = compat.grouped_mm(grads.t(), rows, self.ends)
        if self.clear is not None:
            results = results.contiguous()
            vectors = results.stride(0) * results.element_size() // 16
            pointers = results.data_ptr(), self.ends.data_ptr()
            self.clear.launch(CLEAR_BLOCKS, *pointers, vectors, blocks_y=len(results))
        return results


class OneByOne:
    """The same by a launch for each expert, for which the host must wait to learn `ends`."""

    def __init__(self, ends: Tensor) -> None:
        bounds = [0, *ends.tolist()]
        self.parts = list(map(slice, bounds, bounds[1:]))

    def apply(self, rows: Tensor, weights: Tensor) -> Tensor:
        results = rows.new_empty(len(rows), weights.shape[2])
        for expert, part in enumerate(self.parts):
            if part.start < part.stop:
                torch.mm(rows[part], weights[expert], out=results[part])
        return results

    def weight_gradient(self, grads: Tensor, rows: Tensor) -> Tensor:
        results = rows.new_empty(len(self.parts), grads.shape[1], rows.shape[1])
        for part, result in zip(self.parts, results):
            torch.mm(grads[part].t(), rows[part], out=result)
        return results


class Layer:
    """One layer of every expert, with its low-rank adapter `b @ a` if it has one."""

    def __init__(
        self, way: Grouped | OneByOne, weight: Tensor, transposed: bool, a: Any, b: Any
    ) -> None:
        self._way, self._transposed, self._a, self._b = way, transposed, a, b
        self._weight = weight.mT if transposed else weight
        self._low_grads: Tensor | None = None  # Those of the adapter's narrow rows.

    def forward(self, rows: Tensor) -> Tensor:
        apply = self._way.apply
        results = apply(rows, self._weight.mT)
        if self._a is not None:
            results += apply(apply(rows, self._a.mT), self._b.mT)
        return results

    def _through_b(self, grads: Tensor) -> Tensor:
        if self._low_grads is None:
            self._low_grads = self._way.apply(grads, self._b)
        return self._low_grads

    def input_gradient(self, grads: Tensor) -> Tensor:
        results = self._way.apply(grads, self._weight)
        if self._a is not None:
            results += self._way.apply(self._through_b(grads), self._a)
        return results

    def gradients(self, grads: Tensor, rows: Any, needs: Sequence[Any]) -> list[Tensor | None]:
        """Those of the weight, a and b that are needed."""
        gradient, sides = self._way.weight_gradient, (grads, rows)
        return [
            gradient(*sides[:: -1 if self._transposed else 1]) if needs[0] else None,
            gradient(self._through_b(grads), rows) if needs[1] else None,
            gradient(grads, self._way.apply(rows, self._a.mT)) if needs[2] else None,
        ]

    def bias_gradient(self, grads: Tensor) -> Tensor:
        """A grouped product takes no fewer than eight columns."""
        return self._way.weight_gradient(grads.new_ones(len(grads), 8), grads)[:, 0].contiguous()
