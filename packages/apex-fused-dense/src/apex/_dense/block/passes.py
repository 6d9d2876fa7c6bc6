"""A block's forward and backward pass, stated once for `steps` that are plain or planned.

Products run in the dtype of x. Parameters of another dtype are cast here, so that their gradients
can come out of the product in that dtype, with no pass to cast them back.

Forward's extras are those copies, the scales that `fp8.kept` lists, and then each layer's `z`, `h`
and its adapter's `kept`. Each is None if backward can do without it.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

from apex._dense.activations import FROM_INPUT, FROM_OUTPUT, NONE
from apex._dense.block import fp8, lora
from apex._dense.block.layer import Linear, read_layers
from apex._dense.block.weights import Operand
from apex._dense.steps.plans import cast_room


def result_count(options: Any) -> int:
    return 3 if options.parallel else 1


def _readers(options: Any, layers: list[Linear]) -> list[Linear]:
    """The layers that read x."""
    return layers if options.parallel else layers[:-1] if options.gated else layers[:1]


def _layers(options: Any, dx_type: Any, operands: Sequence[Operand]) -> list[Linear]:
    layers, trained_below = read_layers(options, operands), False
    readers = len(_readers(options, layers))
    fp8.share_input(layers[:readers])
    for index, layer in enumerate(layers):
        layer.passes_on = dx_type is not None or (trained_below and index >= readers)
        trained_below = trained_below or layer.is_trained()
    return layers


def _copied(options: Any, layers: list[Linear], x: Any) -> list[Operand]:
    """The A matrices that are stacked, and then every other factor that needs a cast."""
    stacks = lora.stacks(_readers(options, layers))
    stacked = [one.a for stack in stacks for one in stack.adapters if len(stack.adapters) > 1]
    factors = [operand for layer in layers for operand in layer.factors()]
    others = [operand for operand in factors if not [a for a in stacked if a is operand]]
    return stacked + [operand for operand in others if operand.value.dtype != x.dtype]


def _use_copies(steps: Any, copied: Sequence[Operand], copies: Any) -> None:
    start = 0
    for operand in copied:
        operand.value = steps.part(copies, start, operand.value.shape)
        start += cast_room(math.prod(operand.value.shape))


def forward(steps: Any, options: Any, needs: Sequence[Any], x: Any, *parameters: Any) -> list[Any]:
    """Return y, or each parallel layer's, and the extras."""
    layers = _layers(options, needs[0], [Operand(*pair) for pair in zip(parameters, needs[1:])])
    copied = _copied(options, layers, x)
    copies = steps.cast([operand.value for operand in copied], x.dtype) if copied else None
    _use_copies(steps, copied, copies)
    lora.project(steps, _readers(options, layers), x)
    if options.parallel:
        outputs = [layer.forward(steps, x) for layer in layers]
    else:
        outputs = [(_gated if options.gated else _chain)(steps, options, layers, x)]
    outputs.append(copies if list(needs) != [None] * len(needs) else None)
    outputs += fp8.kept(layers)
    for layer in layers:
        outputs += [layer.z, layer.h, None if layer.adapter is None else layer.adapter.kept]
    return outputs


def saves(options: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    """The inputs and the extras, among which y is the last layer's `h` if its slope needs it."""
    if options.activations[-1] in FROM_OUTPUT and not options.gated:
        return (*inputs, *outputs[1:-2], outputs[0], outputs[-1])
    return (*inputs, *outputs[result_count(options) :])


def backward(steps: Any, options: Any, needs: Sequence[Any], *tensors: Any) -> list[Any]:
    """From the results' gradients and what was saved, return those of x and of each parameter."""
    count, results = len(needs) - 1, result_count(options)
    grads, x, saved = tensors[:results], tensors[results], tensors[results + 1 :]
    operands = [Operand(*pair) for pair in zip(saved[:count], needs[1:])]
    layers = _layers(options, needs[0], operands)
    _use_copies(steps, _copied(options, layers, x), saved[count])
    first = count + 1 + fp8.restore(layers, saved[count + 1 :])
    for index, layer in enumerate(layers):
        start = first + 3 * index
        layer.z, layer.h, kept = saved[start : start + 3]
        if layer.adapter is not None:
            layer.adapter.kept = kept
    if options.gated:
        dx = _gated_backward(steps, options, layers, x, grads[0])
    elif options.parallel or (options.scales and options.activations[0] == NONE):
        dx = _readers_backward(steps, layers, x, grads)
    else:
        dx = _chain_backward(steps, options, layers, x, grads[0])
    return [dx, *[operand.gradient for operand in operands]]


def _chain(steps: Any, options: Any, layers: list[Linear], x: Any) -> Any:
    """Each layer feeds the next."""
    for index, (layer, activation) in enumerate(zip(layers, options.activations)):
        reached, last = layer.passes_on or layer.is_trained(), index + 1 == len(layers)
        keep = reached and activation in FROM_INPUT
        if index:
            lora.project(steps, [layer], x)
        if activation == NONE:
            x = layer.result(steps, x) if last else layer.forward(steps, x)
        else:
            x, layer.z = layer.activated(steps, x, activation, keep)
        if not last:
            for_weight = layers[index + 1].reads_input() and not (keep and options.recompute)
            layer.h = x if for_weight or (reached and activation in FROM_OUTPUT) else None
    return x


def _chain_backward(steps: Any, options: Any, layers: list[Linear], x: Any, dz: Any) -> Any:
    top, activations = layers[-1], options.activations
    if activations[-1] != NONE:
        saved, bias = top.h if top.z is None else top.z, top.bias
        dz, bias.gradient, _ = steps.activation_backward(dz, saved, activations[-1], bias.due)
    for index in range(len(layers) - 1, -1, -1):
        layer, below = layers[index], layers[index - 1]
        a = below.h if index else x
        again = a is None and layer.reads_input()
        stacks = lora.reached(steps, [layer], [dz])
        if not again:
            _parameter_gradients(steps, layer, stacks, dz, a)
        if not layer.passes_on:
            return None
        if index == 0 or activations[index - 1] == NONE:
            dz = layer.input_gradient(steps, dz, stacks)
            continue
        saved = below.h if below.z is None else below.z
        dz_below, below.bias.gradient, a = layer.through_activation(
            steps, dz, stacks, saved, activations[index - 1], below.bias.due, again=again
        )
        if again:
            _parameter_gradients(steps, layer, stacks, dz, a)
        dz = dz_below
    return dz


def _parameter_gradients(steps: Any, layer: Linear, stacks: Any, dz: Any, x: Any) -> None:
    layer.own_gradients(steps, dz, x)
    for stack in stacks:
        stack.a_gradients(steps, x)


def _gated(steps: Any, options: Any, layers: list[Linear], x: Any) -> Any:
    """down(activation(gate(x)) * up(x)), where one packed layer may be both gate and up."""
    inner, down, activation = layers[:-1], layers[-1], options.activations[0]
    adapters = [layer.adapter for layer in inner if layer.adapter is not None]
    is_bare = all(
        layer.bias.value is None and layer.weight.suits_epilogues(steps, x, False)
        for layer in inner
    )
    # The gate's backward can round its output again for less than it takes to read a kept one.
    recompute = options.recompute or fp8.rounds_gate(down)
    keeps_h = down.reads_input() and not (recompute and down.passes_on)
    if is_bare and len(adapters) in (0, len(inner)):
        weights = [layer.weight.matrix(steps, x.dtype) for layer in inner]
        terms = [(adapter.low, adapter.b.value) for adapter in adapters]
        h, both = steps.linear_gate(x, weights, terms, activation, keep=down.passes_on)
    else:
        both = [layer.forward(steps, x) for layer in inner]
        if fp8.rounds_gate(down):
            h = fp8.gate(steps, down, both, activation, keeps_h)
        else:
            h = steps.gate(both, activation, spare=not down.passes_on)
    for layer, z in zip(inner, both):
        layer.z = z if down.passes_on else None
    if keeps_h:
        inner[0].h = h
    lora.project(steps, [down], h)
    return down.result(steps, h)


def _gated_backward(steps: Any, options: Any, layers: list[Linear], x: Any, dy: Any) -> Any:
    inner, down, activation = layers[:-1], layers[-1], options.activations[0]
    grads, h, stacks = [], inner[0].h, lora.reached(steps, [down], [dy])
    if down.passes_on:
        again, both = h is None and down.reads_input(), [layer.z for layer in inner]
        rounds = fp8.rounds_gate_gradients(inner, down)
        if not rounds and down.suits_backward_epilogue(steps, dy, stacks):
            weight = down.weight.matrix(steps, x.dtype)
            terms = [(stack.dlow, stack.a(steps)) for stack in stacks]
            grads, recomputed = steps.through_gate(dy, weight, terms, both, activation, again=again)
        else:
            dh = down.input_gradient(steps, dy, stacks)
            grads, recomputed = (
                fp8.gate_backward(steps, inner, down, dh, activation, again)
                if rounds
                else steps.gate_backward(dh, both, activation, again=again, spare=True)
            )
        h = recomputed if again else h
    _parameter_gradients(steps, down, stacks, dy, h)
    return _readers_backward(steps, inner, x, grads)


def _readers_backward(steps: Any, layers: list[Linear], x: Any, grads: Sequence[Any]) -> Any:
    """These layers all read x, and their products add up its gradient."""
    dx, stacks = None, lora.reached(steps, layers, grads)
    for stack in stacks:
        stack.a_gradients(steps, x)
    for layer, dz in zip(layers, grads):
        if dz is not None:
            if layer.passes_on:
                dx = layer.input_gradient(steps, dz, stacks if dx is None else [], dx)
            layer.own_gradients(steps, dz, x)
    return dx
