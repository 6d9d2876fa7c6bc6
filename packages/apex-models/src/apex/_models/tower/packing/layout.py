"""Moves a layer's arguments from the padded batch into one row of tokens."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex._core.compat.tensors import version_of
from apex._fuse.rule import Unproven
from apex._models.tower import cuda
from apex._models.tower.packing.batch import ALONG_ROWS, Batch, Reach, Size
from apex._models.tower.packing.carried import lengths_of
from apex._models.tower.packing.prompts import Sharing, nothing
from apex._models.tower.packing.sequences import Sequences


def spare_tokens(count: int) -> int:
    """How many fill the last tile of a matrix product. cuBLAS plans for each new count anew."""
    return -count % (256 if count > 2048 else 128 if count > 1024 else 64 if count > 64 else 8)


def rounded(size: Size) -> Size:
    spare = spare_tokens(size.tokens)
    more = {"sequences": size.sequences + bool(spare), "longest": max(size.longest, spare)}
    return size._replace(tokens=size.tokens + spare, **more)


def size_of(sequences: Sequences, sharing: Sharing | None) -> Size:
    size = sequences.size
    return size if sharing is None else size._replace(tokens=sum(sharing.lengths), keys=size.tokens)


class Layout:
    """The row of one pass. It ends in spare tokens, which form sequences of their own.

    They are copies of real ones, since zeros can make a gradient NaN.
    """

    def __init__(
        self, sequences: Sequences, size: Size, device: torch.device, sharing: Sharing | None = None
    ) -> None:
        self.sequences, self.size, self.device, self.sharing = sequences, size, device, sharing
        self.count = size_of(sequences, sharing).tokens
        # Whether the row is the batch itself, reshaped.
        self._is_view = not (sequences.drops or sharing) and size.tokens == self.count
        self._packed: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._batches: dict[Reach | None, Batch] = {}

    def _of_row(self, values: Tensor) -> Tensor:
        return values if self.sharing is None else values[self.sharing.is_own]

    @functools.cached_property
    def _places(self) -> Tensor:
        places, spare = self._of_row(self.sequences.places), self.size.tokens - self.count
        copies = places.repeat(-(-spare // self.count))[:spare]
        return cuda.upload(torch.cat((places, copies)), self.device)

    @functools.cached_property
    def _columns(self) -> Tensor:
        return self._places % self.sequences.shape[1]

    @functools.cached_property
    def index(self) -> Tensor:
        """On the host, each position's token in the row, or -1."""
        index = torch.full(self.sequences.shape, -1, device="cpu")
        index.view(-1)[self.sequences.places] = (self.sharing or nothing(self.sequences)).rows
        return index

    def batch(self, reach: Reach | None) -> Batch:
        if reach not in self._batches:
            batch = self._batches[reach] = dataclasses.replace(self._batch, reach=reach)
            if reach == ALONG_ROWS:
                batch.bounds = self._bounds(lengths_of(self.sequences), self.size.tokens)
        return self._batches[reach]

    @functools.cached_property
    def _batch(self) -> Batch:
        size, sharing, blind = self.size, self.sharing, self.sequences.blind
        batch = Batch(self._bounds((sharing or self.sequences).lengths, size.tokens), size, None)
        if blind is not None:
            blind = functional.pad(self._of_row(blind), (0, size.tokens - self.count))
            batch.blind = cuda.upload(blind, self.device)
        if sharing is not None:
            spare = torch.arange(size.keys - len(sharing.rows), device="cpu") % self.count
            keys = torch.cat((sharing.rows, spare))
            counts = keys.bincount(minlength=size.tokens)
            tables = keys, keys.int().argsort(stable=True), counts.cumsum(0) - counts
            batch.keys, batch.uses, batch.first_uses = (cuda.upload(x, self.device) for x in tables)
            batch.key_bounds = self._bounds(self.sequences.lengths, size.keys)
        return batch

    def _bounds(self, lengths: list[int], total: int) -> Tensor:
        bounds = [0, *itertools.accumulate(lengths)]
        while len(bounds) < self.size.bounds:
            bounds.append(min(total, bounds[-1] + self.size.longest))
        return cuda.upload(torch.tensor(bounds, dtype=torch.int32, device="cpu"), self.device)

    @functools.cached_property
    def _copies(self) -> Tensor:
        """The places of the tokens that are not in the row, above those of their originals."""
        assert self.sharing is not None
        places, others = self.sequences.places, ~self.sharing.is_own
        originals = self._of_row(places)[self.sharing.rows[others]]
        return cuda.upload(torch.stack((places[others], originals)), self.device)

    def check_shared(self, tensors: Sequence[Tensor]) -> None:
        """Raises unless each has equal values for a token and its copies. Waits for the GPU."""
        differences, length = [], self.sequences.shape[1]
        for tensor in tensors:
            if not self.has_tokens(tensor):
                raise Unproven("an embedding is looked up for other things than the tokens")
            values = tensor.detach() if tensor.dim() == 1 else tensor.detach().flatten(0, 1)
            copies, originals = values[
                self._copies % length if len(values) == length else self._copies
            ]
            differences.append((copies != originals).any())
        if differences and torch.stack(differences).any():
            raise Unproven("tokens with equal ids differ in their inputs or their positions")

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
        return (rows if self._is_view else rows.index_select(0, self._places)).unsqueeze(0)

    def pack_once(self, tensor: Tensor) -> Tensor:
        """For positions and rotary tables, which many layers share."""
        if not self.has_packed(tensor):
            self.note_packed(tensor, self.pack(tensor))
        return self._packed[id(tensor)][2]

    def note_packed(self, tensor: Tensor, packed: Tensor) -> None:
        self._packed[id(tensor)] = tensor, version_of(tensor), packed

    def has_packed(self, tensor: Tensor) -> bool:
        known = self._packed.get(id(tensor))
        return known is not None and known[1] == version_of(tensor)

    def forget(self) -> None:
        self._packed.clear()

    def unpack(self, rows: Tensor) -> Tensor:
        """[tokens, ...] as [batch, length, ...], with zeros for the positions that are not kept."""
        shape, places = self.sequences.shape, self.sequences.places
        if self.sharing is not None:
            rows = rows.index_select(0, cuda.upload(self.sharing.rows, self.device))
        elif not self._is_view:
            rows = rows[: self.count]
        if self.sequences.drops:
            whole = rows.new_zeros(shape[0] * shape[1], *rows.shape[1:])
            rows = whole.index_copy_(0, cuda.upload(places, self.device), rows)
        return rows.unflatten(0, shape)
