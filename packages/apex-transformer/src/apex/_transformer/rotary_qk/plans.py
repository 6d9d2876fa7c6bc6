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
    first: int  # The first of them.
    gaps: tuple[int, int, int]  # Between partners in the input, the result and the tables.
    step: int  # Between the tables' entries if they have one for each pair, and else 0.

    @property
    def vector(self) -> int:
        """The pairs of a slot."""
        bits = vector_length(self.dtype) | self.channels | self.half
        if self.is_mixed:
            bits |= (vector_length(self.dtype) | self.channels) // 2 | self.channels % 2
        for gap in self.gaps:
            bits |= gap * (gap > 1)
        return bits & -bits

    @property
    def is_mixed(self) -> bool:
        """Whether one access takes both channels of some pairs."""
        return 1 in self.gaps

    @property
    def rest_gap(self) -> int:
        """Between partners that are not rotated, or 0 if those channels do not pair up."""
        rest = self.channels - 2 * self.half
        if rest % (2 * self.vector):
            return 0
        return self.vector if self.is_mixed else rest // 2

    @property
    def is_narrow(self) -> bool:
        """Whether a slot has less than two of the widest accesses."""
        return self.vector < vector_length(self.dtype)

    @property
    def alignment(self) -> int:
        """In elements."""
        return self.vector * (2 if self.is_mixed and self.vector > 1 else 1)


class GroupPlan(NamedTuple):
    """A variant whose blocks take `groups` groups of `heads` heads at a time."""

    variant: Variant
    groups: int
    heads: int

    def blocks(self, tokens: int, heads: int) -> int:
        return -(-tokens * -(-heads // self.heads) // self.groups)


def _plan(name: str, parameters: str, problem: Problem, heads: int, **rest: int) -> GroupPlan:
    pairs = problem.channels // 2 if problem.rest_gap else problem.channels - problem.half
    slots = pairs // problem.vector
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
        FIRST=problem.first,
        X_GAP=problem.gaps[0],
        Y_GAP=problem.gaps[1],
        TABLE_GAP=problem.gaps[2],
        REST_GAP=problem.rest_gap,
        PER_PAIR=problem.step > 0,
        TABLE_STEP=max(1, problem.step),
        VEC=problem.vector,
        LANES=lanes,
        SLOTS=each,
        HEADS=heads,
        **rest,
    )
    return GroupPlan(variant, THREADS // lanes, heads)


@cached
def forward(problem: Problem) -> GroupPlan:
    parameters = "PPPPPPPP 3q 3q IIIII 2I ff i"
    # A thread takes two heads, which share its sines. On an H100, one is up to 11% slower.
    heads = 3 if problem.is_narrow else 2
    return _plan("forward", parameters, problem, heads, NORMED=problem.weight is not None)


@cached
def backward(problem: Problem) -> GroupPlan:
    """With norms. Without them, `forward` gives the gradient too."""
    parameters = "PPPPPPPPPPP 3q 3q 3q 3q IIIII 2I ff"
    heads = 2 if problem.is_narrow else 1  # More would spill.
    return _plan("backward", parameters, problem, heads, RESIDENT=RESIDENT)


@cached
def weights(dtype: str) -> Variant:
    return Variant.of(_FOLDER / "rotary_qk_weights.cu", "PPP II", threads=64, WEIGHT=dtype)
