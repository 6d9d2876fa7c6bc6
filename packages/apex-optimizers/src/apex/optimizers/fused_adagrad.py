"""Adagrad."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from torch import Tensor

import amp_C
from apex._optimizers import rules
from apex._optimizers.base import FusedOptimizer, Group, Part
from apex._optimizers.controls import Controls

__all__ = ["FusedAdagrad"]


class FusedAdagrad(FusedOptimizer):
    """Steps that shrink with each element's sum of squared gradients.

        g = g + weight_decay * p
        sum = sum + g^2
        p = p - lr * g / (sqrt(sum) + eps)

    `adagrad_w_mode` adds the decay to the last line's direction instead. `apex.optimizers`
    describes the other options.
    """

    _STATE = ("sum",)
    _OPTIONS = ("adagrad_w_mode",)
    _COUNTS_STEPS = False

    multi_tensor_adagrad = staticmethod(amp_C.multi_tensor_adagrad)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        *,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        self.adagrad_w_mode = int(bool(adagrad_w_mode))
        super().__init__(
            params,
            {"lr": lr, "eps": eps, "weight_decay": weight_decay},
            set_grad_none=set_grad_none,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
        )

    def _update(self, group: Group, parts: Sequence[Part], controls: Controls) -> None:
        eps, decay = float(group["eps"]), float(group["weight_decay"])
        for part in parts:
            rules.ADAGRAD(part.batch, controls, eps, decay, bool(self.adagrad_w_mode))
