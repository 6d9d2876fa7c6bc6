"""SwiGLU: down(silu(gate(x)) * up(x)). Forward saves gate, up and h, or None where it can."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor
from torch.nn.functional import linear

from apex._dense import steps
from apex._dense.settings import Settings
from apex._dense.steps import Tensors, Wanted

_DOWN = 5  # The place of the last weight among x and the parameters.


def forward(
    x: Tensor, parameters: Sequence[Any], settings: Settings, needs: Sequence[bool], whole: bool
) -> tuple[Tensor, Tensors]:
    gate, up = linear(x, *parameters[:2]), linear(x, *parameters[2:4])
    through_gate = any(needs[:_DOWN])
    h = steps.GATE(gate, up, not through_gate)
    keep_h = needs[_DOWN] and not (settings.recompute and through_gate)
    saved = (gate, up) if through_gate else (None, None)
    return linear(h, *parameters[4:]), (*saved, h if keep_h else None)


def backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    weights: Sequence[Any],
    saved: Tensors,
    settings: Settings,
    wanted: Wanted,
) -> list[Tensor | None]:
    """Return the gradients of x and of each parameter."""
    gate, up, h = saved
    if gate is None:
        return [*[None] * _DOWN, *steps.parameter_gradients(dy, h, *wanted[_DOWN:])]
    recompute = h is None and wanted[_DOWN] is not None
    dgate, dup, again = steps.GATE_BACKWARD(dy.mm(weights[2]), gate, up, recompute, True)
    of_down = steps.parameter_gradients(dy, again if recompute else h, *wanted[_DOWN:])
    del again
    dx = None if wanted[0] is None else dgate.mm(weights[0]).addmm_(dup, weights[1])
    of_gate = steps.parameter_gradients(dgate, x, *wanted[1:3])
    return [dx, *of_gate, *steps.parameter_gradients(dup, x, *wanted[3:_DOWN]), *of_down]
