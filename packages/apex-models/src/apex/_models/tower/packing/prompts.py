"""Finds the tokens with which several sequences begin alike, so that they are computed once.

Under causal attention such tokens have equal states in every layer, if their inputs are equal and
nothing is drawn at random. Token ids only suggest them, since equal ids can hide different images.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._core.compat.tensors import has_gradient_hooks, indices_of_lookup, is_scaling
from apex._fuse.rule import Unproven
from apex._models.tower.packing.sequences import Sequences

RULE = "shared prompt"
# Sharing begins when it spares this part of the tokens, and ends below half of that. Each change
# means new graphs.
_WORTHWHILE = 1 / 8
_LOOKS_EVERY = 16  # Passes, while it is off.
_LINEAR_STEPS = ("AddBackward0", "ToCopyBackward0")


class Sharing(NamedTuple):
    """Both tensors are on the host, with an entry for each token of the `Sequences`."""

    rows: Tensor  # The token's place in the packed row.
    is_own: Tensor  # False if an earlier sequence has brought it there.
    lengths: list[int]  # How many tokens each sequence brings.


def nothing(found: Sequences) -> Sharing:
    rows = torch.arange(len(found.places), device="cpu")
    return Sharing(rows, rows >= 0, found.lengths)


def by_ids(found: Sequences, ids: Tensor) -> Sharing:
    """In sorted order, the sequence that has most in common with another is its neighbour."""
    tokens = ids.cpu().flatten()[found.places].split(found.lengths)
    places = torch.arange(len(found.places), device="cpu")
    # For each token, the place among the tokens of the one that it is taken from.
    spans = places.split(found.lengths)
    order = sorted(
        (i for i, n in enumerate(found.lengths) if n > 1), key=lambda i: tokens[i].tolist()
    )
    lengths, own = list(found.lengths), places.clone()
    for first, second in zip(order, order[1:]):
        most = min(found.lengths[first], found.lengths[second])
        differing = (tokens[first][:most] != tokens[second][:most]).nonzero()
        common = int(differing[0]) if len(differing) else most
        spans[second][:common] = spans[first][:common]
        lengths[second] -= common
    is_own = places == own
    return Sharing((is_own.cumsum(0) - 1)[places], is_own, lengths)


class Prompts:
    """Whether calls of one kind share, by what their recent batches would have spared."""

    def __init__(self) -> None:
        self._spared: float | None = None
        self._is_on, self._passes = False, 0
        self.objection: str | None = None  # A layer's.

    def find(self, found: Sequences, ids: Any) -> Sharing | None:
        is_causal = found.furthest is None or found.furthest[1] == 0
        if not (is_causal and isinstance(ids, Tensor) and ids.shape == found.shape):
            return None
        self._passes += 1
        if len(found.lengths) < 2 or not (self._is_on or self._passes % _LOOKS_EVERY == 1):
            return None
        sharing = by_ids(found, ids)
        spared = 1 - sum(sharing.lengths) / len(found.places)
        self._spared = spared if self._spared is None else 0.7 * self._spared + 0.3 * spared
        self._is_on = self._spared > _WORTHWHILE / (2 if self._is_on else 1)
        return sharing if self._is_on else None


def lookups_behind(x: Tensor, is_embedded: bool) -> list[Tensor]:
    """The indices that must be equal too, for the gradient of `x` to reach the right weights.

    A shared token gets the gradient of all its copies. Raises if anyone could tell that apart.
    `is_embedded` means that the model has made `x` from its token ids, unseen by any hook.
    """
    if x.requires_grad and (has_gradient_hooks(x) or not is_embedded):
        raise Unproven("the gradient of the layers' input may be read")
    found = []
    waiting: list[Any] = [x.grad_fn] if x.grad_fn else []
    for node in waiting:
        sources = [source for source, _ in node.next_functions if source is not None]
        name = type(node).__name__
        if name == "EmbeddingBackward0":
            found.append(indices_of_lookup(node))
        elif name == "AccumulateGrad" and node.variable.shape == x.shape:
            continue  # A frozen embedding's result, which checkpointing makes need a gradient.
        elif name in _LINEAR_STEPS or is_scaling(node):
            waiting += sources
        else:
            raise Unproven(f"the layers' input is more than embedded tokens ({name})")
    return found
