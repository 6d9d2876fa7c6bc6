"""SGD for the `FP16_Optimizer` of this package."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch.optim.optimizer import required

from apex import optimizers
from apex._optimizers import rules
from apex._optimizers.controls import Controls
from apex._optimizers.engine import Batch
from apex._optimizers.legacy.arguments import rows_by_group

__all__ = ["FusedSGD"]

_NAMES = ("grads", "params", "momentum_buffer", "output_params")


class FusedSGD(optimizers.FusedSGD):
    """`apex.optimizers.FusedSGD`, with the `step` of this package's `FusedAdam`."""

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
    ) -> None:
        rule = (lr, momentum, dampening, weight_decay, nesterov, wd_after_momentum)
        super().__init__(params, *rule, materialize_master_grads)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        grads: Any = None,
        output_params: Any = None,
        scale: float = 1.0,
        grad_norms: Any = None,
    ) -> Any:
        """Update from `grads` divided by `scale`, and write the result to `output_params` too."""
        if grads is None or output_params is None or hasattr(self, "_amp_stash"):
            raise RuntimeError(
                "this FusedSGD needs grads and output_params, and does not go with amp; wrap it in "
                "apex.contrib.optimizers.FP16_Optimizer, or use apex.optimizers.FusedSGD"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work: list[tuple[Any, ...]] = []
        buffers, unused = {}, set(self._unused)
        by_group = rows_by_group(self.param_groups, grads, output_params)
        for group, rows in zip(self.param_groups, by_group):
            momentum, decay = float(group["momentum"]), float(group["weight_decay"])
            lots: dict[tuple[bool, bool], list[list[Any]]] = {}
            for grad, param, output in rows:
                old = self.state.get(param, {}).get(_NAMES[2])
                buffers[param] = self._new_state(param, _NAMES[2]) if old is None else old
                tensors = [grad, param, buffers[param], *([] if output is None else [output])]
                first = old is None or param in unused
                lots.setdefault((first, output is None), []).append(tensors)
                (unused.add if first and not momentum else unused.discard)(param)
            for (first, plain), lot in lots.items():
                batch = Batch(list(map(list, zip(*lot))), _NAMES, "" if plain else "w")
                numbers = momentum, 0.0 if first else float(group["dampening"]), decay
                switches = map(bool, (group["nesterov"], False, self.wd_after_momentum))
                work.append((batch, Controls(group["lr"], scale=1 / scale), *numbers, *switches))
        self._unused = unused
        for param, buffer in buffers.items():
            self.state[param][_NAMES[2]] = buffer
        for arguments in work:
            rules.sgd(*arguments)
        return loss
