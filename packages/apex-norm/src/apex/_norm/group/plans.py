"""Launch choices of GroupNorm. Needs no PyTorch; `kernels/group_tile.cuh` explains the terms."""

from __future__ import annotations

import math
from typing import NamedTuple

from apex._core.errors import KernelUnavailable
from apex._core.variant import ITEM_SIZES, Variant
from apex._norm.plans import KERNELS

THREADS = 256
MAX_SLAB_GROUPS = 64
MAX_PIXELS = 2**30
SLAB_BYTES = 128
WHOLE_STEPS = 8
TUNING = {False: (4, 3), True: (4, 2)}


class Cut(NamedTuple):
    """How a sample is shared among blocks."""

    slab_groups: int
    chunk_pixels: int
    chunks: int


def vector(channels: int, x: str, y: str) -> int:
    return math.gcd(channels, 16 // max(ITEM_SIZES[x], ITEM_SIZES[y]))


def variant(backward: bool, vec: int, x: str, y: str, weight: str) -> Variant:
    batch, blocks = TUNING[backward]
    return Variant.of(
        KERNELS / f"group_norm_{'backward' if backward else 'forward'}.cu",
        "P" * 8 + "i" * 9 if backward else "P" * 6 + "i" * 6 + "f ii",
        threads=THREADS,
        X=x,
        Y=y,
        W=weight,
        VEC=vec,
        BATCH=batch,
        BLOCKS_PER_SM=blocks,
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
        return -(-pixels // (THREADS * vec // (count * size)))

    # A small map is done in one launch, by as many blocks as there can be.
    narrow = next((count for count in fitting if count * size >= 2 * vec), fitting[-1])
    wide = next(
        (
            count
            for count in fitting
            if count * size * 16 >= SLAB_BYTES * vec and count * size % (2 * vec) == 0
        ),
        fitting[-1],
    )
    if steps(narrow) <= WHOLE_STEPS:
        crowded = samples * groups // wide >= resident // 2
        return Cut(wide if crowded else narrow, pixels, 1)
    chunks = max(1, min(resident // (samples * groups // wide), steps(wide) // 4))
    chunk_pixels = -(-pixels // chunks)
    return Cut(wide, chunk_pixels, -(-pixels // chunk_pixels))
