"""The kernels' variants and grids. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from apex._core.variant import Variant
from apex._dense.activations import NONE

KERNELS = Path(__file__).parent
CAST_SLOTS, CAST_THREADS, CAST_BATCH = 6, 256, 2
CAST_BLOCK = CAST_THREADS * CAST_BATCH * 4
DECODE_THREADS, DECODE_BATCH = 256, 2
GRADIENT_COLUMNS = 8
_GRID = "qqIIi"  # rows, cols, strips, groups, shift


class Tiling(NamedTuple):
    """How a kernel covers a matrix: see tile.cuh."""

    threads: int
    batch: int
    lanes: int = 32  # The most threads across a strip of 16-byte vectors.
    blocks_per_sm: int = 0  # If set, the grid is bounded and blocks loop over rows.

    def grid(self, rows: int, cols: int, vec: int, sm_count: int) -> tuple[int, int, int]:
        """strips, groups and shift."""
        vectors = cols // vec
        lanes = self.lanes if vec >= 4 else self.threads
        shift = (max(1, min(vectors, lanes)) - 1).bit_length()
        strips = -(-vectors >> shift)
        groups = -(-rows // ((self.threads >> shift) * self.batch))
        if self.blocks_per_sm and strips:
            groups = min(groups, max(1, self.blocks_per_sm * sm_count // strips))
        return strips, groups, shift


class Plan(NamedTuple):
    variant: Variant
    tiling: Tiling


# The fastest of a sweep on an H100.
FORWARD = Tiling(128, 2)
BACKWARD = Tiling(512, 2, lanes=16, blocks_per_sm=16)
COLUMN_SUMS = Tiling(256, 4, blocks_per_sm=4)
GATE_FORWARD = Tiling(128, 2)
GATE_BACKWARD = Tiling(128, 1)


def _tiled(name: str, parameters: str, tiling: Tiling, dtype: str, vec: int, **more: int) -> Plan:
    variant = Variant.of(
        KERNELS / f"{name}.cu",
        parameters + _GRID,
        threads=tiling.threads,
        T=dtype,
        VEC=vec,
        BATCH=tiling.batch,
        **more,
    )
    return Plan(variant, tiling)


def activation_forward(dtype: str, vec: int, activation: int) -> Plan:
    return _tiled("activation_forward", "PP", FORWARD, dtype, vec, KIND=activation)


def activation_backward(dtype: str, vec: int, activation: int) -> Plan:
    tiling = COLUMN_SUMS if activation == NONE else BACKWARD
    return _tiled("activation_backward", "PPPPP", tiling, dtype, vec, KIND=activation)


def gate_forward(dtype: str, vec: int, activation: int, shaped: bool = False) -> Plan:
    kind = {"KIND": activation, "SHAPED": shaped}
    return _tiled("gate_forward", "PPPqqfff", GATE_FORWARD, dtype, vec, **kind)


def gate_backward(dtype: str, vec: int, activation: int, shaped: bool = False) -> Plan:
    kind = {"KIND": activation, "SHAPED": shaped}
    return _tiled("gate_backward", "PPPPPPqqqfff", GATE_BACKWARD, dtype, vec, **kind)


def apply_mask(dtype: str, vec: int, activation: int = NONE) -> Plan:
    return _tiled("apply_mask", "PPPP", FORWARD, dtype, vec)


def decode_four_bit(decoded: str, dtype: str, nested: bool) -> Variant:
    return Variant.of(
        KERNELS / "decode_four_bit.cu",
        "PPPPPPPqii",
        threads=DECODE_THREADS,
        S="u8" if nested else "f32",
        D=decoded,
        T=dtype,
        BATCH=DECODE_BATCH,
    )


def bias_gradient(dtype: str) -> Variant:
    return Variant.of(KERNELS / "bias_gradient.cu", "PPiq", threads=256, T=dtype)


def cast_parameters(source: str, dtype: str) -> Variant:
    return Variant.of(
        KERNELS / "cast_parameters.cu",
        "".join(f"{CAST_SLOTS}{code}" for code in "PPqI"),
        threads=CAST_THREADS,
        S=source,
        T=dtype,
        SLOTS=CAST_SLOTS,
        BATCH=CAST_BATCH,
    )


def cast_grid(sizes: list[int]) -> tuple[int, tuple[int, ...]]:
    """The blocks, then every slot's size and first block."""
    padded = (*sizes, *[0] * (CAST_SLOTS - len(sizes)))
    starts = [0]
    for size in padded:
        starts.append(starts[-1] - -size // CAST_BLOCK)
    return starts.pop(), (*padded, *starts)


def cast_room(size: int) -> int:
    """The elements that a parameter takes among a block's copies, which start 256 bytes apart."""
    return (size + 127) // 128 * 128
