"""What the transformer family declares to core. Needs no PyTorch."""

from __future__ import annotations

from typing import Iterator

from apex._core import archs, range_plans
from apex._core.family import Family
from apex._core.variant import Variant
from apex._transformer.cross_entropy import plans as cross_entropy
from apex._transformer.linear_cross_entropy import plans as linear_cross_entropy
from apex._transformer.rotary import plans as rotary
from apex._transformer.softmax import plans as softmax

_OPERATORS = ("cross_entropy", "linear_cross_entropy", "softmax", "rotary", "rotary_qk")


def _prebuilt(arch: int) -> Iterator[Variant]:
    half = "bf16" if arch >= 80 else "f16"
    yield range_plans.VARIANTS["i64"]
    yield from cross_entropy.prebuilt()
    yield from linear_cross_entropy.prebuilt(half, archs.shared_bytes(arch))
    yield from softmax.prebuilt(half)
    yield from rotary.prebuilt(half)


FAMILY = Family(
    name="transformer",
    prebuilt=_prebuilt,
    operators=tuple(f"apex._transformer.{name}.op:{name}" for name in _OPERATORS),
)
