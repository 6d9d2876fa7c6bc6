"""An encoder's states, to which the layers of a packed decoder attend.

They stand in one row too, and a `Batch` in the place of their mask gives each sequence the states
of its own row. Spare tokens see none. The arguments' names only suggest this: the proof decides.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._fuse.rule import Unproven, is_plain
from apex._models.tower.packing.batch import Batch
from apex._models.tower.packing.layout import Layout

UNSHARED = "each row attends to an encoder's states of its own"


def form_of(states: Any, mask: Any, layout: Layout) -> tuple[Any, ...]:
    """All about the states that a layer's proof rests on. Raises unless they can be packed."""
    found = layout.sequences
    if mask is not None:
        raise Unproven("a layer attends to an encoder's states under a mask")
    is_batch = is_plain(states) and states.dim() == 3 and states.numel() > 0
    if not (is_batch and len(states) == found.shape[0] and states.device == layout.device):
        raise Unproven("an encoder's states are not a plain tensor with the rows of the batch")
    rows = found.places // found.shape[1]
    if rows.bincount(minlength=len(states)).tolist() != found.lengths:
        raise Unproven("a row that attends to an encoder's states is not one sequence")
    return states.shape[2], states.dtype


def packed(states: Tensor, layout: Layout) -> tuple[Tensor, Batch]:
    """What a packed layer gets for the states, and for their mask."""
    rows, length, _ = states.shape
    batch = Batch(layout.batch(None).bounds, layout.size, None, encoded=(rows, length))
    batch.key_bounds = batch.encoded_bounds()
    return states.flatten(0, 1).unsqueeze(0), batch
