"""The variants of the experts' kernels. None depends on a count of tokens. Needs no PyTorch."""

from __future__ import annotations

import math
from pathlib import Path

from apex._core.variant import ITEM_SIZES, Variant

THREADS = 256
PAIRS_PER_BLOCK = THREADS // 32  # In the gate's kernels.
MAX_PAIRS = 2**30
CLEAR_BLOCKS = 32  # For each expert.


def _source(name: str) -> Path:
    return Path(__file__).with_name(f"experts_{name}.cu")


def vector(dtype: str, cols: int) -> int:
    return math.gcd(16 // ITEM_SIZES[dtype], cols)


def route(index: str) -> Variant:
    return Variant.of(_source("route"), "PPP i", threads=512, INDEX=index)


def clear() -> Variant:
    return Variant.of(_source("clear"), "PP q", threads=THREADS)


def move(name: str, dtype: str, cols: int) -> Variant:
    """The kernel "spread" or "collect"."""
    return Variant.of(_source(name), "PPP q ii", threads=THREADS, T=dtype, VEC=vector(dtype, cols))


def gate(
    backward: bool,
    dtype: str,
    shares: str,
    cols: int,
    activation: int,
    interleaved: bool = False,
    shaped: bool = False,
    index: str | None = None,
    gated: bool = True,
) -> Variant:
    """`index` is the type of the experts' indices, if there are biases to find by them."""
    return Variant.of(
        _source("gate_backward" if backward else "gate_forward"),
        "PPPPPPPP ii fff" if backward else "PPPPPP ii fff",
        threads=THREADS,
        T=dtype,
        S=shares,
        INDEX=index or "i32",
        VEC=vector(dtype, 2 * cols) // 2 if interleaved else vector(dtype, cols),
        KIND=activation,
        GATED=gated,
        INTERLEAVED=interleaved,
        SHAPED=shaped,
        BIASED=index is not None,
    )
