"""One dense layer, and how a block's layers are read from its flat list of tensors."""

from __future__ import annotations

from typing import Any, Sequence

from apex._dense.block.lora import Adapter
from apex._dense.block.weights import Operand, Weight, read_weight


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
        return bool([operand for operand in self.parameters() if operand.due is not None])

    def reads_input(self) -> bool:
        """Whether a gradient that is due needs x."""
        adapted = self.adapter is not None and self.adapter.a.due is not None
        return adapted or self.weight.stored.due is not None

    def forward(self, steps: Any, x: Any) -> Any:
        """An adapter has its `low` by now."""
        if self.adapter is None:
            return self.weight.forward(steps, x, self.bias.value)
        term = steps.linear(self.adapter.low, self.adapter.b.value, self.bias.value)
        return self.weight.forward(steps, x, onto=term)

    def result(self, steps: Any, x: Any) -> Any:
        """The same for a block's last layer."""
        return steps.last(lambda: self.forward(steps, x), x, self.weight.rows())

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
        weight = read_weight(numbers, remaining, options.transposed)
        bias, adapter = remaining.pop(0), None
        if options.scales:
            a, b, mask = remaining.pop(0), remaining.pop(0), remaining.pop(0)
            # Of several layers, only some may have an adapter.
            if len(options.scales) == 1 or a.value is not None or b.value is not None:
                adapter = Adapter(a, b, mask.value, options.scales[len(layers)])
        layers.append(Linear(weight, bias, adapter))
    return layers
