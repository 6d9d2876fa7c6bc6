"""The scalars that every multi-tensor operation takes. `kernels/controls.cuh` is their twin."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

# What PyTorch's `clip_grad_norm_` adds to the norm.
CLIP_EPS = 1e-6


class Controls(NamedTuple):
    """A tensor here has one element, and is read on its device, without a host sync."""

    lr: float | Tensor = 0.0
    step: int | Tensor = 1
    # Multiplies gradients, or the input.
    scale: float | Tensor = 1.0
    # If given, scaled gradients are multiplied by min(1, max_norm / (norm + clip_eps)).
    norm: Tensor | None = None
    max_norm: float = 0.0
    clip_eps: float = 0.0
    # If it is not zero, an update rule writes nothing.
    skip: Tensor | None = None
    # An int32 that is set to 1 when a non-finite value is met.
    flag: Tensor | None = None
    # If given, bf16 weights are rounded stochastically.
    seed: int | None = None

    def for_group(self, lr: float | Tensor, step: int | Tensor, seed: int | None) -> Controls:
        return Controls(lr, step, *self[2:8], seed)
