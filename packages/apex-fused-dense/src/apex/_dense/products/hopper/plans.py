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
CODED_SMALLEST = 2**23  # Decoding a smaller weight apart takes only a few microseconds.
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


def coded_product(dtype: str, nested: bool, by_rows: bool) -> Variant:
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
    )
    return replace(variant, only_arch=ARCH)


def coded_height(rows: int, cols: int, clusters: int) -> tuple[int, bool]:
    """The best height of a tile, and whether it beats decoding and a product apart.

    Costs count in the rows that cuBLAS multiplies in that time, and were fitted on an H100.
    """
    across = -(-cols // (CLUSTER * CODED_COLS))

    def cost(height: int) -> float:
        rounds = -(-across * -(-rows // height) // clusters)
        return (0.36 if rounds < 3 else 0.41) * rounds * (height + 460) * clusters / across

    height = min(range(_LOWEST, _TALLEST + 1, 16), key=cost)
    return height, rows <= 2048 and cost(height) < max(rows, 300) + 480
