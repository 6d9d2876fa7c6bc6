"""The rule of `apex.contrib.optimizers.FusedAdam`, as functions that work in place."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

import apex._fused_adam_cuda  # noqa: F401 (its import checks the family's guards)
from apex.contrib.optimizers.fused_adam import update

__all__ = ["adam", "adam_mt"]


def adam(
    p: Tensor,
    p_copy: Tensor,
    m: Tensor,
    v: Tensor,
    g: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    grad_scale: float,
    step: int,
    mode: int,
    bias_correction: int,
    decay: float,
) -> None:
    """Update `p`, `m` and `v` from `g / grad_scale`. `p_copy`, unless empty, gets `p` rounded.

    Mode 1 divides by sqrt(v) + eps, and mode 0 by sqrt(v + eps).
    """
    copies = [[p_copy]] if p_copy.numel() and p_copy.data_ptr() != p.data_ptr() else []
    numbers = (lr, beta1, beta2, eps, grad_scale, step, mode, bias_correction, decay)
    update([[g], [p], [m], [v], *copies], *numbers)


def adam_mt(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    grad_scale: float,
    step: int,
    mode: int,
    bias_correction: int,
    decay: float,
) -> None:
    """`adam` for the lists `[p, m, v, g]` or `[p, m, v, g, p_copy]`. It ignores the flag."""
    if len(tensor_lists) not in (4, 5):
        raise RuntimeError(
            f"tensor_lists must be [p, m, v, g] or [p, m, v, g, p_copy], got {len(tensor_lists)}"
        )
    p, m, v, g, *copies = tensor_lists
    numbers = (lr, beta1, beta2, eps, grad_scale, step, mode, bias_correction, decay)
    update([g, p, m, v, *copies], *numbers)
