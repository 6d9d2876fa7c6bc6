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
from apex._dense.steps.plans import cast_room


def _all_five(values: Sequence[Any]) -> Sequence[Any]:
    """A layer without an adapter has only the first two."""
    return (*values, None, None, None)[:5]


class _Layer:
    """z = x @ weight.T + bias, and with an adapter also scale * (dropped or x) @ a.T @ b.T."""

    def __init__(
        self, steps: Any, options: Any, index: int, tensors: Sequence[Any], needs: Sequence[Any]
    ) -> None:
        self.steps, self.transposed = steps, options.transposed
        self.scale = options.scales[index] if options.scales else 1.0
        weight, self.bias, self.a, self.b, self.dropped = _all_five(tensors)
        self.weight = weight.t() if self.transposed else weight
        self.weight_type, self.bias_type, self.a_type, self.b_type = _all_five(needs)[:4]
        self.dropped_type = _all_five(needs)[4]
        self.count = len(needs)
        self.trained = list(needs) != [None] * len(needs)
        self.reads_input = self.weight_type is not None or self.a_type is not None
        self.passes_on = False  # Whether a gradient is due to its input.
        # Its output before and after the activation, and the adapter's narrow product.
        self.z: Any = None
        self.h: Any = None
        self.low: Any = None
        self.dweight = self.dbias = self.da = self.db = self.ddropped = self.dlow = None

    def apply(self, x: Any) -> Any:
        z = self.steps.linear(x, self.weight, self.bias)
        if self.a is None:
            return z
        low = self.steps.linear(x if self.dropped is None else self.dropped, self.a)
        self.low = None if self.b_type is None else low
        return self.steps.linear(low, self.b, scale=self.scale, onto=z)

    def _low_gradient(self, dz: Any) -> Any:
        if self.dlow is None:
            self.dlow = self.steps.linear(dz, self.b.t(), scale=self.scale)
        return self.dlow

    def input_gradient(self, dz: Any, onto: Any = None) -> Any:
        dx = self.steps.linear(dz, self.weight.t(), onto=onto)
        if self.a is None or self.dropped is not None:
            return dx
        return self.steps.linear(self._low_gradient(dz), self.a.t(), onto=dx)

    def parameter_gradients(self, dz: Any, x: Any) -> None:
        steps = self.steps
        if self.weight_type is not None:
            left, right = (x, dz) if self.transposed else (dz, x)
            self.dweight = steps.outer(left, right, self.weight_type)
        # An activation's kernel may have summed it. The product leaves the last rows of dz in L2.
        if self.bias_type is not None and self.dbias is None:
            self.dbias = steps.column_sums(dz, self.bias_type)
        if self.b_type is not None:
            self.db = steps.outer(dz, self.low, self.b_type, self.scale)
        if self.a_type is not None:
            source = x if self.dropped is None else self.dropped
            self.da = steps.outer(self._low_gradient(dz), source, self.a_type)
        if self.dropped_type is not None:
            self.ddropped = steps.linear(self._low_gradient(dz), self.a.t())

    def gradients(self) -> Sequence[Any]:
        return (self.dweight, self.dbias, self.da, self.db, self.ddropped)[: self.count]


def result_count(options: Any) -> int:
    return 3 if options.parallel else 1


def by_layer(options: Any, values: Sequence[Any]) -> list[Sequence[Any]]:
    """Cut a value for each parameter into those of each layer."""
    each = 5 if options.scales else 2
    return [values[start : start + each] for start in range(0, len(values), each)]


def _layers(
    steps: Any, options: Any, needs: Sequence[Any], x: Any, parameters: Sequence[Any], copies: Any
) -> list[_Layer]:
    tensors, start = list(parameters), 0
    for place, tensor in enumerate(parameters):
        if tensor is not None and tensor.dtype != x.dtype:
            tensors[place] = steps.part(copies, start, tensor.shape)
            start += cast_room(math.prod(tensor.shape))
    pairs = zip(by_layer(options, tensors), by_layer(options, needs[1:]))
    layers = [_Layer(steps, options, index, *pair) for index, pair in enumerate(pairs)]
    trained_below = False
    for layer in layers:
        reads_x = options.parallel or (options.gated and layer is not layers[-1])
        layer.passes_on = needs[0] is not None or (trained_below and not reads_x)
        trained_below = trained_below or layer.trained
    return layers


def forward(steps: Any, options: Any, needs: Sequence[Any], x: Any, *parameters: Any) -> list[Any]:
    """Return y, or each parallel layer's, and the extras."""
    others = [tensor for tensor in parameters if tensor is not None and tensor.dtype != x.dtype]
    copies = steps.cast(others, x.dtype) if others else None
    layers = _layers(steps, options, needs, x, parameters, copies)
    if options.parallel:
        results = [layer.apply(x) for layer in layers]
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
    layers = _layers(steps, options, needs, x, saved[:count], saved[count])
    for index, layer in enumerate(layers):
        start = count + 1 + 3 * index
        layer.z, layer.h, layer.low = saved[start : start + 3]
    if options.parallel:
        dx = _parallel_backward(layers, x, grads)
    else:
        run = _gated_backward if options.gated else _chain_backward
        dx = run(steps, options, layers, x, grads[0])
    return [dx, *[gradient for layer in layers for gradient in layer.gradients()]]


def _chain(steps: Any, options: Any, layers: list[_Layer], x: Any) -> Any:
    """Each layer feeds the next. One that has an adapter has no activation."""
    for index, (layer, activation) in enumerate(zip(layers, options.activations)):
        reached = layer.passes_on or layer.trained
        keep = reached and activation in GELUS
        if activation == NONE:
            x = layer.apply(x)
        else:
            x, layer.z = steps.linear_activation(x, layer.weight, layer.bias, activation, keep=keep)
        if index + 1 < len(layers):
            for_weight = layers[index + 1].reads_input and not (keep and options.recompute)
            layer.h = x if for_weight or (reached and activation in FROM_OUTPUT) else None
    return x


def _chain_backward(steps: Any, options: Any, layers: list[_Layer], x: Any, dz: Any) -> Any:
    top, activations = layers[-1], options.activations
    if activations[-1] != NONE:
        saved = top.h if top.z is None else top.z
        dz, top.dbias, _ = steps.activation_backward(dz, saved, activations[-1], top.bias_type)
    for index in range(len(layers) - 1, -1, -1):
        layer, below = layers[index], layers[index - 1]
        a = below.h if index else x
        again = a is None and layer.reads_input
        if not again:
            layer.parameter_gradients(dz, a)
        if not layer.passes_on:
            return None
        if index == 0 or activations[index - 1] == NONE:
            dz = layer.input_gradient(dz)
            continue
        saved = below.h if below.z is None else below.z
        dz_below, below.dbias, a = steps.through_activation(
            dz, layer.weight, saved, activations[index - 1], below.bias_type, again=again
        )
        if again:
            layer.parameter_gradients(dz, a)
        dz = dz_below
    return dz


def _gated(steps: Any, options: Any, layers: list[_Layer], x: Any) -> Any:
    """down(activation(gate(x)) * up(x)), where one packed layer may be both gate and up."""
    inner, down = layers[:-1], layers[-1]
    if all(layer.a is None and layer.bias is None for layer in inner):
        weights = [layer.weight for layer in inner]
        h, both = steps.linear_gate(x, weights, options.activations[0], keep=down.passes_on)
    else:
        both = [layer.apply(x) for layer in inner]
        h = steps.gate(both, options.activations[0], spare=not down.passes_on)
    for layer, z in zip(inner, both):
        layer.z = z if down.passes_on else None
    if down.reads_input and not (options.recompute and down.passes_on):
        inner[0].h = h
    return down.apply(h)


def _gated_backward(steps: Any, options: Any, layers: list[_Layer], x: Any, dy: Any) -> Any:
    inner, down = layers[:-1], layers[-1]
    grads, h = [], inner[0].h
    if down.passes_on:
        again = h is None and down.reads_input
        both, activation = [layer.z for layer in inner], options.activations[0]
        if down.a is None:
            grads, recomputed = steps.through_gate(dy, down.weight, both, activation, again=again)
        else:
            dh = down.input_gradient(dy)
            grads, recomputed = steps.gate_backward(dh, both, activation, again=again, spare=True)
        h = recomputed if again else h
    down.parameter_gradients(dy, h)
    return _parallel_backward(inner, x, grads)


def _parallel_backward(layers: list[_Layer], x: Any, grads: Sequence[Any]) -> Any:
    """These layers all read x, and their products add up its gradient."""
    dx = None
    for layer, dz in zip(layers, grads):
        if dz is not None:
            dx = layer.input_gradient(dz, dx) if layer.passes_on else None
            layer.parameter_gradients(dz, x)
    return dx
