"""The kernel variants of the loss, which depend on the dtype alone. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from apex._core.variant import Variant

_FOLDER = Path(__file__).parent
_THREADS = 256
# On an H100, 2 steps were 6% slower, since each warp first finds its utterance.
_STEPS_OF_A_WARP = 16

LATTICE = Variant.of(_FOLDER / "loss_lattice.cu", "PPPPPPPP q iiii", threads=256)


def scores(dtype: str) -> Variant:
    source = _FOLDER / "loss_scores.cu"
    return Variant.of(source, "PPPPPPP q iiiii", threads=_THREADS, T=dtype, BATCH=4)


def backward(dtype: str) -> Variant:
    source = _FOLDER / "loss_backward.cu"
    return Variant.of(source, "PPPPPPPPPP q iiiii", threads=_THREADS, T=dtype, BATCH=4)


def blocks_of_a_frame(steps: int) -> int:
    return min(-(-steps // (_THREADS // 32 * _STEPS_OF_A_WARP)), 65535)


def prebuilt(dtype: str) -> Iterator[Variant]:
    yield from (scores(dtype), LATTICE, backward(dtype))
