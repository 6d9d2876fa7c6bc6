"""The product's variants. Needs no PyTorch."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from apex._core.variant import Variant

PLAIN, ACTIVATE, GATE, THROUGH_ACTIVATION, THROUGH_GATE = range(5)
ARCH, CLUSTER, ROWS, COLS = 90, 2, 128, 256
BOX = 64  # The elements of a swizzled line, and the lines of a box of the right factor.
BAND = 8  # Clusters down a band.
# Three stages, the padded results, and room for the signals and for alignment.
_SHARED_BYTES = 2 * (3 * (ROWS + COLS) * BOX + ROWS * (COLS + 8)) + 1024 + 48
TUNING = {"LAG": 1, "BATCH": 4, "FINISHERS": 3}


def product(dtype: str, epilogue: int, activation: int, by_rows: bool, biased: bool) -> Variant:
    """`by_rows`: the rows of the right factor are contiguous, and not its columns."""
    variant = Variant.of(
        Path(__file__).with_name("hopper_product.cu"),
        "PPPPPP TTT P q iiii",
        threads=128 * TUNING["FINISHERS"],
        shared_bytes=_SHARED_BYTES,
        T=dtype,
        EPILOGUE=epilogue,
        KIND=activation,
        BY_ROWS=by_rows,
        BIASED=biased,
        CLUSTER=CLUSTER,
        **TUNING,
    )
    return replace(variant, only_arch=ARCH)
