"""What the optimizer family declares about itself. Needs no PyTorch."""

from __future__ import annotations

from typing import Iterator

from apex._core.family import Family
from apex._core.variant import Variant
from apex._optimizers import plans


def prebuilt(arch: int) -> Iterator[Variant]:
    for name in ("f32", "f16", "bf16"):
        yield plans.plan(plans.ADAM, (name, name, "f32", "f32")).variant
        yield plans.plan(plans.L2_NORMS, (name,)).variant
        yield plans.plan(plans.SCALE, (name, "f32")).variant
    for name in ("f16", "bf16"):
        yield plans.plan(plans.ADAM, (name, "f32", "f32", "f32", name), model="u").variant
        yield plans.plan(plans.SCALE, ("f32", name)).variant
    yield plans.plan(plans.ADAM, ("bf16", "bf16", "f32", "f32"), stochastic=True).variant
    yield plans.plan(plans.ADAM_16, ("bf16",) * 4).variant
    for spec in (plans.SGD, plans.LAMB_MOMENTS, plans.LAMB_WEIGHTS, plans.CLIP):
        yield plans.plan(spec, ("f32",) * len(spec.roles)).variant
    yield plans.plan(plans.CLIP, ("bf16",)).variant
    yield plans.finish_variant(plans.L2_NORMS)
    yield plans.finish_variant(plans.LAMB_MOMENTS)


FAMILY = Family(name="optimizers", prebuilt=prebuilt, self_test="apex._optimizers.self_test:run")
