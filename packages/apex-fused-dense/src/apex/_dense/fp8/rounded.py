"""What the FP8 steps hand to each other."""

from __future__ import annotations

from typing import Any, NamedTuple


class Rounded(NamedTuple):
    """A matrix whose row i stands for `values[i] * scales[i]`. Leading dimensions count as rows.

    Kernels hold the values as bytes, and PyTorch's steps as ordinary numbers.
    """

    values: Any
    scales: Any  # fp32 powers of two. A row that was not finite has a NaN.
    coarse: bool = False  # The values are e5m2, and not e4m3.
