"""Launch choices of a branch's kernels. Needs no PyTorch and no GPU.

Types are the prelude's names, and None marks an absent tensor. `branch.cuh` explains the layout.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from apex._core.errors import KernelUnavailable
from apex._core.variant import Constant, Variant

KERNELS = Path(__file__).parent
MOST_COLS = 8192
MOST_THREADS = 512
# Of each kernel: the elements that a thread takes, and the threads that a block is filled up to.
FORWARD, BACKWARD, SUMMING = (16, 128), (8, 128), (8, 256)


class Form(NamedTuple):
    """What forward and backward have in common."""

    cols: int
    gate: str | None
    weight: str | None
    norm: bool
    centered: bool
    zero_centered: bool
    dropout: bool


def forward(
    form: Form, x: str, residual: str | None, bias: str | None, y: str | None, total: str | None
) -> Variant:
    return _variant(
        "branch_forward",
        "P" * 8 + "qqq II i I ff",
        form,
        FORWARD,
        {"X": x, "R": residual, "Y": y, "H": total},
        B=bias or "f32",
        HAS_BIAS=bias is not None,
        HAS_RESIDUAL=residual is not None,
    )


def backward(
    form: Form, matrices: dict[str, str | None], tables: tuple[bool, ...], by_token: bool
) -> Variant:
    """`tables` tells whether the gate, the weight and the bias get gradients."""
    shape = (SUMMING[0], 0) if by_token else SUMMING if any(tables) else BACKWARD
    return _variant(
        "branch_backward",
        "P" * 10 + "qq II i I ff",
        form,
        shape,
        matrices,
        HAS_DTOTAL=matrices["D"] is not None,
        **dict(zip(("GATE_GRAD", "WEIGHT_GRAD", "BIAS_GRAD"), tables)),
    )


def groups_of(variant: Variant) -> int:
    return variant.threads // int(dict(variant.constants)["ROW_THREADS"])


def _variant(
    name: str,
    parameters: str,
    form: Form,
    shape: tuple[int, int],
    matrices: dict[str, str | None],
    **constants: Constant,
) -> Variant:
    cols, (elements, threads) = form.cols, shape
    if not 0 < cols <= MOST_COLS or cols % 4:
        cause = f"rows of {cols} elements are no multiple of 4 up to {MOST_COLS}"
        raise KernelUnavailable(cause, expected=True)
    # More than 16 bytes in one access would leave gaps between a warp's lanes.
    vec = 4 if cols % 8 or "f32" in matrices.values() else 8
    vectors = cols // vec
    least = min(-(-cols // (32 * elements)) * 32, MOST_THREADS)
    choices = range(least, min(MOST_THREADS, least * 3 // 2) + 1, 32)
    row_threads = min(choices, key=lambda count: -vectors % count)
    others: dict[str, Any] = {**constants, **{key: kind or "f32" for key, kind in matrices.items()}}
    return Variant.of(
        KERNELS / f"{name}.cu",
        parameters,
        threads=row_threads * max(1, threads // row_threads),
        ROW_THREADS=row_threads,
        VECS=-(-vectors // row_threads),
        VEC=vec,
        G=form.gate or "f32",
        W=form.weight or "f32",
        HAS_GATE=form.gate is not None,
        HAS_WEIGHT=form.weight is not None,
        NORM=form.norm,
        CENTERED=form.centered,
        ZERO_CENTERED=form.zero_centered,
        DROPOUT=form.dropout,
        **others,
    )
