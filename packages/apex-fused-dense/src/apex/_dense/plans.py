"""The kernels' variants and grids. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from apex._core.variant import Variant
from apex._dense.settings import NONE

KERNELS = Path(__file__).with_name("kernels")
CAST_SLOTS, CAST_THREADS, CAST_BATCH = 6, 256, 2
CAST_BLOCK = CAST_THREADS * CAST_BATCH * 4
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
    return _tiled("bias_activation_forward", "PPP", FORWARD, dtype, vec, KIND=activation)


def activation_backward(dtype: str, vec: int, activation: int) -> Plan:
    tiling = COLUMN_SUMS if activation == NONE else BACKWARD
    return _tiled("bias_activation_backward", "PPPPPP", tiling, dtype, vec, KIND=activation)


def gate_forward(dtype: str, vec: int) -> Plan:
    return _tiled("silu_gate_forward", "PPPqq", GATE_FORWARD, dtype, vec)


def gate_backward(dtype: str, vec: int) -> Plan:
    return _tiled("silu_gate_backward", "PPPPPPqq", GATE_BACKWARD, dtype, vec)


def bias_gradient(dtype: str) -> Variant:
    return Variant.of(KERNELS / "bias_gradient.cu", "PPiq", threads=256, T=dtype)


def cast_parameters(dtype: str) -> Variant:
    return Variant.of(
        KERNELS / "cast_parameters.cu",
        "".join(f"{CAST_SLOTS}{code}" for code in "PPqI"),
        threads=CAST_THREADS,
        T=dtype,
        SLOTS=CAST_SLOTS,
        BATCH=CAST_BATCH,
    )
