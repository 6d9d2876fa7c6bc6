"""The class that `apex.optimizers.FusedAdam` was until August 2019."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._optimizers import groups
from apex._optimizers.controls import Controls
from apex._optimizers.legacy import adam
from apex._optimizers.statements import Moments

__all__ = ["FusedAdam", "update"]


class FusedAdam(torch.optim.Optimizer):
    """Adam with decoupled decay, whose bias correction is part of the rate.

        a = lr * sqrt(1 - beta2^step) / (1 - beta1^step)
        p = p - a * (m / (sqrt(v) + eps) + weight_decay * p)

    It agrees with `apex.optimizers.FusedAdam` where `bias_correction` is off, but counts steps for
    each parameter, and clips each group to its `max_grad_norm`, if that is positive.
    `eps_inside_sqrt` divides by sqrt(v + eps). `use_mt` and `amp_scale_adjustment` have no effect.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam has no AMSGrad variant; pass amsgrad=False")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults.update(weight_decay=weight_decay, max_grad_norm=max_grad_norm)
        super().__init__(params, defaults)
        self.eps_mode = 0 if eps_inside_sqrt else 1

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            group = {**self.defaults, **param_group}
            groups.check_types(group, self.defaults)
            groups.check_values(group, self.defaults)
            groups.check_options(self, group)
        super().add_param_group(param_group)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        grads: Any = None,
        output_params: Any = None,
        scale: float = 1.0,
        grad_norms: Any = None,
    ) -> Any:
        """Update from `grads`, or else `.grad`, divided by `scale`.

        `output_params` receive the new weights, rounded. Both are a list for each group, or one
        flat list for the only group. `grad_norms` has each group's norm, before unscaling.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        compat.outside_compiler(adam.step)(self, grads, output_params, scale, grad_norms)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        adam.load(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "eps_mode": self.eps_mode}


def update(
    lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    grad_scale: float | Tensor,
    step: int,
    eps_mode: int,
    bias_correction: int,
    decay: float,
) -> None:
    """The class's rule, on lists of g, p, m, v and perhaps outputs. `fused_adam_cuda` calls it."""
    if eps_mode not in (0, 1) or (bias_correction and step < 1):
        raise RuntimeError(f"mode must be 0 or 1, and step positive, got {eps_mode} and {step}")
    moments = Moments(beta1, beta2, True, eps, decay, True, bool(bias_correction))
    adam.apply(adam.batch_of(lists), Controls(lr, step, 1 / grad_scale), moments, eps_mode)
