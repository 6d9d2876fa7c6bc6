"""Launch choices of LayerNorm and RMSNorm. Needs no PyTorch and no GPU.

Types are the prelude's names, and None marks an absent tensor. `row_tile.cuh` explains
the terms of a layout.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple, Union

from apex._core import archs, sum_plans
from apex._core.errors import KernelUnavailable
from apex._core.variant import ITEM_SIZES, Constant, Variant

KERNELS = Path(__file__).parent
WHOLE, GATHER, FINISH = range(3)
MAX_PARTS = 65535  # Of a grid's second dimension.
MAX_CLUSTER = 8
STATIC_BYTES = 4096  # So much shared memory is left to the reductions.
GRAD_COLUMNS = sum_plans.COLUMNS
# The bytes that backward keeps under way on each SM. On an H100, 20 KiB or 64 KiB cost up to 10%.
FETCH_BYTES = 28 * 1024


class Chip(NamedTuple):
    """What a GPU offers one block."""

    shared_bytes: int
    max_cluster: int  # The most blocks that work together, which is 1 without clusters.

    @classmethod
    def of(cls, arch: int) -> Chip:
        return cls(archs.shared_bytes(arch), MAX_CLUSTER if arch >= 90 else 1)


class ForwardProblem(NamedTuple):
    cols: int
    centered: bool
    x: str
    y: str
    weight: str | None
    bias: str | None
    residual: str | None = None
    total: str | None = None  # x + residual
    zero_centered: bool = False

    @property
    def vec(self) -> int:
        return _vector(self.x, self.y, self.residual, self.total)


class BackwardProblem(NamedTuple):
    cols: int
    centered: bool
    saved: str
    dy: str
    dx: str
    weight: str | None
    dweight: str | None
    dbias: str | None
    dtotal: str | None = None
    dresidual: str | None = None  # Only where it differs from dx.
    bias: str | None = None  # Only where `saved` is the output.
    zero_centered: bool = False
    from_output: bool = False

    @property
    def vec(self) -> int:
        return _vector(self.saved, self.dy, self.dx, self.dtotal, self.dresidual)


Problem = Union[ForwardProblem, BackwardProblem]


class Layout(NamedTuple):
    row_threads: int
    vecs: int
    groups: int = 1
    stages: int = 0
    cluster: int = 1
    blocks_per_sm: int = 1  # The compiler leaves registers for so many.
    split: bool = False

    @property
    def threads(self) -> int:
        return self.row_threads * self.groups


# For a row too long for the chip.
SPLIT = Layout(256, 2, stages=2, split=True)


class Plan(NamedTuple):
    variants: tuple[Variant, ...]  # To launch in turn, with the same arguments.
    layout: Layout
    parts: int  # The grid's second dimension.
    # If it is not 0, an SM runs at most this many blocks, and each visits several rows.
    per_sm: int
    # The number of such blocks, or of their clusters, must be a multiple of this.
    block_multiple: int


def plan(problem: Problem, chip: Chip) -> Plan:
    if isinstance(problem, ForwardProblem):
        return _forward_plan(problem, chip)
    return _backward_plan(problem, chip)


def _forward_plan(problem: ForwardProblem, chip: Chip) -> Plan:
    layout = _forward_layout(problem, chip)
    return _plan(
        "norm_forward",
        "P" * 8 + "q i f",
        problem,
        layout,
        layout.stages * _forward_stage_bytes(problem, layout),
        X=problem.x,
        Y=problem.y,
        R=problem.residual or "f32",
        H=problem.total or "f32",
        HAS_RESIDUAL=problem.residual is not None,
    )


def _backward_plan(problem: BackwardProblem, chip: Chip) -> Plan:
    layout = _backward_layout(problem, chip)
    return _plan(
        "norm_backward",
        "P" * 10 + "q i f",
        problem,
        layout,
        layout.stages * _backward_stage_bytes(problem, layout),
        S=problem.saved,
        Y=problem.dy,
        X=problem.dx,
        H=problem.dtotal or "f32",
        R=problem.dresidual or "f32",
        HAS_DTOTAL=problem.dtotal is not None,
        HAS_DRESIDUAL=problem.dresidual is not None,
        FROM_OUTPUT=problem.from_output,
        WEIGHT_GRAD=problem.dweight is not None,
        BIAS_GRAD=problem.dbias is not None,
    )


def parameter_grads_variant(dweight: str | None, dbias: str | None) -> Variant:
    first, second = dweight or dbias, dbias or dweight
    assert first and second
    return sum_plans.variant(first, second)


def _plan(
    name: str,
    parameters: str,
    problem: Problem,
    layout: Layout,
    shared_bytes: int,
    **constants: Constant,
) -> Plan:
    vec, span = problem.vec, layout.row_threads * layout.vecs
    parts = -(-_vectors(problem) // span) if layout.split else 1
    if parts > MAX_PARTS:
        raise KernelUnavailable(
            f"rows of {problem.cols} elements are too long",
            f"Kernels take up to {(MAX_PARTS * span - 1) * vec}.",
        )
    ragged = problem.cols % vec != 0
    variants = tuple(
        Variant.of(
            KERNELS / f"{name}{'_cluster' if layout.cluster > 1 else ''}.cu",
            parameters,
            threads=layout.threads,
            shared_bytes=shared_bytes,
            ROW_THREADS=layout.row_threads,
            VECS=layout.vecs,
            VEC=vec,
            STAGES=layout.stages,
            CLUSTER=layout.cluster,
            BLOCKS_PER_SM=layout.blocks_per_sm,
            PASS=which,
            FULL=problem.cols == span * vec * layout.cluster,
            RAGGED=ragged,
            CENTERED=problem.centered,
            ZERO_CENTERED=problem.zero_centered,
            W=problem.weight or "f32",
            B=problem.bias or "f32",
            HAS_WEIGHT=problem.weight is not None,
            HAS_BIAS=problem.bias is not None,
            **constants,
        )
        for which in ((GATHER, FINISH) if layout.split else (WHOLE,))
    )
    per_sm = (
        1 if isinstance(problem, BackwardProblem) and not layout.split else 32 * (layout.stages > 0)
    )
    return Plan(variants, layout, parts, per_sm, vec // math.gcd(vec, problem.cols * layout.groups))


def _size(*types: str | None) -> int:
    return sum(ITEM_SIZES[name] for name in types if name is not None)


def _vector(*types: str | None) -> int:
    """Elements in one access. More than 16 bytes would leave gaps between a warp's lanes."""
    return 16 // max(map(_size, types))


def _vectors(problem: Problem) -> int:
    """The most aligned vectors that one row touches."""
    vec = problem.vec
    return -(-(problem.cols + vec - math.gcd(vec, problem.cols)) // vec)


def _forward_stage_bytes(problem: ForwardProblem, layout: Layout) -> int:
    return layout.threads * layout.vecs * problem.vec * _size(problem.x, problem.residual)


def _backward_stage_bytes(problem: BackwardProblem, layout: Layout) -> int:
    row = layout.vecs * problem.vec * _size(problem.saved, problem.dy, problem.dtotal)
    return layout.threads * (row + 8)


def _spread(vectors: int, most_vecs: int) -> Layout:
    """Share a row among few threads with few idle slots."""
    least = -(-vectors // most_vecs)
    if least <= 32:
        # At least eight lanes where the row allows, so that a request covers 128 bytes.
        row_threads = 1 << (max(least, min(vectors, 8)) - 1).bit_length()
    else:
        fewest = -(-least // 32) * 32
        choices = range(fewest, min(512, fewest * 3 // 2) + 1, 32)
        row_threads = min(choices, key=lambda threads: -vectors % threads)
    return Layout(row_threads, -(-vectors // row_threads))


def _cut(vectors: int, threads: int, most_vecs: int, chip: Chip) -> Layout | None:
    """Share a row among blocks of up to `threads`, or None if that takes too many."""
    blocks = 1 << (-(-vectors // (threads * most_vecs)) - 1).bit_length()
    if blocks > chip.max_cluster:
        return None
    return _spread(-(-vectors // blocks), most_vecs)._replace(cluster=blocks)


def _forward_layout(problem: ForwardProblem, chip: Chip) -> Layout:
    vectors, most_vecs = _vectors(problem), 32 // problem.vec
    ragged = problem.cols % problem.vec != 0
    if vectors <= 512 * most_vecs:
        # On an H100, rows of up to so many vectors are fastest with so many for each thread.
        best = {64: 4, 96: 1, 128: 4, 512: 2, 2048: 4}
        vecs = next((best[limit] for limit in best if vectors <= limit), most_vecs)
        layout = _spread(vectors, max(vecs, 4) if ragged else vecs)
        threads = 256 if layout.row_threads < 32 else 64
        layout = layout._replace(groups=max(1, threads // layout.row_threads), stages=2 * ragged)
    else:
        small = _cut(vectors, 256, most_vecs, chip)
        shared = small or _cut(vectors, 512, most_vecs, chip)
        if shared is None:
            return SPLIT
        layout = shared._replace(stages=1, blocks_per_sm=2 if small and _light(problem) else 1)
    stage_bytes = _forward_stage_bytes(problem, layout)
    return layout if layout.stages * stage_bytes <= chip.shared_bytes - STATIC_BYTES else SPLIT


def _light(problem: Problem) -> bool:
    """Whether it needs no more registers than a plain norm of one dtype."""
    extras = (
        problem.residual if isinstance(problem, ForwardProblem) else problem.dtotal or problem.bias
    )
    return (
        not extras and _size(problem.weight) * problem.vec <= 16 and not problem.cols % problem.vec
    )


def _backward_layout(problem: BackwardProblem, chip: Chip) -> Layout:
    vec, vectors = problem.vec, _vectors(problem)
    # A thread holds two column sums for each of its elements, and its share of the weight.
    cuts = [_cut(vectors, 512, elements // vec, chip) for elements in (16, 24, 32)]
    if 16 * 32 < vectors * vec <= 40 * 32:  # One warp needs no barrier.
        cuts.insert(0, Layout(32, -(-vectors // 32)))
    layouts = [_staged(problem, cut, chip) for cut in cuts if cut is not None]
    fitting = [layout for layout in layouts if layout is not None]
    if not fitting:
        return SPLIT
    # More rows side by side are better than more stages, which hide no arithmetic.
    enough = (layout for layout in fitting if layout.stages <= 2)
    return next(enough, fitting[0]) if fitting[0].row_threads > 32 else fitting[0]


def _staged(problem: BackwardProblem, layout: Layout, chip: Chip) -> Layout | None:
    """Add the groups and stages that make up `FETCH_BYTES`. None if two stages do not fit."""
    elements = layout.vecs * problem.vec
    row_bytes = problem.cols * _size(problem.saved, problem.dy, problem.dtotal) // layout.cluster
    if layout.cluster > 1 and elements <= 16 and row_bytes >= 24 * 1024 and _light(problem):
        return layout  # One row ahead is enough, and a cluster is faster with it in registers.
    if layout.cluster == 1:
        threads = -(-FETCH_BYTES // row_bytes) * layout.row_threads
        if layout.row_threads <= 32:
            threads += -threads % 128  # As many warps for each scheduler.
        # The registers allow this many threads.
        most = (
            512 if elements <= 16 else 384 if elements <= (32 if _light(problem) else 24) else 256
        )
        layout = layout._replace(groups=max(1, min(threads, most) // layout.row_threads))
    room = chip.shared_bytes - STATIC_BYTES
    while layout.groups > 1 and 2 * _backward_stage_bytes(problem, layout) > room:
        layout = layout._replace(groups=layout.groups // 2)
    ahead = min(3, -(-FETCH_BYTES // (row_bytes * layout.groups)))
    stages = min(ahead + 1, room // _backward_stage_bytes(problem, layout))
    return layout._replace(stages=stages) if stages > 1 else None
