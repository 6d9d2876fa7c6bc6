"""The gated norm's kernels. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from apex._core.errors import KernelUnavailable
from apex._core.variant import Variant

_HERE = Path(__file__).parent
_PARAMETERS = {"forward": "PPPP qqq i f", "backward": "PPPPPPP qqqq i f"}
THREADS, ITEMS = 256, 2
_MOST_THREADS, _MOST_CHUNKS, _MOST_GROUPS = 512, 4, 65535


class Plan(NamedTuple):
    variant: Variant
    vec: int
    rows: int  # The tokens that a block takes at a time.


def plan(
    direction: str, types: tuple[str, ...], size: int, groups: int, silu: bool, gate_first: bool
) -> Plan:
    """`types` are those of x, the gate, the weight and the result."""
    bits = size | 8
    vec = bits & -bits
    vectors = size // vec
    row_threads = min(1 << (vectors - 1).bit_length(), _MOST_THREADS)
    chunks = -(-vectors // row_threads)
    if chunks > _MOST_CHUNKS or groups > _MOST_GROUPS:
        raise KernelUnavailable(
            f"there is no kernel for {groups} groups of {size} channels",
            f"Use a multiple of 8, up to {8 * _MOST_THREADS * _MOST_CHUNKS}.",
        )
    threads, items = max(THREADS, row_threads), ITEMS if chunks == 1 else 1
    variant = Variant.of(
        _HERE / f"gated_norm_{direction}.cu", _PARAMETERS[direction], threads=threads,
        T=types[0], Z=types[1], W=types[2], Y=types[3], SILU=silu, GATE_FIRST=gate_first,
        VEC=vec, ROW_THREADS=row_threads, CHUNKS=chunks, ITEMS=items,
    )  # fmt: skip
    return Plan(variant, vec, items * threads // row_threads)
