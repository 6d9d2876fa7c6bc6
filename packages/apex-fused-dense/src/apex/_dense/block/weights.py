"""A layer's weight, in each format that it may be stored in."""

from __future__ import annotations

from typing import Any, Callable


class Operand:
    """A tensor of a call or None, the dtype of the gradient that is due to it, and that."""

    def __init__(self, value: Any, due: Any) -> None:
        self.value, self.due = value, due
        self.gradient: Any = None


class Weight:
    """A matrix of ordinary numbers. Another format replaces the methods in which it differs."""

    def __init__(self, stored: Operand, transposed: bool) -> None:
        self.stored, self.transposed = stored, transposed

    def check(self, require: Callable[..., Any], rows: Any, cols: int, dtypes: Any) -> Any:
        """The number of rows, which is free if `rows` is None. See `op.output_width`."""
        shape = (cols, rows) if self.transposed else (rows, cols)
        return require("weight", self.stored.value, shape, dtypes)[int(self.transposed)]

    def rows(self) -> Any:
        return self.stored.value.shape[int(self.transposed)]

    def matrix(self, steps: Any) -> Any:
        """The values as [out, in], for a product with an epilogue."""
        return self.stored.value.t() if self.transposed else self.stored.value

    def forward(self, steps: Any, x: Any, bias: Any = None, onto: Any = None) -> Any:
        return steps.linear(x, self.matrix(steps), bias, onto=onto)

    def input_gradient(self, steps: Any, dz: Any, onto: Any = None) -> Any:
        return steps.linear(dz, self.matrix(steps).t(), onto=onto)

    def gradient(self, steps: Any, dz: Any, x: Any) -> Any:
        return steps.outer(*((x, dz) if self.transposed else (dz, x)), self.stored.due)
