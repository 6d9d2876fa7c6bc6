"""The kernel variants for rotating queries and keys. No length chooses one. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from apex._core.errors import KernelUnavailable
from apex._core.variant import Variant
from apex._transformer.rows import cached, vector_length

_FOLDER = Path(__file__).parent
THREADS = 256
RESIDENT = 2  # Blocks of backward on each SM.


class Problem(NamedTuple):
    dtype: str
    table: str
    weight: str | None  # None if there are no norms.
    channels: int
    half: int  # Of the rotated channels.

    @property
    def vector(self) -> int:
        bits = vector_length(self.dtype) | self.channels | self.half
        return bits & -bits


class GroupPlan(NamedTuple):
    """A variant whose blocks take `groups` groups of `heads` heads at a time."""

    variant: Variant
    groups: int
    heads: int

    def blocks(self, tokens: int, heads: int) -> int:
        return -(-tokens * -(-heads // self.heads) // self.groups)


def _plan(name: str, parameters: str, problem: Problem, heads: int, **rest: int) -> GroupPlan:
    slots = (problem.channels - problem.half) // problem.vector
    lanes = min(32, 1 << (slots - 1).bit_length())
    each = -(-slots // lanes)
    if problem.channels > 1024 or each > 16:
        raise KernelUnavailable(f"a head of {problem.channels} channels does not fit in registers")
    heads = heads if each == 1 else 1
    variant = Variant.of(
        _FOLDER / f"rotary_qk_{name}.cu",
        parameters,
        threads=THREADS,
        T=problem.dtype,
        TABLE=problem.table,
        WEIGHT=problem.weight or problem.dtype,
        CHANNELS=problem.channels,
        HALF=problem.half,
        VEC=problem.vector,
        LANES=lanes,
        SLOTS=each,
        HEADS=heads,
        **rest,
    )
    return GroupPlan(variant, THREADS // lanes, heads)


@cached
def forward(problem: Problem) -> GroupPlan:
    parameters = "PPPPPPPP 3q 3q IIIII i ff i"
    # A thread takes two heads, which share its sines. On an H100, one is up to 11% slower.
    return _plan("forward", parameters, problem, 2, NORMED=problem.weight is not None)


@cached
def backward(problem: Problem) -> GroupPlan:
    """With norms. Without them, `forward` gives the gradient too."""
    parameters = "PPPPPPPPPPP 3q 3q 3q 3q IIIII i ff"
    return _plan("backward", parameters, problem, 1, RESIDENT=RESIDENT)  # Two heads would spill.


@cached
def weights(dtype: str) -> Variant:
    return Variant.of(_FOLDER / "rotary_qk_weights.cu", "PPP II", threads=64, WEIGHT=dtype)
