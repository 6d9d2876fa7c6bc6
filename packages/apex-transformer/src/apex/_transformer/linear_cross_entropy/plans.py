"""The chunks and kernel variants of linear cross entropy. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from apex._core.variant import Variant
from apex._transformer.cross_entropy.plans import Problem
from apex._transformer.rows import cached, vector_length

# Every chunk reads and writes the weight's whole gradient, so few large chunks are fastest.
# For Llama 3.2 1B on an H100, half this size costs 8% more time, and twice saves 2%.
CHUNK_BYTES = 512 * 2**20
TILE = 128  # Chunks and padded vocabularies are whole tiles of the matrix products.
# For a smaller weight, counting the targets first costs the host more than it saves the GPU.
EARLY_FACTOR_ELEMENTS = 2**26
SCALE_BLOCK = 16384  # The elements that a block scales.
_FOLDER = Path(__file__).parent


def whole_tiles(count: int) -> int:
    return -(-count // TILE) * TILE


def chunk_rows(rows: int, row_bytes: int) -> int:
    """The size of the fewest equal chunks that fit `CHUNK_BYTES`."""
    most = max(1, CHUNK_BYTES // row_bytes // TILE) * TILE
    chunks = max(1, -(-rows // most))
    tiles = -(-max(1, rows) // (chunks * TILE))
    # cuBLAS plans for each new size anew, so several chunks take even numbers of tiles.
    return min(most, (tiles + tiles % 2 * (chunks > 1)) * TILE)


@cached
def in_place(problem: Problem, gradient: bool, max_shared_bytes: int, figures: int = 0) -> Variant:
    """`figures` is that of `Options`."""
    vectors = problem.classes // vector_length(problem.dtype)
    # Two blocks on an SM take turns to wait, but a row that needs all its shared memory is better
    # off with that: on an H100, 128256 classes take 1.06 times the floor in place of 1.32.
    threads, blocks = (1024, 1) if 16 * vectors > 0.6 * max_shared_bytes else (512, 2)
    stash = (max_shared_bytes // blocks - 1024) // (16 * threads)
    if vectors <= 1024:
        threads, stash = 128, 8
    if not gradient:
        threads, stash = 256, 0
    return problem.variant(
        _FOLDER / "cross_entropy_in_place.cu",
        "PPPPPP qqq i ff",
        threads,
        shared_bytes=16 * threads * stash,
        STASH=stash,
        BATCH=2 if problem.smoothed or problem.capped or (gradient and figures) else 4,
        GRADIENT=gradient,
        ENTROPY=not gradient or figures > 0,
        SQUARES=figures > 2,
    )


@cached
def scale_gradient(source: str, target: str) -> Variant:
    path = _FOLDER / "scale_gradient.cu"
    return Variant.of(
        path, "PPP q", threads=256, ROUNDS=SCALE_BLOCK // (256 * 8), SOURCE=source, TARGET=target
    )


def prebuilt(half: str, max_shared_bytes: int) -> Iterator[Variant]:
    cases = ((32000, True), (128256, True), (128256, False))
    yield from dict.fromkeys(
        in_place(Problem(half, classes), gradient, max_shared_bytes) for classes, gradient in cases
    )
    for source, target in ((half, half), (half, "f32"), ("f32", "f32")):
        yield scale_gradient(source, target)
