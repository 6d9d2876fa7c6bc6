"""The `FP16_Optimizer` that goes with the old `FusedAdam`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._optimizers.layout import state_dtype
from apex._optimizers.legacy.wrapper import LossScalingWrapper

__all__ = ["FP16_Optimizer"]


class FP16_Optimizer(LossScalingWrapper):
    """Trains a 16-bit model through fp32 masters, with a static or a dynamic loss scale.

    Call `backward(loss)` in place of `loss.backward()`. The model's parameters are in `fp16_groups`
    and their masters in `fp32_groups`. `dynamic_loss_args` may have `init_scale`, `scale_factor`
    and `scale_window`. `apex.fp16_utils` has an unrelated class of this name, for any optimizer.
    """

    _MASTERS = "fp32_groups"

    def _make_masters(self) -> list[list[Tensor]]:
        self.fp32_groups = [
            [param.detach().to(state_dtype(param), copy=True) for param in params]
            for params in self.fp16_groups
        ]
        return self.fp32_groups

    def _step_lists(self) -> tuple[list[list[Any]], list[list[Tensor]]]:
        return [[param.grad for param in params] for params in self.fp16_groups], self.fp16_groups
