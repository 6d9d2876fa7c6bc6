"""Matrix products over rows that are sorted by expert. Rows after the last expert's are ignored."""

from __future__ import annotations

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
