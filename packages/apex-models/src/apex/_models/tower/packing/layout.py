"""Moves a layer's arguments from the padded batch into one row of tokens."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._core.compat.tensors import version_of
from apex._models.tower import cuda
from apex._models.tower.packing.batch import Batch, Reach, Size
from apex._models.tower.packing.sequences import Sequences


def spare_tokens(count: int) -> int:
    """How many fill the last tile of a matrix product. cuBLAS plans for each new count anew."""
    return -count % (256 if count > 2048 else 128 if count > 1024 else 64 if count > 64 else 8)


def rounded(size: Size) -> Size:
    spare = spare_tokens(size.tokens)
    return Size(size.tokens + spare, size.sequences + bool(spare), max(size.longest, spare))


class Layout:
    """The row of one pass. It ends in spare tokens, which form sequences of their own.

    They are copies of real ones, since zeros can make a gradient NaN.
    """

    def __init__(self, sequences: Sequences, size: Size, device: torch.device) -> None:
        self.sequences, self.size, self.device = sequences, size, device
        self.count = len(sequences.places)
        # Whether the row is the batch itself, reshaped.
        self.is_view = not sequences.drops and size.tokens == self.count
        self._packed: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._batches: dict[Reach | None, Batch] = {}

    @functools.cached_property
    def _places(self) -> Tensor:
        places, spare = self.sequences.places, self.size.tokens - self.count
        copies = places.repeat(-(-spare // self.count))[:spare]
        return cuda.upload(torch.cat((places, copies)), self.device)

    @functools.cached_property
    def _columns(self) -> Tensor:
        return self._places % self.sequences.shape[1]

    @functools.cached_property
    def index(self) -> Tensor:
        """On the host, each position's token in the row, or -1."""
        index = torch.full(self.sequences.shape, -1, device="cpu")
        index.view(-1)[self.sequences.places] = torch.arange(self.count, device="cpu")
        return index

    def batch(self, reach: Reach | None) -> Batch:
        if reach not in self._batches:
            known = next(iter(self._batches.values()), None)
            bounds, blind = (known.bounds, known.blind) if known else self._bounds_and_blind()
            self._batches[reach] = Batch(bounds, self.size, reach, blind)
        return self._batches[reach]

    def _bounds_and_blind(self) -> tuple[Tensor, Tensor | None]:
        tokens, sequences, longest = self.size
        bounds = [0, *itertools.accumulate(self.sequences.lengths)]
        while len(bounds) <= sequences:
            bounds.append(min(tokens, bounds[-1] + longest))
        blind = self.sequences.blind
        if blind is not None:
            blind = cuda.upload(functional.pad(blind, (0, tokens - self.count)), self.device)
        return cuda.upload(
            torch.tensor(bounds, dtype=torch.int32, device="cpu"), self.device
        ), blind

    def has_tokens(self, value: Any) -> bool:
        """By its shape. If a tensor only looks so, the layer's proof fails."""
        if not isinstance(value, Tensor) or value.device != self.device:
            return False
        batch, length = self.sequences.shape
        return value.shape[:2] in ((batch, length), (1, length), (length,))

    def pack(self, tensor: Tensor) -> Tensor:
        if tensor.dim() == 1:
            return tensor.index_select(0, self._columns)
        if len(tensor) != self.sequences.shape[0]:
            return tensor.index_select(1, self._columns)
        rows = tensor.flatten(0, 1)
        return (rows if self.is_view else rows.index_select(0, self._places)).unsqueeze(0)

    def pack_once(self, tensor: Tensor) -> Tensor:
        """For positions and rotary tables, which many layers share."""
        known = self._packed.get(id(tensor))
        if known is None or known[1] != version_of(tensor):
            known = self._packed[id(tensor)] = tensor, version_of(tensor), self.pack(tensor)
        return known[2]

    def forget(self) -> None:
        self._packed.clear()

    def unpack(self, rows: Tensor) -> Tensor:
        """[tokens, ...] as [batch, length, ...], with zeros for the positions that are not kept."""
        shape = self.sequences.shape
        if not self.is_view:
            rows = rows[: self.count]
        if self.sequences.drops:
            whole = rows.new_zeros(shape[0] * shape[1], *rows.shape[1:])
            rows = whole.index_copy_(0, self._places[: self.count], rows)
        return rows.unflatten(0, shape)
