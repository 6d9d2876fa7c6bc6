"""activation(gate) * up. Without `up`, the two are the halves of `gate`'s last dimension."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from apex._core.checks import refuse
from apex._core.declare import Needs, Operator
from apex._dense.activations import GELU_TANH, SILU, check_shape
from apex._dense.checks import check_input, check_like
from apex._dense.steps import plain
from apex._dense.steps.planned import Routine


class Options(NamedTuple):
    activation: int
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0


def check(options: Options, gate: Tensor, up: Tensor | None) -> Options:
    check_input("gate", gate, rank=int(up is None))
    if up is not None:
        check_like("up", up, gate.shape, gate)
    elif gate.shape[-1] % 2:
        refuse("without up, gate", "a tensor whose last dimension is even", gate)
    check_shape(options.limit, options.alpha)
    return options


def _shape(options: Options) -> tuple[float, float, float]:
    return math.inf if options.limit is None else options.limit, options.alpha, options.up_offset


def _forward(steps: Any, options: Options, needs: Needs, gate: Any, up: Any) -> list[Any]:
    return [
        steps.gate([gate] if up is None else [gate, up], options.activation, shape=_shape(options))
    ]


def _backward(steps: Any, options: Options, needs: Needs, dh: Any, gate: Any, up: Any) -> list[Any]:
    grads, _ = steps.gate_backward(
        dh, [gate] if up is None else [gate, up], options.activation, shape=_shape(options)
    )
    return [None if need is None else grads[place] for place, need in enumerate(needs)]


gate = Operator(
    "silu_gate",
    Options,
    inputs="gate up",
    results="h",
    check=check,
    reference=lambda options, gate, up: _forward(plain, options, (), gate, up)[0],
    forward=partial(Routine, _forward, rows_apart=(0, 1)),
    backward=partial(Routine, _backward, rows_apart=(1, 2)),
    reference_backward=partial(_backward, plain),
    examples=lambda sample: [
        (Options(SILU), sample(2, 3, 16), sample(2, 3, 16)),
        (Options(GELU_TANH, 50.0, 1.5, 1.0), sample(3, 32), None),
    ],
    inline=True,  # A compiler fuses an elementwise gate with its neighbours.
)
