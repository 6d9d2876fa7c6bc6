"""Clipping inside the step, as `FusedAdam` and `FusedMuon` do it."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._optimizers.base import FusedOptimizer, Group, Part, gradient_norm
from apex._optimizers.controls import CLIP_EPS, Controls


class Clipping(FusedOptimizer):
    """The norm is that of all groups. A group's own `max_grad_norm` replaces the optimizer's."""

    _CLIPS = _NARROWS = True
    # Where captured graphs leave the norm. Eager steps then use it too, so it is never stale.
    _captured_norm: Tensor | None = None

    def __init__(self, *args: Any, max_grad_norm: float | None, **options: Any) -> None:
        self.max_grad_norm = _checked(max_grad_norm)
        self.grad_norm: Tensor | None = None
        super().__init__(*args, **options)

    def _adopt(self, group: Group) -> None:
        super()._adopt(group)
        self._limit(group)

    def _limit(self, group: Group) -> float:
        return float(_checked(group.get("max_grad_norm", self.max_grad_norm)) or 0)

    def _inspect(self, parts: Sequence[Part], controls: Controls) -> Controls:
        if not (parts and any(map(self._limit, self.param_groups))):
            self.grad_norm = self._captured_norm
            return controls
        norm = gradient_norm(parts, controls.scale)
        if self._captured_norm is not None and self._captured_norm.device == norm.device:
            norm = self._captured_norm.copy_(norm)
        elif norm.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured_norm = norm
        self.grad_norm = norm
        return controls._replace(norm=norm, clip_eps=CLIP_EPS)

    def _clipped(self, group: Group, controls: Controls) -> Controls:
        if controls.norm is None:
            return controls
        limit = self._limit(group)
        return controls._replace(norm=controls.norm if limit else None, max_norm=limit)


def _checked(limit: Any) -> Any:
    if limit is not None and not limit >= 0:
        raise ValueError(f"max_grad_norm must be positive, or None or 0 not to clip, got {limit}")
    return limit
