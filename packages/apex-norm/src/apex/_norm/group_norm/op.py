"""Declares GroupNorm, whose kernels take channels-last tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._core.checks import refuse
from apex._core.declare import Operator
from apex._norm.checks import check_parameters
from apex._norm.group_norm import launch, reference


class Options(NamedTuple):
    groups: int
    eps: float
    silu: bool
    dtype: torch.dtype | None = None  # Of y. None means that of x.


def wants_silu(act: str | None) -> bool:
    if not act:
        return False
    if not isinstance(act, str) or act.lower() not in ("silu", "swish"):
        raise ValueError(f"act must be 'silu', 'swish' or None, got {act!r}")
    return True


def check(options: Options, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Options:
    groups = options.groups
    if x.dim() < 2 or groups < 1 or x.shape[1] % groups or not x.is_floating_point():
        wanted = f"[samples, channels, ...] whose channels divide into {groups} groups"
        refuse("input", f"a floating-point tensor of {wanted}", x)
    check_parameters(x, weight, bias, (x.shape[1],), options.eps)
    return Options(groups, options.eps, options.silu, options.dtype or x.dtype)


def examples(sample: Any) -> list[tuple[Any, ...]]:
    images, sequences = sample(2, 3, 3, 16).movedim(-1, 1), sample(2, 5, 16).movedim(-1, 1)
    return [
        (Options(2, 1e-5, silu=True), images, sample(16), sample(16)),
        (Options(4, 0.1, silu=False), sequences, None, None),
    ]


# Its extra is the mean and rstd of each group, as [samples, groups, 2].
group_norm = Operator(
    "group_norm",
    Options,
    inputs="x weight bias",
    results="y",
    check=check,
    reference=reference.forward,
    extras=reference.extras,
    forward=launch.Forward,
    backward=launch.Backward,
    reference_backward=reference.backward,
    examples=examples,
)
