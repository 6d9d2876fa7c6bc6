"""One dense layer, and how a block's layers are read from its flat list of tensors."""

from __future__ import annotations

from typing import Any, Sequence

from apex._dense.block.fp8 import Fp8
from apex._dense.block.lora import Adapter
from apex._dense.block.weights import FP8, FP8_WITH_COPY, Operand, Weight, read_weight


class Linear:
    """z = x @ weight.T + bias, plus the adapter's term."""

    def __init__(self, weight: Weight, bias: Operand, adapter: Adapter | None) -> None:
        self.weight, self.bias, self.adapter = weight, bias, adapter
        self.passes_on = False  # Whether a gradient is due to its input.
        # Its output before and after the activation.
        self.z: Any = None
        self.h: Any = None

    def parameters(self) -> list[Operand]:
        adapter = [] if self.adapter is None else [self.adapter.a, self.adapter.b]
        return [self.weight.stored, self.bias, *adapter]

    def factors(self) -> list[Operand]:
        """The parameters that must have the dtype of the products."""
        parameters = self.parameters()[0 if self.weight.needs_cast else 1 :]
        return [operand for operand in parameters if operand.value is not None]

    def is_trained(self) -> bool:
        return len([operand for operand in self.parameters() if operand.due is not None]) > 0

    def reads_input(self) -> bool:
        """Whether a gradient that is due needs x."""
        adapted = self.adapter is not None and self.adapter.a.due is not None
        return adapted or self.weight.stored.due is not None

    def forward(self, steps: Any, x: Any) -> Any:
        """An adapter has its `low` by now."""
        self.weight.prepare(steps, x)
        return self._products(steps, x)

    def _terms(self) -> list[Any]:
        return [] if self.adapter is None else [(self.adapter.low, self.adapter.b.value)]

    def _products(self, steps: Any, x: Any) -> Any:
        return self.weight.forward(steps, x, self.bias.value, *self._terms())

    def result(self, steps: Any, x: Any) -> Any:
        """The same for a block's last layer."""
        self.weight.prepare(steps, x)
        return steps.last(lambda: self._products(steps, x), x, self.weight.rows())

    def activated(self, steps: Any, x: Any, activation: int, keep: bool) -> Any:
        """The activation of `forward`, and z if it is to be kept."""
        if not self.weight.suits_epilogues(steps, x, False):
            z = self.forward(steps, x)
            return steps.activate(z, activation, spare=not keep), z if keep else None
        weight, bias = self.weight.matrix(steps, x.dtype), self.bias.value
        return steps.linear_activation(x, weight, bias, activation, keep=keep, terms=self._terms())

    def input_gradient(self, steps: Any, dz: Any, stacks: Any, onto: Any = None) -> Any:
        """With what passes through `stacks`, which hold its adapter or those beside it."""
        has_term = bool(stacks) and stacks[-1].mask is None
        for stack in stacks[: len(stacks) - has_term]:
            onto = stack.input_gradient(steps, onto)
        term = stacks[-1].term(steps) if has_term else None
        return self.weight.input_gradient(steps, dz, onto, term)

    def suits_backward_epilogue(self, steps: Any, dz: Any, stacks: Any) -> bool:
        is_masked = bool(stacks) and stacks[0].mask is not None
        return not is_masked and self.weight.suits_epilogues(steps, dz, True)

    def through_activation(self, steps: Any, dz: Any, stacks: Any, *below: Any, again: bool) -> Any:
        """The gradient before the activation below. `stacks` holds its adapter's, if it has one."""
        if not self.suits_backward_epilogue(steps, dz, stacks):
            da = self.input_gradient(steps, dz, stacks)
            return steps.activation_backward(da, *below, again=again, spare=True)
        weight, terms = self.weight.matrix(steps, dz.dtype), [(s.dlow, s.a(steps)) for s in stacks]
        return steps.through_activation(dz, weight, *below, again=again, terms=terms)

    def own_gradients(self, steps: Any, dz: Any, x: Any) -> None:
        """Those of the weight and the bias."""
        if self.weight.stored.due is not None:
            self.weight.stored.gradient = self.weight.gradient(steps, dz, x)
        # An activation's kernel may have summed it. The product leaves the last rows of dz in L2.
        if self.bias.due is not None and self.bias.gradient is None:
            self.bias.gradient = steps.column_sums(dz, self.bias.due)


def read_layers(options: Any, operands: Sequence[Operand]) -> list[Linear]:
    """The layers, from the inputs after x. `op.Options` gives their order."""
    numbers, remaining = list(options.formats), list(operands)
    layers: list[Linear] = []
    while remaining:
        fp8 = numbers.pop(0) if numbers and numbers[0] in (FP8, FP8_WITH_COPY) else None
        copy = remaining.pop(0).value if fp8 == FP8_WITH_COPY else None
        weight = read_weight(numbers, remaining, options.transposed)
        weight = weight if fp8 is None else Fp8(weight, copy)
        bias, adapter = remaining.pop(0), None
        if options.scales:
            a, b, mask = remaining.pop(0), remaining.pop(0), remaining.pop(0)
            # Of several layers, only some may have an adapter.
            if len(options.scales) == 1 or a.value is not None or b.value is not None:
                adapter = Adapter(a, b, mask.value, options.scales[len(layers)])
        layers.append(Linear(weight, bias, adapter))
    return layers
