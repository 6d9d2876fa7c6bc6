"""What the norm family declares to core. Needs no PyTorch."""

from __future__ import annotations

import itertools
from typing import Iterator

from apex._core.family import Family
from apex._core.variant import ITEM_SIZES, Variant
from apex._norm import plans
from apex._norm.plans import Backward, Forward


def _problems() -> Iterator[Forward | Backward]:
    for centered, cols, dtype in itertools.product((True, False), (768, 1024, 4096), ITEM_SIZES):
        bias = dtype if centered else None
        yield Forward(cols, centered, dtype, dtype, dtype, bias)
        yield Backward(cols, centered, dtype, dtype, dtype, dtype, dtype, bias)
    # GPT-2 under bf16 autocast: fp32 weights and residual stream, bf16 branches.
    forward = Forward(768, True, "f32", "bf16", "f32", "f32")
    backward = Backward(768, True, "f32", "bf16", "f32", "f32", "f32", "f32")
    yield from (forward, backward)
    yield forward._replace(x="bf16", residual="f32", stream="f32")
    for dstream in ("f32", None):  # The last layer's stream goes nowhere.
        yield backward._replace(dx="bf16", dresidual="f32", dstream=dstream)


def _prebuilt(arch: int) -> Iterator[Variant]:
    chip = plans.Chip.of(arch)
    for problem in _problems():
        if isinstance(problem, Forward):
            yield from plans.forward_plan(problem, chip).variants
        else:
            yield from plans.backward_plan(problem, chip).variants
    for dtype in ITEM_SIZES:
        yield plans.parameter_grads_variant(dtype, dtype)


FAMILY = Family(
    name="norm",
    prebuilt=_prebuilt,
    self_test="apex._norm.self_test:run",
    swaps="apex._norm.swaps:choose",
)
