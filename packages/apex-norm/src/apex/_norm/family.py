"""What the norm family declares to core. Needs no PyTorch."""

from __future__ import annotations

from typing import Iterator

from apex._core.family import Family
from apex._core.variant import ITEM_SIZES, Variant
from apex._norm.group_norm import plans as group_plans
from apex._norm.row_norm import plans
from apex._norm.row_norm.plans import BackwardProblem, ForwardProblem, Problem

_HALVES = ("bf16", "f16")


def _both_ways(cols: int, x: str, y: str, *, centered: bool) -> Iterator[Problem]:
    """With parameters of the input's dtype."""
    bias = x if centered else None
    yield ForwardProblem(cols, centered, x, y, x, bias)
    yield BackwardProblem(cols, centered, x, y, x, x, x, bias)


def _problems() -> Iterator[Problem]:
    yield from _both_ways(768, "f32", "f32", centered=True)  # The doctor's example.
    for dtype in _HALVES:
        for cols, centered in ((768, True), (1024, True), (4096, False)):
            yield from _both_ways(cols, dtype, dtype, centered=centered)
        # GPT-2 under autocast: fp32 weights and residual stream, 16-bit branches.
        yield from _both_ways(768, "f32", dtype, centered=True)
    for cols in (1024, 2048):
        yield from _both_ways(cols, "bf16", "bf16", centered=False)
    yield ForwardProblem(768, True, "bf16", "bf16", "f32", "f32", residual="f32", total="f32")
    for dtotal in ("f32", None):  # The last layer's sum goes nowhere.
        yield BackwardProblem(768, True, "f32", "bf16", "bf16", "f32", "f32", "f32", dtotal, "f32")


def _prebuilt(arch: int) -> Iterator[Variant]:
    chip = plans.Chip.of(arch)
    for problem in _problems():
        yield from plans.plan(problem, chip).variants
    for dtype in ITEM_SIZES:
        yield plans.parameter_grads_variant(dtype, dtype)
    for dtype in _HALVES:
        for backward in (False, True):
            vec = group_plans.vector(320, dtype, dtype)
            yield group_plans.variant(backward, vec, dtype, dtype, dtype)


FAMILY = Family(
    name="norm",
    prebuilt=_prebuilt,
    operators=(
        "apex._norm.row_norm.op:layer_norm",
        "apex._norm.row_norm.op:rms_norm",
        "apex._norm.branch.op:branch",
        "apex._norm.group_norm.op:group_norm",
    ),
)
