"""The kernel variants of rotary embedding. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from apex._core.variant import Variant
from apex._transformer.rows import cached, vector_length

HEADS = 2  # A thread takes so many, which share its sines.


@cached
def variant(dtype: str, table: str, angles: bool, vector: int) -> Variant:
    source, parameters = Path(__file__).with_name("rotary.cu"), "PPPPPPP 4q 4q Qq IIII iii"
    return Variant.of(
        source,
        parameters,
        threads=256,
        T=dtype,
        TABLE=table,
        ANGLES=angles,
        VEC=vector,
        HEADS=HEADS,
    )


def prebuilt(half: str) -> Iterator[Variant]:
    for table, angles in (("f32", True), ("f32", False), (half, False)):
        yield variant(half, table, angles, vector_length(half))
