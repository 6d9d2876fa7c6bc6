"""Finds changes to the model's gradients that came after the masters had taken theirs."""

from __future__ import annotations

from typing import Container, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._amp import multi_tensor
from apex._core.compat.tensors import version_of

MESSAGE = (
    "step() found that gradients of 16-bit weights were set or changed after their master weights "
    "had taken them, which the step would not heed: clip, mask or reduce the gradients of "
    "amp.master_params(optimizer), and not those of model.parameters()"
)


class _Note(NamedTuple):
    master_grad: int
    stamp: tuple[int, int]
    magnitude: Tensor


class Edits:
    """Compares magnitudes, since a write through `.data` shows only in the values."""

    def __init__(self) -> None:
        self._notes: dict[Tensor, _Note] = {}

    def note(self, halves: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
        rows = [(h, m, h.grad) for h, m in zip(halves, masters) if h.grad is not None]
        magnitudes = multi_tensor.wide_magnitudes([grad for _, _, grad in rows])
        self._notes = {
            half: _Note(id(master.grad), stamp(grad), magnitude)
            for (half, master, grad), magnitude in zip(rows, magnitudes)
        }

    def found(
        self, halves: Sequence[Tensor], masters: Sequence[Tensor], uncleared: Container[Tensor] = ()
    ) -> tuple[Tensor | None, bool]:
        """A flag on the device, and whether the host has seen a write that may have set it.

        Zeros count as a change only for the `uncleared`, whose masters still hold a gradient.
        """
        rows = []
        for half, master in zip(halves, masters):
            note = self._notes.get(half)
            # A caller who gives a master its gradient decides what that is.
            ours = master.grad is None or (note is not None and note.master_grad == id(master.grad))
            if ours and half.grad is not None:
                rows.append((half in uncleared, half.grad, note))
        if not rows:
            return None, False
        rows.sort(key=lambda row: row[0])
        now = multi_tensor.stacked(multi_tensor.wide_magnitudes([grad for _, grad, _ in rows]))
        zero = now.new_zeros(())
        old = multi_tensor.stacked([zero if note is None else note.magnitude for *_, note in rows])
        changed = ~torch.isclose(now, old, rtol=1e-4, atol=0)
        count = sum(not held for held, _, _ in rows)
        changed[:count].logical_and_(now[:count] != 0)
        written = any(note is None or note.stamp != stamp(grad) for _, grad, note in rows)
        return changed.any() & old.isfinite().all(), written  # An overflow skips the step anyway.


def stamp(grad: Tensor) -> tuple[int, int]:
    return id(grad), version_of(grad)
