"""What the linear attention family declares to core. Needs no PyTorch."""

from __future__ import annotations

from typing import Iterator

from apex._core.family import Family
from apex._core.variant import Variant
from apex._linear_attention.conv import plans as conv


def _prebuilt(arch: int) -> Iterator[Variant]:
    """The doctor's. The others depend on a model's dtypes and widths, and compile on first use."""
    yield conv.forward("f32", "f32", 8, 4, True).variant
    yield conv.backward("f32", "f32", 8, 4, True, True).variant


FAMILY = Family(
    name="linear-attention",
    prebuilt=_prebuilt,
    operators=(
        "apex._linear_attention.conv.op:causal_conv",
        "apex._linear_attention.gates.op:gates",
        "apex._linear_attention.gated_norm.op:gated_norm",
        "apex._linear_attention.delta.op:delta_rule",
    ),
)
