"""The kernel's variants, which depend on the dtype of the copy alone. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from apex._core.variant import Variant

_THREADS, _VEC = 256, 4
TILE = _THREADS * _VEC


def variant(dtype: str) -> Variant:
    source = Path(__file__).with_name("adam_swa.cu")
    return Variant.of(source, "PPPP ffffffffff", threads=_THREADS, T=dtype, VEC=_VEC)


def prebuilt(arch: int) -> Iterator[Variant]:
    yield variant("bf16")
