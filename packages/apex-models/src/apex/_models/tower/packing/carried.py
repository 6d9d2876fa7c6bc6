"""The sequences of a layer that carries a state along its tokens.

Such a layer is not given attention's mask. It runs on through each row, even where attention keeps
packed sequences apart, and at most zeroes its input at the padding. So its sequences are the rows.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._fuse.rule import Unproven, is_plain
from apex._models.tower.packing.sequences import Sequences

UNSHARED = "a layer carries a state along its tokens"


class _Built(threading.local):
    mask: Any = None


_built = _Built()


def note_mask(mask: Any) -> Any:
    _built.mask = weakref.ref(mask) if isinstance(mask, Tensor) else None
    return mask


def attentions_mask(own: Tensor | None) -> Any:
    """The latest that a model has built. It only suggests a layout, which each layer must fit."""
    mask = _built.mask and _built.mask()
    if mask is None and own is not None:
        raise Unproven("the model builds no causal mask that would show its sequences")
    return mask


def is_of_rows(mask: Any) -> bool:
    return mask is None or (is_plain(mask) and mask.dim() == 2)


def _kept(found: Sequences, flags: Tensor | bool) -> Tensor:
    kept = torch.zeros(found.shape, dtype=torch.bool, device="cpu")
    kept.view(-1)[found.places] = flags
    return kept


def _real_and_blind(found: Sequences) -> tuple[Tensor, Tensor]:
    blind = _kept(found, False if found.blind is None else found.blind)
    return _kept(found, True) & ~blind, blind


def check(found: Sequences, mask: Tensor | None) -> None:
    """Raises unless `mask` hides just the padding of `found`. Waits for the GPU."""
    if mask is None and not found.drops and found.blind is None:
        return
    real, blind = _real_and_blind(found)
    # Each row's tokens lie together, and padding before them ends in a token that is kept.
    begins = real & ~functional.pad(real[:, :-1], (1, 0))
    fits = mask is not None and mask.shape == real.shape and not mask.is_floating_point()
    fits = fits and torch.equal(begins[:, 1:], blind[:, :-1]) and int(begins.sum(1).max()) <= 1
    if not (fits and torch.equal(mask.cpu().long(), real.long())):  # type: ignore[union-attr]
        raise Unproven("the layers differ in their padding")


def lengths_of(found: Sequences) -> list[int]:
    """The token before a row's first is a sequence of its own, as it is for attention."""
    real, blind = _real_and_blind(found)
    return [n for n in torch.stack((blind.sum(1), real.sum(1)), 1).flatten().tolist() if n]
