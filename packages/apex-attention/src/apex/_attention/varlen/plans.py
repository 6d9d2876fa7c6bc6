"""The kernels that stand around PyTorch's attention. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from apex._core import range_plans
from apex._core.variant import Variant

CLEAR_TAIL = Variant.of(Path(__file__).with_name("clear_tail.cu"), "PP qq", threads=512)
CLEAR_BLOCKS = 256


def prebuilt(arch: int) -> Iterator[Variant]:
    yield from (CLEAR_TAIL, range_plans.VARIANTS["i32"])
