"""The gradients from earlier blocks, which wait outside `.grad` while new ones are scaled."""

from __future__ import annotations

from typing import Any, Mapping, Sequence, Tuple

import torch
from torch import Tensor

from apex._amp import multi_tensor
from apex._core.compat.tensors import is_view, version_of

# The parameter, the one that backward writes to in its place, and the gradient.
_Row = Tuple[Tensor, Tensor, Tensor]


class Held:
    """Takes the gradients of `params`. `half_of` has the model's weight for each master."""

    def __init__(self, params: Sequence[Tensor], half_of: Mapping[Tensor, Tensor]) -> None:
        self._rows: list[_Row] = []
        self._marks: list[tuple[Tensor, int]] = []  # The new gradients, and their versions.
        self._handed_over = False
        views = []
        for param in params:
            grad = param.grad
            if grad is None:
                continue
            if is_view(grad):  # Of a flat buffer, which backward will write to again.
                views.append(param)
                grad = grad.detach().clone()
            else:
                param.grad = None
            self._rows.append((param, half_of.get(param, param), grad))
        multi_tensor.zero_grads(views, set_to_none=False)

    def __bool__(self) -> bool:
        return bool(self._rows) and not self._handed_over

    @torch.no_grad()
    def hand_over(self, scale: float | Tensor, done: set[int]) -> None:
        """Add them to the new gradients, scaled, so that the pass that begins reduces them too.

        `done` has the ids of the parameters that another optimizer has served, and gains ours.
        """
        if self._handed_over:
            return
        self._handed_over = True
        for _, weight, grad in self._rows:
            if id(weight) not in done:
                done.add(id(weight))
                factor = scale.to(grad.device) if isinstance(scale, Tensor) else scale
                scaled, new = (grad * factor).to(weight.dtype), weight.grad
                if new is None:
                    weight.grad = scaled
                else:
                    weight.grad = scaled + new if new.is_sparse else new.add_(scaled)

    @torch.no_grad()
    def mark(self) -> None:
        """After a backward pass: note the gradients that a `zero_grad` of the model would clear."""
        grads: list[Any] = []
        for _, weight, held in self._rows:
            if weight.grad is None:
                weight.grad = torch.zeros_like(held, dtype=weight.dtype)
            grads.append(weight.grad)
        multi_tensor.sign_zeros(grads)
        self._marks = [(grad, version_of(grad)) for grad in grads]

    def drop_discarded(self) -> None:
        """Drop those whose new gradients were cleared since `mark`.

        It waits for the device only if one of the new gradients has been written to.
        """
        marks, self._marks = self._marks, []
        if not marks:
            return
        kept: list[_Row] = []
        written: list[_Row] = []
        for row, (old, version) in zip(self._rows, marks):
            grad = row[1].grad
            if grad is not None:
                (kept if grad is old and version_of(old) == version else written).append(row)
        cleared = multi_tensor.were_cleared([row[1].grad for row in written])
        self._rows = kept + [row for row, gone in zip(written, cleared) if not gone]

    def add_back(self) -> None:
        targets, terms = [], []
        for param, _, held in () if self._handed_over else self._rows:
            new = param.grad
            if new is None:
                param.grad = held
            elif new.is_sparse or held.is_sparse:  # A dense term must come first.
                param.grad = held + new if new.is_sparse else new + held
            else:
                targets.append(new)
                terms.append(held)
        multi_tensor.add(targets, terms)

    @torch.no_grad()
    def put_back(self, params: Sequence[Tensor]) -> None:
        """Leave `params` with what they held, and nothing new."""
        held = {param: grad for param, _, grad in self._rows}
        for param in params:
            if param in held and param.grad is not None and is_view(param.grad):
                param.grad.copy_(held[param])
            else:
                param.grad = held.get(param)
