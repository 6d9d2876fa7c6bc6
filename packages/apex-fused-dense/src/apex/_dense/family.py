"""What the dense family declares to core. Needs no PyTorch."""

from __future__ import annotations

from typing import Iterator

from apex._core.family import Family, Guards
from apex._core.variant import ITEM_SIZES, Variant
from apex._dense import plans
from apex._dense.settings import GELU_TANH, NONE, RELU


def _prebuilt(arch: int) -> Iterator[Variant]:
    for dtype, size in ITEM_SIZES.items():
        vec = 16 // size
        yield plans.activation_forward(dtype, vec, GELU_TANH).variant
        for activation in (NONE, RELU, GELU_TANH):
            yield plans.activation_backward(dtype, vec, activation).variant
        yield plans.gate_forward(dtype, vec).variant
        yield plans.gate_backward(dtype, vec).variant
        yield plans.bias_gradient(dtype)
        if size == 2:
            yield plans.cast_parameters(dtype)


FAMILY = Family(
    name="fused-dense",
    # The GELU and bias-gradient epilogues. An older library accepts their attributes too.
    guards=Guards(cublaslt_toolkit="11.4", cublaslt_library="11.6"),
    prebuilt=_prebuilt,
    self_test="apex._dense.self_test:run",
    swaps="apex._dense.swaps:choose",
)
