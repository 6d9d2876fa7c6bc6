"""The product's variants. Needs no PyTorch."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from apex._core.variant import Variant

PLAIN, ACTIVATE, GATE, THROUGH_ACTIVATION, THROUGH_GATE = range(5)
ARCH, CLUSTER, ROWS, COLS = 90, 2, 128, 256
MOST_RANK = 128  # Of a narrow product. Half of its steps under a gate multiply zeros.
BOX = 64  # The elements of a swizzled line, and the lines of a box of the right factor.
# Three stages, the padded results, two tiles' column sums, the signals, and room to align.
_SHARED_BYTES = 2 * (3 * (ROWS + COLS) * BOX + ROWS * (COLS + 8)) + 8 * 7 * COLS + 80 + 1024


def product(
    dtype: str, epilogue: int, activation: int, by_rows: bool, narrow: bool = False
) -> Variant:
    """`by_rows`: the rows of the right factor are contiguous, and not its columns.

    `narrow`: it adds a second, narrow product.
    """
    variant = Variant.of(
        Path(__file__).with_name("hopper_product.cu"),
        "PPPPPP TTT TTT P iiii ii",
        threads=512,
        shared_bytes=_SHARED_BYTES,
        T=dtype,
        EPILOGUE=epilogue,
        KIND=activation,
        BY_ROWS=by_rows,
        NARROW=narrow,
        CLUSTER=CLUSTER,
    )
    return replace(variant, only_arch=ARCH)
