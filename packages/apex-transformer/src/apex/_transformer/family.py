"""What the transformer family declares to core. Needs no PyTorch."""

from __future__ import annotations

from typing import Iterator

from apex._core.family import Family
from apex._core.variant import ITEM_SIZES, Variant
from apex._transformer import plans
from apex._transformer.plans import Loss, Softmax

_VOCABULARY = 50257  # Any large one has the same forward and backward.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 90: 227, 100: 227}  # For a block; 99 on the others.


def _prebuilt(arch: int) -> Iterator[Variant]:
    for dtype in ITEM_SIZES:
        yield plans.loss_forward(Loss(dtype, _VOCABULARY)).variant
        yield plans.loss_backward(Loss(dtype, _VOCABULARY)).variant
    half = "bf16" if arch >= 80 else "f16"
    shared_bytes = _SHARED_KIB.get(arch, 99) * 1024
    yield from dict.fromkeys(
        plans.loss_in_place(Loss(half, classes), shared_bytes) for classes in (32000, 128256)
    )
    for source, target in ((half, half), (half, "f32"), ("f32", "f32")):
        yield plans.scale_gradient(source, target)
    for softmax in (
        *(Softmax(half, cols, causal=True) for cols in (1024, 2048, 4096, 8192)),
        *(Softmax(half, cols, masked=True) for cols in (512, 2048)),
    ):
        yield plans.softmax_forward(softmax).variant
        yield plans.softmax_backward(softmax).variant
    for table, angles in (("f32", True), ("f32", False), (half, False)):
        yield plans.rotary(half, table, angles, plans.vector_length(half))


FAMILY = Family(
    name="transformer",
    prebuilt=_prebuilt,
    operators=("apex._transformer.cross_entropy.op:cross_entropy",),
)
