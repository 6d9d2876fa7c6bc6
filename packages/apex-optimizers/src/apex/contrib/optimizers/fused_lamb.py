"""LAMB, as it was before `use_nvlamb`."""

from __future__ import annotations

from typing import Any, Iterable

from apex import optimizers

__all__ = ["FusedLAMB"]


class FusedLAMB(optimizers.FusedLAMB):
    """`apex.optimizers.FusedLAMB`, with fewer options."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
    ) -> None:
        rule = (lr, bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode, grad_averaging)
        super().__init__(params, *rule, set_grad_none, max_grad_norm)
