"""The kernel variants for rotating queries and keys. No length chooses one. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from apex._core.errors import KernelUnavailable
from apex._core.variant import Variant
from apex._transformer.rows import cached, vector_length

_FOLDER = Path(__file__).parent
THREADS = 256
FORWARD_HEADS = 2  # A thread takes so many, which share its sines.
BACKWARD_HEADS = 1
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
    return _plan("forward", parameters, problem, FORWARD_HEADS, NORMED=problem.weight is not None)


@cached
def backward(problem: Problem) -> GroupPlan:
    """With norms. Without them, `forward` gives the gradient too."""
    parameters = "PPPPPPPPPPP 3q 3q 3q 3q IIIII i ff"
    # Tables or weights that are wider than the data take the registers of a second head.
    alike = problem.dtype == problem.table == problem.weight
    return _plan("backward", parameters, problem, BACKWARD_HEADS if alike else 1, RESIDENT=RESIDENT)


@cached
def weights(dtype: str) -> Variant:
    return Variant.of(_FOLDER / "rotary_qk_weights.cu", "PPP II", threads=64, WEIGHT=dtype)
