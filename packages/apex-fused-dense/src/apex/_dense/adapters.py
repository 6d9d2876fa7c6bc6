"""Apex's order of an MLP's tensors, and the `torch.ops.apex` names of the blocks."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core.custom_operators import define_adapter
from apex._dense.activations import NONE, RELU, SIGMOID, SILU
from apex._dense.block import op


def mlp_call(
    bias: int, activation: int, tensors: Sequence[Any], casting: bool = False
) -> tuple[op.Options, list[Any]]:
    """The options and inputs for an MLP's input, its weights, and its biases if there are any."""
    if bias not in (0, 1):
        raise RuntimeError(f"bias must be 0 or 1, got {bias!r}")
    if activation not in (NONE, RELU, SIGMOID):
        raise RuntimeError(
            f"activation must be 0 (none), 1 (relu) or 2 (sigmoid), got {activation!r}"
        )
    each = 2 if bias else 1
    if len(tensors) < 2 or (len(tensors) - 1) % each:
        also = ", then as many biases" if bias else ""
        raise RuntimeError(
            f"an MLP takes its input, then one or more weights{also}; got {len(tensors)} tensors"
        )
    layers = (len(tensors) - 1) // each
    inputs = [tensors[0]]
    for place in range(1, 1 + layers):
        inputs += [tensors[place], tensors[place + layers] if bias else None]
    return op.Options((int(activation),) * layers, casting), inputs


def by_kind(grads: Sequence[Any], bias: int) -> list[Any]:
    """The gradients of an MLP's inputs, in Apex's order."""
    return [grads[0], *grads[1::2], *(grads[2::2] if bias else ())]


def _call(
    x: Tensor,
    present: Sequence[Tensor],
    biased: Sequence[bool],
    needed: Sequence[bool],
    activations: Sequence[int],
    gated: bool,
    recompute: bool,
) -> tuple[Any, op.Options, tuple[Any, ...], list[Any]]:
    remaining = list(present)
    inputs = [
        x,
        *[remaining.pop(0) if there else None for bias in biased for there in (True, bias)],
    ]
    kinds = (SILU,) if gated else tuple(activations)
    options = op.Options(
        kinds, casting=x.dtype is not torch.float64, gated=gated, recompute=recompute
    )
    needs = tuple([t.dtype if need and t is not None else None for t, need in zip(inputs, needed)])
    operator = op.swiglu if gated else op.mlp
    return operator, operator.checked(options, inputs), needs, inputs


def _forward(x: Tensor, *call: Any) -> list[Tensor]:
    """y, and the extras if a gradient is due. An empty tensor of bools stands for None."""
    operator, options, needs, inputs = _call(x, *call)
    outputs = operator.custom.forward(options, needs, inputs)[: None if any(needs) else 1]
    return [x.new_empty(0, dtype=torch.bool) if output is None else output for output in outputs]


def _backward(dy: Tensor, x: Tensor, y: Any, present: Any, saved: Any, *call: Any) -> list[Tensor]:
    operator, options, needs, inputs = _call(x, present, *call)
    outputs = [y, *[None if extra.dtype is torch.bool else extra for extra in saved]]
    grads = operator.custom.backward(
        options, needs, [dy, *operator.saved(options, inputs, outputs)]
    )
    return [grad for grad in grads if grad is not None]


_CALL = "bool[] biased, bool[] needs, int[] activations, bool gated, bool recompute) -> Tensor[]"
define_adapter("dense_forward", f"(Tensor x, Tensor[] parameters, {_CALL}", _forward)
define_adapter(
    "dense_backward",
    f"(Tensor dy, Tensor x, Tensor? y, Tensor[] parameters, Tensor[] saved, {_CALL}",
    _backward,
)
