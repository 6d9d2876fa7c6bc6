"""What the norm family declares to core. Needs no PyTorch."""

from __future__ import annotations

import itertools
from typing import Iterator

from apex._core.family import Family
from apex._core.variant import ITEM_SIZES, Variant
from apex._norm.group_norm import plans as group_plans
from apex._norm.row_norm import plans
from apex._norm.row_norm.plans import BackwardProblem, ForwardProblem, Problem


def _both_ways(cols: int, centered: bool, x: str, y: str) -> Iterator[Problem]:
    """With parameters of the input's dtype."""
    bias = x if centered else None
    yield ForwardProblem(cols, centered, x, y, x, bias)
    yield BackwardProblem(cols, centered, x, y, x, x, x, bias)


def _problems() -> Iterator[Problem]:
    for centered, cols, dtype in itertools.product((True, False), (768, 1024, 4096), ITEM_SIZES):
        if dtype != "f32" or cols < 4096:
            yield from _both_ways(cols, centered, dtype, dtype)
    # GPT-2 under autocast: fp32 weights and residual stream, 16-bit branches.
    for cols, dtype in ((768, "bf16"), (768, "f16"), (1024, "bf16")):
        yield from _both_ways(cols, True, "f32", dtype)
    yield ForwardProblem(768, True, "bf16", "bf16", "f32", "f32", residual="f32", total="f32")
    for dtotal in ("f32", None):  # The last layer's sum goes nowhere.
        yield BackwardProblem(768, True, "f32", "bf16", "bf16", "f32", "f32", "f32", dtotal, "f32")


def _prebuilt(arch: int) -> Iterator[Variant]:
    chip = plans.Chip.of(arch)
    for problem in _problems():
        yield from plans.plan(problem, chip).variants
    for dtype in ITEM_SIZES:
        yield plans.parameter_grads_variant(dtype, dtype)
        for backward in (False, True):
            vec = group_plans.vector(320, dtype, dtype)
            yield group_plans.variant(backward, vec, dtype, dtype, dtype)


FAMILY = Family(
    name="norm",
    prebuilt=_prebuilt,
    operators=(
        "apex._norm.row_norm.op:layer_norm",
        "apex._norm.row_norm.op:rms_norm",
        "apex._norm.group_norm.op:group_norm",
    ),
    swaps="apex._norm.swaps:choose",
)
