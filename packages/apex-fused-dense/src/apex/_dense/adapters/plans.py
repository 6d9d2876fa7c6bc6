"""The kernels' variants and grids. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path

from apex._core.variant import Variant

KERNELS = Path(__file__).parent
OLDEST_ARCH, SLOTS, STEP, STRIP = 80, 3, 64, 256
# Beyond these the partial sums cost more than a second pass. One adapter spares fewer launches.
MOST_RANK, MOST_RANK_ALONE = 32, 16
SUM_THREADS, SUM_LANES = 128, 4
BLOCKS_PER_SM, LEAST_STEPS = 2, 2


def products(dtype: str, rank: int) -> Variant:
    narrow = -(-rank // 16) * 16 + 8
    return Variant.of(
        KERNELS / "adapter_products.cu",
        f"{SLOTS}P {SLOTS}P {SLOTS}P PP {SLOTS}i {SLOTS}i {SLOTS}i iiii",
        threads=128,
        shared_bytes=2 * (2 * STEP * (STRIP + 8 + narrow) + STRIP * narrow),
        T=dtype,
        RANK=rank,
        SLOTS=SLOTS,
    )


def sums(dtype: str, gradient: str, rank: int) -> Variant:
    return Variant.of(
        KERNELS / "adapter_sums.cu",
        f"PPP {SLOTS}P {SLOTS}i {SLOTS}i iiiiIf",
        threads=SUM_THREADS,
        T=dtype,
        G=gradient,
        RANK=rank,
        SLOTS=SLOTS,
    )


def chunk_rows(rows: int, strips: int, sm_count: int) -> int:
    """As many as let all blocks run at once."""
    chunks = max(1, BLOCKS_PER_SM * sm_count // strips)
    return STEP * max(LEAST_STEPS, -(-rows // (STEP * chunks)))
