"""A block's forward and backward pass, stated once for `steps` that are plain or planned.

Products run in the dtype of x. Parameters of another dtype are cast here, so that their gradients
can come out of the product in that dtype, with no pass to cast them back.

Forward's extras are those copies, and then each layer's `z`, `h` and `low`, or None for each that
backward can do without.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

from apex._dense.activations import FROM_OUTPUT, GELUS, NONE
from apex._dense.block.layer import Linear, read_layers
from apex._dense.block.weights import Operand
from apex._dense.steps.plans import cast_room


def result_count(options: Any) -> int:
    return 3 if options.parallel else 1


def _layers(
    steps: Any, options: Any, dx_type: Any, x: Any, operands: Sequence[Operand], copies: Any
) -> list[Linear]:
    start = 0
    for operand in operands:
        if operand.value is not None and operand.value.dtype != x.dtype:
            operand.value = steps.part(copies, start, operand.value.shape)
            start += cast_room(math.prod(operand.value.shape))
    layers, trained_below = read_layers(options, operands), False
    for layer in layers:
        reads_x = options.parallel or (options.gated and layer is not layers[-1])
        layer.passes_on = dx_type is not None or (trained_below and not reads_x)
        trained_below = trained_below or layer.trained
    return layers


def forward(steps: Any, options: Any, needs: Sequence[Any], x: Any, *parameters: Any) -> list[Any]:
    """Return y, or each parallel layer's, and the extras."""
    others = [tensor for tensor in parameters if tensor is not None and tensor.dtype != x.dtype]
    copies = steps.cast(others, x.dtype) if others else None
    operands = [Operand(*pair) for pair in zip(parameters, needs[1:])]
    layers = _layers(steps, options, needs[0], x, operands, copies)
    if options.parallel:
        results = [layer.forward(steps, x) for layer in layers]
    else:
        results = [(_gated if options.gated else _chain)(steps, options, layers, x)]
    recorded = list(needs) != [None] * len(needs)
    kept = [tensor for layer in layers for tensor in (layer.z, layer.h, layer.low)]
    return [*results, copies if recorded else None, *kept]


def saves(options: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    """The inputs and the extras, among which y is the last layer's `h` if its slope needs it."""
    if options.activations[-1] in FROM_OUTPUT:
        return (*inputs, *outputs[1:-2], outputs[0], outputs[-1])
    return (*inputs, *outputs[result_count(options) :])


def backward(steps: Any, options: Any, needs: Sequence[Any], *tensors: Any) -> list[Any]:
    """From the results' gradients and what was saved, return those of x and of each parameter."""
    count, results = len(needs) - 1, result_count(options)
    grads, x, saved = tensors[:results], tensors[results], tensors[results + 1 :]
    operands = [Operand(*pair) for pair in zip(saved[:count], needs[1:])]
    layers = _layers(steps, options, needs[0], x, operands, saved[count])
    for index, layer in enumerate(layers):
        start = count + 1 + 3 * index
        layer.z, layer.h, layer.low = saved[start : start + 3]
    if options.parallel:
        dx = _parallel_backward(steps, layers, x, grads)
    else:
        run = _gated_backward if options.gated else _chain_backward
        dx = run(steps, options, layers, x, grads[0])
    return [dx, *[operand.gradient for operand in operands]]


def _chain(steps: Any, options: Any, layers: list[Linear], x: Any) -> Any:
    """Each layer feeds the next. One that has an adapter has no activation."""
    for index, (layer, activation) in enumerate(zip(layers, options.activations)):
        reached = layer.passes_on or layer.trained
        keep = reached and activation in GELUS
        if activation == NONE:
            x = layer.forward(steps, x, last=layer is layers[-1])
        else:
            weight, bias = layer.weight.matrix(steps), layer.bias.value
            x, layer.z = steps.linear_activation(x, weight, bias, activation, keep=keep)
        if index + 1 < len(layers):
            for_weight = layers[index + 1].reads_input() and not (keep and options.recompute)
            layer.h = x if for_weight or (reached and activation in FROM_OUTPUT) else None
    return x


def _chain_backward(steps: Any, options: Any, layers: list[Linear], x: Any, dz: Any) -> Any:
    top, activations = layers[-1], options.activations
    if activations[-1] != NONE:
        saved = top.h if top.z is None else top.z
        dz, top.bias.gradient, _ = steps.activation_backward(
            dz, saved, activations[-1], top.bias.due
        )
    for index in range(len(layers) - 1, -1, -1):
        layer, below = layers[index], layers[index - 1]
        a = below.h if index else x
        again = a is None and layer.reads_input()
        if not again:
            layer.own_gradients(steps, dz, a)
        if not layer.passes_on:
            return None
        if index == 0 or activations[index - 1] == NONE:
            dz = layer.input_gradient(steps, dz)
            continue
        weight, saved = layer.weight.matrix(steps), below.h if below.z is None else below.z
        dz_below, below.bias.gradient, a = steps.through_activation(
            dz, weight, saved, activations[index - 1], below.bias.due, again=again
        )
        if again:
            layer.own_gradients(steps, dz, a)
        dz = dz_below
    return dz


def _gated(steps: Any, options: Any, layers: list[Linear], x: Any) -> Any:
    """down(activation(gate(x)) * up(x)), where one packed layer may be both gate and up."""
    inner, down = layers[:-1], layers[-1]
    if all(layer.adapter is None and layer.bias.value is None for layer in inner):
        weights = [layer.weight.matrix(steps) for layer in inner]
        h, both = steps.linear_gate(x, weights, options.activations[0], keep=down.passes_on)
    else:
        both = [layer.forward(steps, x) for layer in inner]
        h = steps.gate(both, options.activations[0], spare=not down.passes_on)
    for layer, z in zip(inner, both):
        layer.z = z if down.passes_on else None
    if down.reads_input() and not (options.recompute and down.passes_on):
        inner[0].h = h
    return down.forward(steps, h, last=True)


def _gated_backward(steps: Any, options: Any, layers: list[Linear], x: Any, dy: Any) -> Any:
    inner, down = layers[:-1], layers[-1]
    grads, h = [], inner[0].h
    if down.passes_on:
        again = h is None and down.reads_input()
        both, activation = [layer.z for layer in inner], options.activations[0]
        if down.adapter is None:
            weight = down.weight.matrix(steps)
            grads, recomputed = steps.through_gate(dy, weight, both, activation, again=again)
        else:
            dh = down.input_gradient(steps, dy)
            grads, recomputed = steps.gate_backward(dh, both, activation, again=again, spare=True)
        h = recomputed if again else h
    down.own_gradients(steps, dy, h)
    return _parallel_backward(steps, inner, x, grads)


def _parallel_backward(steps: Any, layers: list[Linear], x: Any, grads: Sequence[Any]) -> Any:
    """These layers all read x, and their products add up its gradient."""
    dx = None
    for layer, dz in zip(layers, grads):
        if dz is not None:
            dx = layer.input_gradient(steps, dz, dx) if layer.passes_on else None
            layer.own_gradients(steps, dz, x)
    return dx
