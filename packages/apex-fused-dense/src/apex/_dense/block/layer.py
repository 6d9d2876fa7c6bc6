"""One dense layer, and how a block's layers are read from its flat list of tensors."""

from __future__ import annotations

from typing import Any, Sequence

from apex._dense.block.weights import Operand, Weight


class Adapter:
    """LoRA's term scale * (dropped or x) @ a.T @ b.T."""

    def __init__(self, a: Operand, b: Operand, dropped: Operand, scale: float) -> None:
        self.a, self.b, self.dropped, self.scale = a, b, dropped, scale
        self.dlow: Any = None

    def low_gradient(self, steps: Any, dz: Any) -> Any:
        if self.dlow is None:
            self.dlow = steps.linear(dz, self.b.value.t(), scale=self.scale)
        return self.dlow

    def source(self, x: Any) -> Any:
        return x if self.dropped.value is None else self.dropped.value


class Linear:
    """z = x @ weight.T + bias, plus the adapter's term."""

    def __init__(self, weight: Weight, bias: Operand, adapter: Adapter | None) -> None:
        self.weight, self.bias, self.adapter = weight, bias, adapter
        self.passes_on = self.trained = False  # Whether a gradient is due to its input, and to it.
        # Its output before and after the activation, and the adapter's narrow product.
        self.z: Any = None
        self.h: Any = None
        self.low: Any = None

    def reads_input(self) -> bool:
        """Whether a gradient that is due needs x."""
        adapted = self.adapter is not None and self.adapter.a.due is not None
        return adapted or self.weight.stored.due is not None

    def forward(self, steps: Any, x: Any, last: bool = False) -> Any:
        """`last`: the result is the block's."""
        adapter, low = self.adapter, None
        if adapter is not None:
            low = steps.linear(adapter.source(x), adapter.a.value)
            self.low = None if adapter.b.due is None else low

        def product() -> Any:
            if adapter is None:
                return self.weight.forward(steps, x, self.bias.value)
            z = self.weight.forward(steps, x, self.bias.value)
            return steps.linear(low, adapter.b.value, scale=adapter.scale, onto=z)

        return steps.last(product, x, self.weight.rows()) if last else product()

    def input_gradient(self, steps: Any, dz: Any, onto: Any = None) -> Any:
        dx, adapter = self.weight.input_gradient(steps, dz, onto), self.adapter
        if adapter is None or adapter.dropped.value is not None:
            return dx
        return steps.linear(adapter.low_gradient(steps, dz), adapter.a.value.t(), onto=dx)

    def own_gradients(self, steps: Any, dz: Any, x: Any) -> None:
        if self.weight.stored.due is not None:
            self.weight.stored.gradient = self.weight.gradient(steps, dz, x)
        # An activation's kernel may have summed it. The product leaves the last rows of dz in L2.
        if self.bias.due is not None and self.bias.gradient is None:
            self.bias.gradient = steps.column_sums(dz, self.bias.due)
        adapter = self.adapter
        if adapter is None:
            return
        a, b, dropped = adapter.a, adapter.b, adapter.dropped
        if b.due is not None:
            b.gradient = steps.outer(dz, self.low, b.due, adapter.scale)
        if a.due is not None:
            a.gradient = steps.outer(adapter.low_gradient(steps, dz), adapter.source(x), a.due)
        if dropped.due is not None:
            dropped.gradient = steps.linear(adapter.low_gradient(steps, dz), a.value.t())


def read_layers(options: Any, operands: Sequence[Operand]) -> list[Linear]:
    """The layers, from the inputs after x. `op.Options` gives their order."""
    layers: list[Linear] = []
    each = 5 if options.scales else 2
    for start in range(0, len(operands), each):
        stored, bias, *rest = own = operands[start : start + each]
        adapter = None
        # Of parallel layers, only some may have an adapter.
        if rest and not (options.parallel and rest[0].value is None and rest[1].value is None):
            adapter = Adapter(rest[0], rest[1], rest[2], options.scales[len(layers)])
        layers.append(Linear(Weight(stored, options.transposed), bias, adapter))
        layers[-1].trained = [operand.due for operand in own] != [None] * each
    return layers
