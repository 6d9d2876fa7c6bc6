"""Lion."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from torch import Tensor

from apex._optimizers import rules
from apex._optimizers.base import FusedOptimizer, Group, Part
from apex._optimizers.controls import Controls

__all__ = ["FusedLion"]


class FusedLion(FusedOptimizer):
    """Steps of one size, with half of Adam's state. Apex does not have it.

        p = p - lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m = beta2 * m + (1 - beta2) * g

    `apex.optimizers` describes the other options.
    """

    _STATE = ("exp_avg",)
    _COUNTS_STEPS = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        set_grad_none: bool = True,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params,
            {"lr": lr, "betas": betas, "weight_decay": weight_decay},
            set_grad_none=set_grad_none,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
        )

    def _restore(self, group: Group, states: Sequence[dict[str, Any]]) -> None:
        if any("exp_avg_sq" in entries for entries in (group, *states)):
            raise ValueError("state_dict must not have 'exp_avg_sq'; it is another optimizer's")

    def _update(self, group: Group, parts: Sequence[Part], controls: Controls) -> None:
        beta1, beta2 = map(float, group["betas"])
        for part in parts:
            rules.LION(part.batch, controls, beta1, beta2, float(group["weight_decay"]))
