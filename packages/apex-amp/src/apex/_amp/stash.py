"""What amp keeps for one optimizer: gradients set aside during backward, and pending skips."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._amp import multi_tensor
from apex._amp.masters import MasterWeights
from apex._amp.options import HALF_DTYPES
from apex._amp.scaler import Check, LossScaler, read_checks
from apex._core.compat.tensors import is_view


class Stash:
    """An optimizer's `_amp_stash`."""

    def __init__(self, optimizer: Any, weights: MasterWeights | None) -> None:
        self.optimizer, self.weights = optimizer, weights
        self.lazy_init_called = False
        # True from `set_aside` to `unscale`, which `delay_unscale` stretches over several blocks.
        self.params_have_scaled_gradients = False
        self.scale: float | Tensor | None = None
        self._held: list[tuple[Tensor, Tensor]] = []
        self._unmastered: list[Tensor] = []
        self._checks: list[Check] = []

    def lazy_init(self) -> None:
        self.lazy_init_called = True
        if self.weights is not None:
            self.weights.refresh()

    def set_aside(self, claimed: set[int] | None = None) -> None:
        """Put away the gradients held so far, so that only new ones are unscaled.

        `claimed` has the ids of the parameters that another optimizer sees to, and gains ours.
        """
        if self.params_have_scaled_gradients:
            return
        self.lazy_init()
        params = self._params() if self.weights is None else self.weights.plain
        if claimed is not None:
            params = [param for param in params if id(param) not in claimed]
            claimed.update(map(id, params))
        self._unmastered = params
        if self.weights is not None:
            self.weights.agree_across_ranks()
            self.weights.follow_cleared_grads()
            multi_tensor.zero_grads(self.weights.halves, set_to_none=True)
            params = params + self.weights.masters
        self._held, views = [], []
        for param in params:
            grad = param.grad
            if grad is None:
                continue
            if is_view(grad):  # Of a flat buffer, which backward will write to again.
                views.append(param)
                grad = grad.detach().clone()
            else:
                param.grad = None
            self._held.append((param, grad))
        multi_tensor.zero_grads(views, set_to_none=False)
        self.params_have_scaled_gradients = True

    def unscale(self, scaler: LossScaler) -> None:
        """Leave each gradient as what was held, plus what is new divided by the scale."""
        if not self.params_have_scaled_gradients:
            self.lazy_init()
            self._unmastered = self._params() if self.weights is None else self.weights.plain
        params = self._unmastered
        if self.weights is not None:
            self.weights.take_grads()
            params = params + self.weights.masters
        scale = scaler._current_scale() if self.scale is None else self.scale
        scaler._note(multi_tensor.unscale_grads(params, scale))
        targets, terms = [], []
        for param, held in self._held:
            new = param.grad
            if new is None:
                param.grad = held
            elif new.is_sparse or held.is_sparse:  # A dense term must come first.
                param.grad = held + new if new.is_sparse else new + held
            else:
                targets.append(new)
                terms.append(held)
        multi_tensor.add(targets, terms)
        self._end_backward()

    @torch.no_grad()
    def put_back(self) -> None:
        """Undo `set_aside`, and drop whatever a failed backward left."""
        held = dict(self._held)
        masters = [] if self.weights is None else self.weights.masters + self.weights.halves
        for param in self._unmastered + masters:
            if param in held and param.grad is not None and is_view(param.grad):
                param.grad.copy_(held[param])
            else:
                param.grad = held.get(param)
        self._end_backward()

    def _end_backward(self) -> None:
        self.forget()
        if self.weights is not None:
            self.weights.note_grads()

    def forget(self) -> None:
        self._held, self.scale, self.params_have_scaled_gradients = [], None, False

    def expect(self, check: Check) -> None:
        """Skip the next step if `check` turns out to be an overflow."""
        self._checks = [old for old in self._checks if old.overflow is not False] + [check]

    def take_overflow(self) -> Check | None:
        """The last overflow since this was last asked."""
        read_checks()
        checks, self._checks = self._checks, []
        return next((check for check in reversed(checks) if check.overflow), None)

    @property
    def already_patched(self) -> bool:
        """Whether the next step will be skipped."""
        read_checks()
        return any(check.overflow for check in self._checks)

    @already_patched.setter
    def already_patched(self, value: bool) -> None:
        if not value:
            self._checks = []
        elif not self.already_patched:
            raise ValueError("already_patched can only be set to False, which cancels a skip")

    @property
    def all_fp16_params(self) -> list[Tensor]:
        if self.weights is not None:
            return self.weights.halves
        return [param for param in self._params() if param.dtype in HALF_DTYPES]

    @property
    def all_fp32_params(self) -> list[Tensor]:
        return [param for param in self._params() if param.dtype not in HALF_DTYPES]

    def __getattr__(self, name: str) -> Any:
        """The lists that exist only with master weights."""
        weights = vars(self).get("weights")
        if weights is None or name not in _MASTER_LISTS:
            raise AttributeError(f"this optimizer's _amp_stash has no attribute {name!r}")
        self.lazy_init()
        return getattr(weights, _MASTER_LISTS[name])

    def _params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]


_MASTER_LISTS = {
    "all_fp32_from_fp16_params": "masters",
    "all_fp32_from_fp32_params": "plain",
    "fp16_groups": "half_groups",
    "fp32_from_fp16_groups": "master_groups",
    "fp32_from_fp32_groups": "plain_groups",
}
