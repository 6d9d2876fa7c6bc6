"""The kernels' variants, and the sizes of what they hand each other. Needs no PyTorch."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

from apex._core.variant import Constant, Variant

CHUNK = 64
OLDEST_ARCH = 80
WIDTHS = (64, 128)
LARGEST_GROUP = 64  # The gates of a key head's heads lie in shared memory together.
WORKERS = 4  # The warps of a scan's block, with 16 value columns each.
SCAN_STAGES, GRADIENT_STAGES = 3, 4


class Plan(NamedTuple):
    """The kernels, and the bytes of one chunk's arrays for a key head. See chunks.cuh."""

    prepare: Variant
    outputs: Variant
    states: Variant
    gradients: Variant
    keys_bytes: int
    mixing_bytes: int
    strips_bytes: int


def serves(width: int, value_width: int, group: int) -> bool:
    return width in WIDTHS and value_width > 0 and value_width % 64 == 0 and group <= LARGEST_GROUP


def scan_grid(scans: int, value_width: int, sm_count: int) -> tuple[int, int]:
    """The blocks, and the columns of each. Half as many columns take a sixth less time."""
    cols = 16 * WORKERS
    cols //= 2 if 2 * scans * value_width // cols <= sm_count else 1
    return scans * value_width // cols, cols


@functools.lru_cache(maxsize=None)
def plan(
    dtype: str, g: str, beta: str, width: int, value_width: int, group: int, shared_bytes: int
) -> Plan:
    """`group` heads share a key head, and a block may have `shared_bytes`."""

    def variant(name: str, parameters: str, threads: int, size: int, **more: Constant) -> Variant:
        return Variant.of(
            Path(__file__).with_name(f"delta_{name}.cu"),
            parameters,
            threads=threads,
            shared_bytes=size,
            SHARED_BYTES=size,
            T=dtype,
            WIDTH=width,
            VALUE_WIDTH=value_width,
            GROUP=group,
            **more,
        )

    vector, tile, square = 4 * CHUNK, 2 * CHUNK * width, 2 * CHUNK * CHUNK
    padded_piece = 16 * (CHUNK + 1)
    keys, strip = 2 * tile + 2 * vector, 32 * (width + CHUNK)

    size = width // 4 * padded_piece + group * 4 * vector
    prepare = variant("prepare", "PPPPPPPP 3q 3q iii ff", 128, size, G=g, BETA=beta)

    stage = 2 * tile + square + 3 * vector + 2 * WORKERS * padded_piece
    stages, threads = min(SCAN_STAGES, shared_bytes // stage), 32 * WORKERS + 128
    outputs = variant("outputs", "PPPPPPP 3q iii f i", threads, stages * stage, STAGES=stages)
    states = variant("states", "PPPPPPPPP 3q 3q iii f i", threads, stages * stage, STAGES=stages)

    stage, size = 4 * strip + 64 * (CHUNK + 2) + 4 * vector, keys + 6 * vector + 32
    stages = min(GRADIENT_STAGES, (shared_bytes - size) // stage)
    size += stages * stage
    gradients = variant(
        "gradients", "PPPPPPPPPP 3q iii f i", 256, size, G=g, BETA=beta, STAGES=stages
    )

    mixing, strips = group * (square + 4 * vector), group * value_width // 8 * strip
    return Plan(prepare, outputs, states, gradients, keys, mixing, strips)
