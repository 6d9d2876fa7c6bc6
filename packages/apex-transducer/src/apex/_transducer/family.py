"""What the transducer family declares to core. Needs no PyTorch."""

from __future__ import annotations

from typing import Iterator

from apex._core.family import Family
from apex._core.variant import Variant
from apex._transducer.loss import plans as loss


def _prebuilt(arch: int) -> Iterator[Variant]:
    yield from loss.prebuilt("f32")
    yield from (loss.scores("f16"), loss.backward("f16"))


FAMILY = Family(
    name="transducer",
    prebuilt=_prebuilt,
    operators=("apex._transducer.loss.op:loss", "apex._transducer.joint.op:joint"),
)
