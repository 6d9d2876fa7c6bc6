"""The kernels that stand around PyTorch's attention. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from apex._core import range_plans
from apex._core.variant import Variant

CLEAR_TAIL = Variant.of(Path(__file__).with_name("clear_tail.cu"), "PP qq", threads=512)
CLEAR_BLOCKS = 256
SINK_THREADS, SINK_LANES = 256, 8


def sinks(backward: bool, dtype: str) -> Variant:
    source = Path(__file__).with_name("sinks_backward.cu" if backward else "sinks_forward.cu")
    parameters = "PPPPP qqq ii qq" if backward else "PPP qqq ii"
    return Variant.of(source, parameters, threads=SINK_THREADS, T=dtype, LANES=SINK_LANES)


def prebuilt(arch: int) -> Iterator[Variant]:
    yield from (CLEAR_TAIL, range_plans.VARIANTS["i32"])
