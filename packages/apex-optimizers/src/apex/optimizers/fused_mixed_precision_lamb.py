"""LAMB for mixed precision."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

import amp_C
from apex._optimizers.base import Closure, Part, gradient_norm
from apex._optimizers.controls import Controls
from apex._optimizers.lamb import Lamb
from apex._optimizers.layout import HALF_DTYPES

__all__ = ["FusedMixedPrecisionLamb"]


class FusedMixedPrecisionLamb(Lamb):
    """`FusedLAMB` with each group's `lr` and `step` on the device, for CUDA graphs.

    A `GradScaler` unscales inside the step. With or without one, a step whose gradients or their
    norm are not finite changes nothing. With `reduced_precision_dtype`, fp16 and bf16 parameters
    get master weights, as `apex.optimizers` describes.
    """

    _OPTIONS = (*Lamb._OPTIONS, "reduced_precision_dtype")

    multi_tensor_l2norm = staticmethod(amp_C.multi_tensor_l2norm_mp)
    multi_tensor_lamb = staticmethod(amp_C.multi_tensor_lamb_mp)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        if reduced_precision_dtype not in (None, torch.float32, *HALF_DTYPES):
            raise ValueError(
                "reduced_precision_dtype must be torch.float16, torch.bfloat16 or None, "
                f"got {reduced_precision_dtype!r}"
            )
        self.adam_w_mode = int(bool(adam_w_mode))
        self.use_nvlamb = use_nvlamb
        self.reduced_precision_dtype = reduced_precision_dtype
        super().__init__(
            params,
            {
                "lr": lr,
                "step": step,
                "bias_correction": bias_correction,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
                "grad_averaging": grad_averaging,
                "max_grad_norm": max_grad_norm,
            },
            amsgrad=amsgrad,
            set_grad_none=True,
            capturable=True,
            master_weights=reduced_precision_dtype is not None,
            stochastic_rounding=False,
        )

    @property
    def param_groups_full_precision(self) -> list[dict[str, list[Tensor | None]]]:
        """The master of each parameter, or None if there are none. An fp32 one is its own."""
        return self._master_groups()

    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns, if given."""
        return self._run(closure, grad_scaler)

    def _restore(self, group: dict[str, Any], states: Sequence[dict[str, Any]]) -> None:
        for state in states:  # This class shares no tensor with a checkpoint.
            state.update({k: v.clone() for k, v in state.items() if isinstance(v, Tensor)})

    def _inspect(self, parts: Sequence[Part], controls: Controls) -> Controls:
        if not parts:
            return controls
        norm = gradient_norm(parts, controls.scale)
        skip = norm.isfinite().logical_not_().int()
        if controls.skip is not None:
            skip |= controls.skip.to(skip.device).reshape(())
        return controls._replace(norm=norm, skip=skip)
