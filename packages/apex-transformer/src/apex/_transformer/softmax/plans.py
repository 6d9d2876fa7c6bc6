"""Which kernel variant serves which softmax. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, NamedTuple

from apex._core.variant import Variant
from apex._transformer.rows import RowPlan, cached, vector_length


class Problem(NamedTuple):
    dtype: str
    keys: int
    causal: bool = False
    masked: bool = False


def _layout(problem: Problem) -> tuple[int, int, bool]:
    """Threads of a row, vectors of a thread, and whether a row is longer than those hold."""
    vectors = max(16, -(-problem.keys // vector_length(problem.dtype)))
    capacity = 1 << (vectors - 1).bit_length()
    if capacity > 4096:
        return 512, 4, True
    row_threads = min(512, max(16, capacity // 4))
    return row_threads, capacity // row_threads, False


def _plan(direction: str, parameters: str, problem: Problem, **rest: bool) -> RowPlan:
    row_threads, vectors, long = _layout(problem)
    threads = max(128, row_threads)
    variant = Variant.of(
        Path(__file__).with_name(f"softmax_{direction}.cu"),
        parameters,
        threads=threads,
        T=problem.dtype,
        ROW_THREADS=row_threads,
        VECTORS=vectors,
        LONG=long,
        RAGGED=problem.keys % vector_length(problem.dtype) != 0,
        CAUSAL=problem.causal,
        **rest,
    )
    return RowPlan(variant, threads // row_threads)


@cached
def forward(problem: Problem) -> RowPlan:
    return _plan("forward", "PPP QQQ 3q ii f", problem, MASKED=problem.masked)


@cached
def backward(problem: Problem) -> RowPlan:
    return _plan("backward", "PPP QQ i f", problem)


def prebuilt(half: str) -> Iterator[Variant]:
    for problem in (
        *(Problem(half, keys, causal=True) for keys in (1024, 2048, 4096)),
        Problem(half, 512, masked=True),
    ):
        yield from (forward(problem).variant, backward(problem).variant)
