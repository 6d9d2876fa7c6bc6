"""SGD with momentum."""

from __future__ import annotations

from itertools import repeat
from typing import Any, Iterable, Sequence

from torch import Tensor
from torch.optim.optimizer import required

import amp_C
from apex._core.compat.optimizers import local
from apex._optimizers import rules
from apex._optimizers.base import FusedOptimizer, Group, Marks, Part
from apex._optimizers.controls import Controls
from apex._optimizers.storage import Bits, is_zero

__all__ = ["FusedSGD"]


class FusedSGD(FusedOptimizer):
    """The rule of `torch.optim.SGD`.

        g = g + weight_decay * p
        b = momentum * b + (1 - dampening) * g        (b = g in its first step with momentum)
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
        # The parameters whose buffers exist, but have had no step with momentum.
        self._unused: set[Tensor] = set()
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._unused = {
            param
            for group in self.param_groups
            for param in group["params"]
            if _is_unused(self.state.get(param, {}).get("momentum_buffer"), group)
        }

    def _new_state(self, param: Tensor, key: str, bits: Bits = 32) -> Tensor:
        new = super()._new_state(param, key, bits)
        return new.neg_() if key == "momentum_buffer" else new

    def _prime(self, group: Group) -> None:
        super()._prime(group)
        self._unused.update(param for param in group["params"] if param in self.state)

    def _split(self, group: Group, params: Sequence[Tensor], states: Sequence[Any]) -> Marks:
        marks = super()._split(group, params, states)
        if not (self._unused and group["momentum"]):
            return marks
        return [(p in self._unused, half) for p, half in zip(params, marks or repeat(False))]

    def _restore(self, group: Group, states: Sequence[dict[str, Any]]) -> None:
        group.setdefault("nesterov", False)

    def _inspect(self, parts: Sequence[Part], controls: Controls) -> Controls:
        scale, self.most_recent_scale = self.most_recent_scale, 1.0
        self.scale_set_by_backward = False
        return controls._replace(scale=1 / scale)

    def _update(self, group: Group, parts: Sequence[Part], controls: Controls) -> None:
        momentum, decay = float(group["momentum"]), float(group["weight_decay"])
        for part in parts:
            first = part.fresh or (momentum and part.params[0] in self._unused)
            if first and momentum:
                self._unused.difference_update(part.params)
            elif first:
                self._unused.update(part.params)
            # An older buffer is added to, not overwritten: the caller may have filled it since.
            dampening = 0.0 if first else float(group["dampening"])
            switches = map(bool, (group["nesterov"], part.fresh, self.wd_after_momentum))
            rules.sgd(part.batch, controls, momentum, dampening, decay, *switches)


def _is_unused(buffer: Any, group: Group) -> bool:
    """A buffer is made of negative zeros, by which a checkpoint shows that it has had no step."""
    if not isinstance(buffer, Tensor):
        return False
    return is_zero(buffer) and (not group["momentum"] or is_zero(1 / local(buffer) > 0))
