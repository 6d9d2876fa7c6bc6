"""SGD with momentum."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from torch import Tensor
from torch.optim.optimizer import required

import amp_C
from apex._optimizers import rules
from apex._optimizers.base import FusedOptimizer, Group, Part
from apex._optimizers.controls import Controls

__all__ = ["FusedSGD"]


class FusedSGD(FusedOptimizer):
    """The rule of `torch.optim.SGD`.

        g = g + weight_decay * p
        b = momentum * b + (1 - dampening) * g        (b = g in a parameter's first step)
        p = p - lr * (g + momentum * b if nesterov else b)

    `wd_after_momentum` adds the decay to the last line's direction instead. Gradients are first
    divided by the attribute `most_recent_scale`, which each step resets to 1.
    `materialize_master_grads` has no effect. `apex.optimizers` describes the other options.
    """

    _STATE = ("momentum_buffer",)
    _OPTIONS = (
        "wd_after_momentum",
        "materialize_master_grads",
        "most_recent_scale",
        "scale_set_by_backward",
    )
    _COUNTS_STEPS = False

    multi_tensor_sgd = staticmethod(amp_C.multi_tensor_sgd)

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
        *,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        for name, value in (("lr", lr), ("momentum", momentum), ("weight_decay", weight_decay)):
            if value is not required and value < 0:
                raise ValueError(f"{name} must not be negative, got {value}")
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                "nesterov needs a positive momentum and no dampening, "
                f"got momentum={momentum} and dampening={dampening}"
            )
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        self.most_recent_scale = 1.0
        self.scale_set_by_backward = False
        super().__init__(
            params,
            {
                "lr": lr,
                "momentum": momentum,
                "dampening": dampening,
                "weight_decay": weight_decay,
                "nesterov": nesterov,
            },
            set_grad_none=set_grad_none,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
        )

    def get_momentums(self, params: Iterable[Tensor]) -> tuple[list[Tensor], bool]:
        """The momentum buffers of `params`, and whether none of them existed before this call."""
        buffers, first_run = [], True
        for param in params:
            state = self.state.setdefault(param, {})
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = self._new_state(param, "momentum_buffer")
            else:
                first_run = False
            buffers.append(state["momentum_buffer"])
        return buffers, first_run

    def _restore(self, group: Group, states: Sequence[dict[str, Any]]) -> None:
        group.setdefault("nesterov", False)

    def _inspect(self, parts: Sequence[Part], controls: Controls) -> Controls:
        scale, self.most_recent_scale = self.most_recent_scale, 1.0
        self.scale_set_by_backward = False
        return controls._replace(scale=1 / scale)

    def _update(self, group: Group, parts: Sequence[Part], controls: Controls) -> None:
        numbers = [float(group[key]) for key in ("momentum", "dampening", "weight_decay")]
        for part in parts:
            switches = map(bool, (group["nesterov"], part.fresh, self.wd_after_momentum))
            rules.sgd(part.batch, controls, *numbers, *switches)
