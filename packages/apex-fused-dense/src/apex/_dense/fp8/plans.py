"""The rounding kernels' variants and grids. Needs no PyTorch."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, NamedTuple

from apex._core.variant import Variant
from apex._dense.steps.plans import FORWARD, Plan

KERNELS = Path(__file__).parent
NUMBERS, CODES, E4M3 = range(3)
MULTIPLE = 16  # The tensor cores take lines of so many bytes.
WIDEST = 2**16  # A block holds a whole row.
WIDEST_GATE = 2**15
KEPT_BLOCKS_PER_SM = 4
_TURN_THREADS, _TURN_ACROSS = 64, 8  # The fastest of a sweep on an H100, as are the batches.


class Source(NamedTuple):
    """A kind of matrix that the kernels read: see sources.cuh."""

    kind: int
    dtype: str = "f32"  # T, that of the ordinary products.
    numbers: str = "f32"  # N
    scales: str = "f32"  # S
    decoded: str = "f32"  # D

    def constants(self) -> dict[str, Any]:
        return dict(zip(("SOURCE", "T", "N", "S", "D"), self))


def _by_row(name: str, parameters: str, cols: int, batch: int, **constants: Any) -> Variant:
    batch = max(batch, -(-cols // (8 * 1024)))
    threads = 32 * -(-cols // (8 * batch * 32))
    return Variant.of(KERNELS / f"{name}.cu", parameters, threads=threads, BATCH=batch, **constants)


def rows(source: Source, cols: int, kept: bool = False) -> Variant:
    batch = 8 if source.kind == CODES else 4
    return _by_row("fp8_rows", "PPPPPP PPPP ii i", cols, batch, KEPT=kept, **source.constants())


def gate_forward(dtype: str, activation: int, cols: int) -> Variant:
    return _by_row("fp8_gate_forward", "PPPPPqi", cols, 2, T=dtype, KIND=activation)


def gate_backward(dtype: str, activation: int, cols: int) -> Variant:
    return _by_row("fp8_gate_backward", "PPPPPPPPPPPqi", cols, 2, T=dtype, KIND=activation)


def turn(source: Source, common: bool, coarse: bool) -> Variant:
    return Variant.of(
        KERNELS / "fp8_turn.cu",
        "PPPPPP PPPPP ii qiiiI",
        threads=_TURN_THREADS,
        ACROSS=_TURN_ACROSS,
        COMMON=common,
        COARSE=coarse,
        **source.constants(),
    )


def turn_kept(source: Source, backward: bool) -> Variant:
    constants = dict(turn(source, common=True, coarse=False).constants, BACKWARD=backward)
    path, parameters = KERNELS / "fp8_turn_kept.cu", "PPPPPP PPPPP ii iiII"
    return Variant.of(path, parameters, threads=_TURN_THREADS, shared_bytes=0, **constants)


def copy_parts(rows: int, cols: int) -> list[int]:
    """Where the parts of a weight's kept copy start, in bytes, and where the last one ends.

    They are the rounded values and the turned ones, the scales of each, a state and the hashes.
    """
    hashes = rows * -(-cols // (8 * 4 * 32))  # At most so many warps share a row.
    return [0, *itertools.accumulate((rows * cols,) * 2 + (4 * rows, 4 * cols, 16, 8 * hashes))]


def turn_grid(rows: int, cols: int) -> tuple[int, int]:
    """The blocks, and how many of them lie side by side."""
    strips = -(-cols // (8 * _TURN_ACROSS * _TURN_THREADS // 32))
    return strips * -(-rows // (16 * 32 // _TURN_ACROSS)), strips


def common_scale() -> Variant:
    return Variant.of(KERNELS / "fp8_common_scale.cu", "PPPi", threads=1024)


def apply_scales(sums: str, dtype: str) -> Plan:
    variant = Variant.of(
        KERNELS / "fp8_apply_scales.cu",
        "PPPPPP qqIIi",
        threads=FORWARD.threads,
        S=sums,
        T=dtype,
        VEC=8,
        BATCH=FORWARD.batch,
    )
    return Plan(variant, FORWARD)
