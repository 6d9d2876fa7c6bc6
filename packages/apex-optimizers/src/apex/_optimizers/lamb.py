"""The step that both LAMB classes take."""

from __future__ import annotations

from typing import ClassVar, Sequence

from apex._optimizers import rules
from apex._optimizers.base import FusedOptimizer, Group, Part, gradient_norm
from apex._optimizers.controls import Controls
from apex._optimizers.statements import Moments


class Lamb(FusedOptimizer):
    _STATE = ("exp_avg", "exp_avg_sq")
    _OPTIONS: ClassVar[tuple[str, ...]] = ("adam_w_mode", "use_nvlamb")
    _CLIPS = True

    adam_w_mode: int
    use_nvlamb: bool

    def _inspect(self, parts: Sequence[Part], controls: Controls) -> Controls:
        if parts and any(_limit(group) > 0 for group in self.param_groups):
            return controls._replace(norm=gradient_norm(parts, controls.scale))
        return controls

    def _update(self, group: Group, parts: Sequence[Part], controls: Controls) -> None:
        limit = _limit(group)
        controls = controls._replace(norm=controls.norm if limit > 0 else None, max_norm=limit)
        moments = Moments.of(group, bool(self.adam_w_mode))
        for part in parts:
            rules.lamb(part.batch, part.counted(controls), moments, bool(self.use_nvlamb))


def _limit(group: Group) -> float:
    return float(group["max_grad_norm"] or 0)
