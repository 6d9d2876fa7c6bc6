"""Which kernel variants serve which joint. Needs no PyTorch."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from apex._core.variant import Variant

_FOLDER = Path(__file__).parent
_THREADS = 256

CHECK = Variant.of(_FOLDER / "joint_check.cu", "PPP q iii", threads=_THREADS)


class Plan(NamedTuple):
    """A variant whose blocks each take so many frames and columns of one utterance."""

    variant: Variant
    frames: int
    cols: int

    def tiles(self, frames: int) -> int:
        return -(-frames // self.frames)

    def blocks(self, batch: int, frames: int, width: int) -> int:
        return batch * self.tiles(frames) * -(-width // self.cols)


def vector_length(width: int) -> int:
    """The elements that a thread moves at once, whose bits of the mask share a byte."""
    return math.gcd(width, 8)


def forward(dtype: str, vec: int, relu: bool, dropout: bool) -> Plan:
    frames, lanes = 4, 32
    variant = Variant.of(
        _FOLDER / "joint_forward.cu", "PPPPPPPP q iiii I f", threads=_THREADS,
        T=dtype, VEC=vec, LANES=lanes, FRAMES=frames, RELU=relu, DROPOUT=dropout,
    )  # fmt: skip
    return Plan(variant, frames, lanes * vec)


def backward(dtype: str, vec: int, masked: bool) -> Plan:
    frames, lanes = 2 if dtype == "f32" else 4, 16
    variant = Variant.of(
        _FOLDER / "joint_backward.cu", "PPPPPPP q iiii f", threads=_THREADS,
        T=dtype, VEC=vec, LANES=lanes, FRAMES=frames, BLOCKS=2, MASKED=masked,
    )  # fmt: skip
    return Plan(variant, _THREADS // lanes * frames, lanes * vec)


def add_parts(dtype: str, vec: int) -> Variant:
    source = _FOLDER / "joint_add_parts.cu"
    return Variant.of(source, "PPPPP q iiiii f", threads=64, T=dtype, VEC=vec)
