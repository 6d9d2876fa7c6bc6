"""Loss scales for loops that unscale and skip steps themselves."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from apex.fp16_utils.fp16util import to_python_float as to_python_float


class _Scaler:
    cur_scale: float

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def scale_gradient(
        self, module: Any, grad_in: Sequence[Tensor | None], grad_out: Any
    ) -> tuple[Tensor | None, ...]:
        """A backward hook that multiplies by the scale."""
        return tuple(None if grad is None else grad * self.loss_scale for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss * float(self.loss_scale)).backward(retain_graph=retain_graph)


class LossScaler(_Scaler):
    """A fixed scale, which never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """The scale stays as it is."""


class DynamicLossScaler(_Scaler):
    """Falls at each overflow, down to 1, and rises after every `scale_window` steps without one."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        self.cur_scale = init_scale
        self.scale_factor = scale_factor
        self.scale_window = scale_window
        self.cur_iter = 0
        self.last_overflow_iter = -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        """Whether a gradient has an inf or a NaN."""
        grads = [param.grad for param in params if param.grad is not None]
        values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        finite = [value.isfinite().all().to(values[0].device) for value in values]
        return bool(finite) and not torch.stack(finite).all().item()

    def update_scale(self, overflow: bool) -> None:
        if overflow:
            self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
            self.last_overflow_iter = self.cur_iter
        elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1
