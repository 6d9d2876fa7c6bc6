"""Which kernel variant serves which cross entropy. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, NamedTuple

from apex._core.variant import ITEM_SIZES, Variant
from apex._transformer.rows import RowPlan, cached, vector_length

_FOLDER = Path(__file__).parent
_THREADS = 256


class Problem(NamedTuple):
    dtype: str
    classes: int
    smoothed: bool = False
    weighted: bool = False
    capped: bool = False

    def variant(self, source: Path, parameters: str, threads: int, **rest: int) -> Variant:
        """Of a kernel that includes cross_entropy.cuh."""
        flags = {"SMOOTHED": self.smoothed, "WEIGHTED": self.smoothed and self.weighted}
        constants = {**flags, "CAPPED": self.capped, "ENTROPY": False, "SQUARES": False, **rest}
        return Variant.of(source, parameters, threads=threads, T=self.dtype, **constants)


@cached
def forward(problem: Problem) -> RowPlan:
    row_threads = 32 if problem.classes <= 1024 * vector_length(problem.dtype) else _THREADS
    source, parameters = _FOLDER / "cross_entropy_forward.cu", "PPPPPPP qqq i f"
    variant = problem.variant(source, parameters, _THREADS, ROW_THREADS=row_threads, BATCH=4)
    return RowPlan(variant, _THREADS // row_threads)


@cached
def backward(problem: Problem) -> RowPlan:
    # A row's first tile starts up to seven vectors early, on a 128-byte line.
    vectors, batch = problem.classes // vector_length(problem.dtype) + 7, 2
    row_threads = 32 if vectors <= 2048 else _THREADS
    source, parameters = _FOLDER / "cross_entropy_backward.cu", "PPPPPPP qqqq i I f"
    variant = problem.variant(source, parameters, _THREADS, ROW_THREADS=row_threads, BATCH=batch)
    return RowPlan(variant, _THREADS // row_threads, -(-vectors // (row_threads * batch)))


def prebuilt() -> Iterator[Variant]:
    for dtype in ITEM_SIZES:
        problem = Problem(dtype, 50257)  # Every large vocabulary has the same kernels.
        yield from (forward(problem).variant, backward(problem).variant)
