"""LAMB."""

from __future__ import annotations

from typing import Any, Iterable

from torch import Tensor

import amp_C
from apex._optimizers.lamb import Lamb

__all__ = ["FusedLAMB"]


class FusedLAMB(Lamb):
    """Adam's direction u, scaled for each tensor to the size of its weights.

        p = p - lr * (|p| / |u|) * u

    The ratio is 1 where a norm is 0, and in groups without weight decay unless `use_nvlamb`.
    Without `grad_averaging`, m adds g in place of (1 - beta1) * g.

    If the norm of the gradients of all groups exceeds a group's `max_grad_norm`, that group's are
    scaled down by the ratio. This is on by default; None or 0 turns it off. `.grad` is left as it
    is. `apex.optimizers` describes the other options.
    """

    multi_tensor_l2norm = staticmethod(amp_C.multi_tensor_l2norm)
    multi_tensor_lamb = staticmethod(amp_C.multi_tensor_lamb)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        *,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        self.adam_w_mode = int(bool(adam_w_mode))
        self.use_nvlamb = use_nvlamb
        super().__init__(
            params,
            {
                "lr": lr,
                "bias_correction": bias_correction,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
                "grad_averaging": grad_averaging,
                "max_grad_norm": max_grad_norm,
            },
            amsgrad=amsgrad,
            set_grad_none=set_grad_none,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
        )
