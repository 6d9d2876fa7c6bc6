"""Launch choices of GroupNorm. Needs no PyTorch; `group_tile.cuh` explains the terms."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from apex._core.errors import KernelUnavailable
from apex._core.variant import ITEM_SIZES, Variant

THREADS = 256
MAX_SLAB_GROUPS = 64
MAX_PIXELS = 2**30
LEAST_STEPS = 4
WHOLE_STEPS = 8  # Up to so many pixels a thread, one launch is faster than two.


class Cut(NamedTuple):
    """How a sample is shared among blocks."""

    slab_groups: int
    chunk_pixels: int
    chunks: int


def vector(channels: int, x: str, y: str) -> int:
    return math.gcd(channels, 16 // max(ITEM_SIZES[x], ITEM_SIZES[y]))


def variant(backward: bool, vec: int, x: str, y: str, weight: str) -> Variant:
    return Variant.of(
        Path(__file__).with_name(f"group_norm_{'backward' if backward else 'forward'}.cu"),
        "P" * 8 + "i" * 9 if backward else "P" * 6 + "i" * 6 + "f ii",
        threads=THREADS,
        X=x,
        Y=y,
        W=weight,
        VEC=vec,
        BATCH=3 if backward else 6,
        BLOCKS_PER_SM=2,
    )


def cut(samples: int, pixels: int, channels: int, groups: int, vec: int, resident: int) -> Cut:
    """Aim at one wave of the `resident` blocks that the GPU runs at once."""
    size = channels // groups
    fitting = [
        count
        for count in range(1, min(groups, MAX_SLAB_GROUPS) + 1)
        if groups % count == 0 and count * size % vec == 0 and count * size <= THREADS * vec
    ]
    if not fitting or pixels > MAX_PIXELS:
        raise KernelUnavailable(
            f"groups of {size} channels and {pixels} pixels are too large",
            f"Kernels take {THREADS} vectors of channels, and {MAX_PIXELS} pixels.",
        )

    def steps(count: int) -> int:
        """The pixels that a thread visits, if one block takes all of such a slab."""
        return -(-pixels // (THREADS * vec // (count * size)))

    def narrowest(lanes: int) -> int:
        """The narrowest slab of at least `lanes` vectors. An even number keeps sectors whole."""
        wide = (n for n in fitting if n * size >= lanes * vec and n * size % (2 * vec) == 0)
        return next(wide, fitting[-1])

    # A small map takes one launch, with as many blocks as there can be.
    slab = next((count for count in fitting if count * size >= 2 * vec), fitting[-1])
    if steps(slab) <= WHOLE_STEPS:
        crowded = samples * groups // narrowest(8) >= resident // 2
        return Cut(narrowest(8) if crowded else slab, pixels, 1)
    # Wider slabs suit memory, but leave each block more sums to merge.
    long = samples * pixels * channels >= 32 * resident * THREADS * vec
    slab = narrowest(32 if long else 8)
    chunks = max(1, min(resident // (samples * groups // slab), steps(slab) // LEAST_STEPS))
    chunk_pixels = -(-pixels // chunks)
    return Cut(slab, chunk_pixels, -(-pixels // chunk_pixels))
