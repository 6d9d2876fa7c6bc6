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
CODED_COLS, _LOWEST, _TALLEST = 128, 128, 256
CODED_NARROWEST = 1024  # Narrower results leave most of the GPU idle.
# Four stages, the results, the nested table, the signals, and room to align.
_CODED_SHARED_BYTES = 2 * (4 * (_TALLEST + CODED_COLS) + 256) * BOX + 1024 + 64 + 1024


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


def coded_product(dtype: str, nested: bool, by_rows: bool, pipe: int = 1) -> Variant:
    variant = Variant.of(
        Path(__file__).with_name("hopper_coded_product.cu"),
        "PPPPPP TTT PPP ii iiiii",
        threads=384,
        shared_bytes=_CODED_SHARED_BYTES,
        T=dtype,
        D=dtype,
        S="u8" if nested else "f32",
        BY_ROWS=by_rows,
        LOWEST=_LOWEST,
        CLUSTER=CLUSTER,
        PIPE=pipe,
    )
    return replace(variant, only_arch=ARCH)


def coded_height(rows: int, cols: int, depth: int, clusters: int) -> tuple[int, bool]:
    """The best height of a tile, and whether it beats decoding and a product apart."""
    across = -(-cols // (CLUSTER * CODED_COLS))

    def cost(height: int) -> float:
        rounds = -(-across * -(-rows // height) // clusters)
        return rounds * max(height, 176)

    height = min(range(_LOWEST, _TALLEST + 1, 16), key=cost)
    return height, cost(height) * clusters / across < rows + 250
