"""Reads from a mask's values which tokens belong together. Who built the mask does not matter.

A mask is understood if it divides the tokens that see themselves into unbroken sequences, in which
each token sees all others within one reach to either side. The other positions are padding.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from apex._core.dispatch import Operation
from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div
from apex._fuse.rule import Unproven
from apex._models.family import MASK_SPANS
from apex._models.tower.packing.batch import Reach, Size


def _spans(mask: Tensor) -> Tensor:
    kernel, (batch, rows, cols) = get_gpu(mask.get_device()).load(MASK_SPANS), mask.shape
    mask = mask if mask.stride(2) == 1 else mask.contiguous()
    spans, count = mask.new_empty((3, batch, rows), dtype=torch.int32), batch * rows
    blocks = ceil_div(count, MASK_SPANS.threads // 32)
    kernel.launch(blocks, mask.data_ptr(), spans.data_ptr(), *mask.stride()[:2], count, rows, cols)
    return spans


def _spans_reference(mask: Tensor) -> Tensor:
    flags, cols = mask.byte(), mask.shape[2]
    count = flags.sum(2)
    first, last = flags.argmax(2), cols - 1 - flags.flip(2).argmax(2)
    first, last = first.masked_fill(count == 0, cols), last.masked_fill(count == 0, -1)
    return torch.stack((first, last, count)).int()


# Of a mask [batch, queries, keys]: each query's first key, its last key, and how many it sees.
SPANS = Operation("mask_spans", _spans, _spans_reference)


def self_test(device: torch.device) -> None:
    mask = torch.ones(2, 21, 21, dtype=torch.bool).tril().triu(-10)
    if not torch.equal(SPANS(mask.to(device)).cpu(), _spans_reference(mask)):
        raise RuntimeError("mask_spans gave a wrong result")


class Sequences(NamedTuple):
    """All tensors are on the host."""

    shape: tuple[int, int]  # Of the padded batch.
    places: Tensor  # Where each token that is kept stands in the flattened batch.
    lengths: list[int]
    furthest: tuple[int, int] | None = None  # That a token sees to each side. None without a mask.
    blind: Tensor | None = None

    @property
    def size(self) -> Size:
        return Size(len(self.places), len(self.lengths), max(self.lengths))

    @property
    def drops(self) -> bool:
        """Whether the batch has positions that are not kept."""
        return len(self.places) < self.shape[0] * self.shape[1]

    @property
    def has_gaps(self) -> bool:
        """Whether a row has padding between two tokens that are kept."""
        in_one_row = (self.places // self.shape[1]).diff() == 0
        return bool((in_one_row & (self.places.diff() > 1)).any())

    @property
    def are_rows(self) -> bool:
        """Whether each row is one whole sequence."""
        return not self.drops and len(self.lengths) == self.shape[0]

    def are(self, other: Sequences) -> bool:
        same_blind = _listed(self.blind) == _listed(other.blind)
        return (
            self.lengths == other.lengths and torch.equal(self.places, other.places) and same_blind
        )

    def reach(self, earlier: Reach | None) -> Reach | None:
        """Short sequences do not show a window. If the `earlier` one fits, graphs stay valid."""
        if self.furthest is None:
            return None
        most = max(self.lengths) - 1
        left, right = (
            found if found < most else known if known is not None and known >= most else None
            for found, known in zip(self.furthest, earlier or (None, None))
        )
        return left, right


def _listed(flags: Tensor | None) -> list[int]:
    return [] if flags is None else flags.nonzero().flatten().tolist()


def rows(batch: int, length: int) -> Sequences:
    return Sequences((batch, length), torch.arange(batch * length, device="cpu"), [length] * batch)


def _spans_of(mask: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        return SPANS(mask).cpu()  # type: ignore[no-any-return]
    spans = torch.stack((SPANS(mask == 0), SPANS(mask <= torch.finfo(mask.dtype).min))).cpu()
    if (spans[0, 2] + spans[1, 2] != mask.shape[2]).any():
        raise Unproven("its mask holds other numbers than 0 and the lowest")
    return spans[0]


_latest: deque[tuple[Tensor, Sequences]] = deque(maxlen=2)


def read(mask: Tensor, batch: int, length: int, takes_numbers: bool = False) -> Sequences:
    """Waits for the GPU. A mask of numbers is one that is added to the scores."""
    is_added = takes_numbers and mask.is_floating_point() and not mask.requires_grad
    fits = mask.shape in [(n, 1, length, length) for n in (1, batch)]
    if not (fits and (mask.dtype is torch.bool or is_added)):
        raise Unproven('its mask is not one of flags for all heads; use attn_implementation="sdpa"')
    spans = _spans_of(mask[:, 0]).expand(-1, batch, -1)
    for known, found in tuple(_latest):  # A reference model's pass has the same mask.
        if torch.equal(known, spans):
            return found
    found = _understand(*spans)
    _latest.append((spans, found))
    return found


def _understand(first: Tensor, last: Tensor, count: Tensor) -> Sequences:
    batch, length = first.shape
    at = torch.arange(length, dtype=torch.int32, device="cpu")
    sides = torch.stack((at - first, last - at, count - 1))
    kept = sides.amin(0) >= 0
    # Under a causal mask, the padding before a sequence sees nothing, and predicts its first token.
    blind = count == 0
    blind[:, -1] = False
    blind[:, :-1] &= kept[:, 1:]
    has_blind = bool(blind.any())
    if has_blind:
        sides, kept = sides.masked_fill(blind, 0), kept | blind
    places = kept.flatten().nonzero().flatten()
    back, ahead, others = sides.flatten(1).index_select(1, places)
    starts = (back == 0).nonzero().flatten()
    if not len(places) or back[0] != 0:
        raise Unproven("its mask hides every token, or shows padding")
    ends = torch.cat((starts[1:], starts.new_tensor([len(places)])))
    lengths, left, right = ends - starts, int(back.max()), int(ahead.max())
    sequence = (back == 0).cumsum(0) - 1
    token = torch.arange(len(places), device="cpu")
    understood = (
        torch.equal(others, back + ahead)
        and torch.equal(places[ends - 1] - places[starts], lengths - 1)
        and torch.equal(back, (token - starts[sequence]).clamp_(max=left).int())
        and torch.equal(ahead, (ends[sequence] - 1 - token).clamp_(max=right).int())
    )
    if not understood:
        raise Unproven("its mask is more than padding, packed sequences and a window")
    blinds = blind.flatten()[places] if has_blind else None
    return Sequences((batch, length), places, lengths.tolist(), (left, right), blinds)
