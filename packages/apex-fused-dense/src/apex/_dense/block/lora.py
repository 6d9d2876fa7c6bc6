"""Low-rank adapters. Their products are narrow, and so cost their launches and their bytes.

An adapter's term is written first, and the layer's own product then adds to it, which hides the
read behind its arithmetic.
"""

from __future__ import annotations

from typing import Any, Sequence

from apex._core.tensors import compute_type
from apex._dense.block.weights import Operand
from apex._dense.steps.plans import cast_room


class Adapter:
    """The term low @ b.T, where low = scale * (x * mask) @ a.T. The mask may be None."""

    def __init__(self, a: Operand, b: Operand, mask: Any, scale: float) -> None:
        self.a, self.b, self.mask, self.scale = a, b, mask, scale
        self.low: Any = None
        self.kept: Any = None  # The first of a stack holds the `low` of all for backward.
        self.dz: Any = None


class Stack:
    """Adapters on one input, whose A matrices are multiplied as one."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.adapters, self.scale, self.mask = adapters, adapters[0].scale, adapters[0].mask
        self.dlow: Any = None

    def a(self, steps: Any) -> Any:
        return steps.stacked([one.a.value for one in self.adapters])

    def _read(self, steps: Any, x: Any) -> Any:
        return x if self.mask is None else steps.masked(x, self.mask)

    def share(self, steps: Any, low: Any) -> None:
        start = 0
        for one in self.adapters:
            one.low = steps.columns(low, start, one.a.value.shape[0])
            start += one.a.value.shape[0]

    def forward(self, steps: Any, x: Any) -> None:
        low = steps.linear(self._read(steps, x), self.a(steps), scale=self.scale)
        self.share(steps, low)
        if [one for one in self.adapters if one.b.due is not None]:
            self.adapters[0].kept = low

    def _trains_a(self) -> bool:
        return len([one for one in self.adapters if one.a.due is not None]) > 0

    def through_b(self, steps: Any, passes_on: bool) -> None:
        """Make `dlow`, and each B's gradient while its dz is in L2."""
        adapters, makes_dlow = self.adapters, passes_on or self._trains_a()
        due = adapters[0].b.due
        if makes_dlow and due is not None and all(one.b.due is due for one in adapters):
            parts = [(one.dz, one.b.value, one.low) for one in adapters]
            found = steps.through_b(parts, self.scale, due)
            if found is not None:
                self.dlow = found[0]
                for one, gradient in zip(adapters, found[1]):
                    one.b.gradient = gradient
                return
        rank = sum([one.a.value.shape[0] for one in adapters])
        for one in adapters:
            if makes_dlow:
                self.dlow = steps.beside(self.dlow, one.dz, one.b.value.t(), self.scale, rank)
            if one.b.due is not None:
                one.b.gradient = steps.outer(one.dz, one.low, one.b.due)

    def a_gradients(self, steps: Any, x: Any) -> None:
        if not self._trains_a():
            return
        x, first = self._read(steps, x), self.adapters[0].a
        if len(self.adapters) == 1:
            first.gradient = steps.outer(self.dlow, x, first.due)
            return
        parts = [(one.a.value.shape[0], one.a.due) for one in self.adapters]
        gradients = steps.unstacked(steps.outer(self.dlow, x, compute_type(x.dtype)), parts)
        for one, gradient in zip(self.adapters, gradients):
            one.a.gradient = gradient

    def term(self, steps: Any) -> Any:
        """Without a mask, the pair whose product is its `input_gradient`."""
        return self.dlow, self.a(steps).t()

    def input_gradient(self, steps: Any, onto: Any = None) -> Any:
        if self.mask is None:
            return steps.linear(self.dlow, self.a(steps).t(), onto=onto)
        return steps.masked(steps.linear(self.dlow, self.a(steps).t()), self.mask, onto, spare=True)


def stacks(layers: Sequence[Any]) -> list[Stack]:
    """Of layers that read one input: one stack for all their adapters, or else one for each."""
    adapters = [layer.adapter for layer in layers if layer.adapter is not None]
    for one in adapters:
        rank, width = one.a.value.shape
        # Their copies must follow each other without a gap, and their columns be aligned.
        ragged = cast_room(rank * width) != rank * width or rank % 8
        if ragged or one.mask is not None or one.scale != adapters[0].scale:
            return [Stack([each]) for each in adapters]
    return [Stack(adapters)] if adapters else []


def project(steps: Any, layers: Sequence[Any], x: Any) -> None:
    """Give each layer's adapter its `low`."""
    for stack in stacks(layers):
        stack.forward(steps, x)


def reached(steps: Any, layers: Sequence[Any], grads: Sequence[Any]) -> list[Stack]:
    """The stacks that these gradients reach, with backward done as far as `dlow`."""
    for layer, dz in zip(layers, grads):
        if layer.adapter is not None:
            layer.adapter.dz = dz
    found = []
    for stack in stacks(layers):
        if stack.adapters[0].kept is not None:
            stack.share(steps, stack.adapters[0].kept)
        used = [one for one in stack.adapters if one.dz is not None]
        found += [stack] if len(used) == len(stack.adapters) else [Stack([one]) for one in used]
    for stack in found:
        stack.through_b(steps, layers[0].passes_on)
    return found
