"""A chain of layers, each a product, a bias and an activation: FusedDense, the GELU pair and MLP.

Forward saves three entries for each layer, None where backward can do without: z, the bias that z
lacks, and the layer's input (the first is x, which the caller keeps).
"""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from apex._dense import rule, steps
from apex._dense.settings import GELU_TANH, GELUS, NONE, RELU, SIGMOID, Settings
from apex._dense.steps import Tensors, Wanted

_FROM_OUTPUT = (RELU, SIGMOID)


def needs_output(settings: Settings) -> bool:
    return not settings.gated and settings.activations[-1] in _FROM_OUTPUT


def _lowest_layer(needs: Sequence[object]) -> int:
    """The layer at which backward may stop."""
    for index, needed in enumerate(needs):
        if needed:
            return max(index - 1, 0) // 2
    return len(needs)


def forward(
    x: Tensor, parameters: Sequence[Any], settings: Settings, needs: Sequence[bool], whole: bool
) -> tuple[Tensor, Tensors]:
    lowest = _lowest_layer(needs)
    saved: list[Tensor | None] = []
    a, below = x, NONE
    for layer, activation in enumerate(settings.activations):
        reaches_below = layer > lowest
        recomputed = settings.recompute and below in GELUS and reaches_below
        for_weight = layer > 0 and needs[2 * layer + 1] and not recomputed
        kept = a if for_weight or (reaches_below and below in _FROM_OUTPUT) else None
        keep_z = activation in GELUS and layer >= lowest
        weight, bias = parameters[2 * layer : 2 * layer + 2]
        if activation == GELU_TANH and not whole:  # That epilogue cannot add a bias.
            whole = rule.gelu_gradient_epilogue(parameters[2 * layer + 2])
        a, z, lacking = steps.linear_activation(a, weight, bias, activation, keep_z, whole)
        saved += (z, lacking, kept)
        below = activation
    return a, saved


def backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    weights: Sequence[Any],
    saved: Tensors,
    settings: Settings,
    wanted: Wanted,
) -> list[Tensor | None]:
    """Return the gradients of x and of each parameter. No chain ends in GELU."""
    activations, lowest = settings.activations, _lowest_layer(wanted)
    grads: list[Tensor | None] = [None] * len(wanted)
    dz = dy
    if y is not None:
        dz, grads[-1], _ = steps.ACTIVATION_BACKWARD(
            dy, y, None, activations[-1], wanted[-1], False, False
        )
    for layer in range(len(activations) - 1, lowest - 1, -1):
        at = 2 * layer + 1
        a, weight_type = saved[3 * layer + 2] if layer else x, wanted[at]
        recompute = a is None and weight_type is not None
        # An activation's kernel may have summed the bias gradient already.
        bias_type = wanted[at + 1] if grads[at + 1] is None else None
        if not recompute:
            grads[at], dbias = steps.parameter_gradients(dz, a, weight_type, bias_type)
        dz_below = dz
        if layer > lowest and activations[layer - 1] != NONE:
            z, lacking = saved[3 * layer - 3 : 3 * layer - 1]
            dz_below, grads[at - 1], a = steps.through_activation(
                dz, weights[layer], a if z is None else z, lacking, activations[layer - 1],
                wanted[at - 1], recompute,
            )  # fmt: skip
        elif layer > lowest or wanted[0] is not None:
            dz_below = dz.mm(weights[layer])
        if recompute:
            grads[at], dbias = steps.parameter_gradients(dz, a, weight_type, bias_type)
        if bias_type is not None:
            grads[at + 1] = dbias
        dz = dz_below
    if wanted[0] is not None:
        grads[0] = dz
    return grads
