"""A weight of any other format, whose three products run on factors rounded to FP8.

The tensor cores need both factors to be contiguous along the axis that they sum over, and can apply
a scale only to the other axis. So a matrix is either `rounded`, with a scale for each row, or
`turned`, which also transposes it. Backward gets the scales and rounds again, unless the weight has
a copy that forward has brought up to date.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from apex._dense.block.weights import FourBit, Weight, with_term
from apex._dense.fp8 import plain, planned
from apex._dense.fp8.plans import WIDEST_GATE, copy_parts
from apex._dense.steps.planned import Planned


def _narrow(steps: Any) -> Any:
    return planned.Steps(steps) if isinstance(steps, Planned) else plain


class Input:
    """The forms that a pass has made of one input, which several layers may read."""

    def __init__(self) -> None:
        self.rounded: Any = None
        self.turned: Any = None
        self.scales: Any = None  # Kept for backward, if a weight's gradient needs them.


class Fp8(Weight):
    needs_cast, is_fp8 = False, True

    def __init__(self, inner: Weight, copy: Any) -> None:
        super().__init__(inner.stored, inner.transposed)
        self.inner, self.copy, self.input, self.owns_input = inner, copy, Input(), True
        self.scales: Any = None  # Those of the stored rows.
        self.seen: Any = None  # In their place, what forward has left in the copy.
        self.dz: Any = None

    def check(self, require: Callable[..., Any], shape: Sequence[Any], dtypes: Any) -> None:
        self.inner.check(require, shape, dtypes)
        if self.copy is not None:
            require("weight.copy", self.copy, copy_parts(*self.shape())[-1:], (torch.uint8,))
            if (
                isinstance(self.inner, FourBit)
                or self.copy.storage_offset()
                or self.copy.stride(0) != 1
            ):
                raise RuntimeError("an FP8 weight's copy must come from its blank_copy()")

    def shape(self) -> Any:
        return self.inner.shape()

    def _factor(self, steps: Any, dtype: torch.dtype, turned: bool) -> Any:
        source, narrow = self.inner.source(steps), _narrow(steps)
        if turned and self.seen is not None and narrow is not plain:
            return narrow.turned_again(self.copy, source, dtype, self.seen)
        if not turned or self.scales is None:
            rounded = narrow.rounded(source, dtype)
            self.scales = rounded.scales
        return narrow.turned_weight(source, self.scales, dtype) if turned else rounded

    def prepare(self, steps: Any, x: Any) -> None:
        if self.input.rounded is None:
            self.input.rounded = _narrow(steps).rounded(x, x.dtype)
        if self.stored.due is not None:
            self.input.scales = self.input.rounded.scales
        if self.copy is None or _narrow(steps) is plain:
            self.factor = self._factor(steps, x.dtype, self.transposed)
        else:
            source = self.inner.source(steps)
            *forms, self.seen = _narrow(steps).refreshed(self.copy, source, x.dtype)
            self.factor = forms[self.transposed]

    def forward(self, steps: Any, x: Any, bias: Any = None, term: Any = None) -> Any:
        bias, onto = with_term(steps, term, bias, None)
        return _narrow(steps).linear(self.input.rounded, self.factor, x.dtype, bias, onto)

    def _rounded_gradient(self, steps: Any, dz: Any) -> Any:
        if self.dz is None:
            self.dz = _narrow(steps).rounded(dz, dz.dtype)
        return self.dz

    def input_gradient(self, steps: Any, dz: Any, onto: Any = None, term: Any = None) -> Any:
        onto = with_term(steps, term, None, onto)[1]
        rounded = self._rounded_gradient(steps, dz)
        factor = self._factor(steps, dz.dtype, not self.transposed)
        return _narrow(steps).linear(rounded, factor, dz.dtype, None, onto)

    def gradient(self, steps: Any, dz: Any, x: Any) -> Any:
        given, narrow = self.input, _narrow(steps)
        turned = narrow.turned_gradient(self._rounded_gradient(steps, dz), given.scales)
        if given.turned is None:
            source = x if given.rounded is None else given.rounded
            given.turned = narrow.turned_input(source, given.scales, dz.dtype)
        pair = (given.turned, turned) if self.transposed else (turned, given.turned)
        return narrow.linear(*pair, self.stored.due)

    def suits_epilogues(self, steps: Any, given: Any, backward: bool) -> bool:
        return False


def share_input(layers: Sequence[Any]) -> None:
    """These layers all read x."""
    weights = [layer.weight for layer in layers if layer.weight.is_fp8]
    for weight in weights[1:]:
        weight.input, weight.owns_input = weights[0].input, False


def kept(layers: Sequence[Any]) -> list[Any]:
    """Two extras for each FP8 layer: the scales of its weight, and those of its input."""
    found = []
    for layer in layers:
        weight = layer.weight
        if weight.is_fp8:
            own = weight.scales if weight.seen is None else weight.seen
            found.append(own if layer.passes_on else None)
            found.append(weight.input.scales if weight.owns_input else None)
    return found


def restore(layers: Sequence[Any], extras: Sequence[Any]) -> int:
    """Take what was `kept` from the front of the extras, and tell how many those were."""
    weights = [layer.weight for layer in layers if layer.weight.is_fp8]
    for index, weight in enumerate(weights):
        own = extras[2 * index]
        if own is not None and own.shape[0] == weight.shape()[0]:
            weight.scales = own
        else:
            weight.seen = own
        if weight.owns_input:
            weight.input.scales = extras[2 * index + 1]
    return 2 * len(weights)


def _fits_gate(down: Any) -> bool:
    return bool(down.weight.shape()[1] <= WIDEST_GATE)


def rounds_gate(down: Any) -> bool:
    """Whether the gate's kernel rounds its output, for the down layer."""
    return down.weight.is_fp8 and _fits_gate(down)


def gate(steps: Any, down: Any, both: Sequence[Any], activation: int, kept: bool) -> Any:
    """Its output, which is written only if it is `kept` or an adapter reads it."""
    wide = kept or down.adapter is not None
    h, down.weight.input.rounded = _narrow(steps).gate(both, activation, wide=wide)
    return h


def rounds_gate_gradients(inner: Sequence[Any], down: Any) -> bool:
    return all(layer.weight.is_fp8 for layer in inner) and _fits_gate(down)


def gate_backward(
    steps: Any, inner: Sequence[Any], down: Any, dh: Any, activation: int, again: bool
) -> Any:
    """The gradients, which are written only if an adapter or a bias reads them, and h `again`."""
    readers = [layer for layer in inner if layer.adapter is not None or layer.bias.due is not None]
    narrow = again and down.weight.is_fp8 and down.adapter is None
    grads, rounded, h, narrow_h = _narrow(steps).gate_backward(
        dh, [layer.z for layer in inner], activation, wide=bool(readers),
        again=again and not narrow, h_scales=down.weight.input.scales if narrow else None,
    )  # fmt: skip
    for layer, dz in zip(inner, rounded):
        layer.weight.dz = dz
    if narrow:
        down.weight.input.rounded = narrow_h
    return grads, h
