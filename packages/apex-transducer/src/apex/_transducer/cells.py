"""Where the cells (b, t, u) of a batch lie among its rows: utterance.cuh, in PyTorch.

Nothing here reads a value on the host, so the references can be traced and never wait for a GPU.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def as_int64(*tensors: Tensor | None) -> tuple[Any, ...]:
    """As the kernels read them. The caller holds these until it has launched."""
    return tuple([None if tensor is None else tensor.long().contiguous() for tensor in tensors])


class Cells:
    """A batch with room for `frames` by `steps` cells in each utterance.

    It is packed into `rows` rows if there are `ends`, which are Apex's `batch_offset`.
    """

    def __init__(
        self, f_len: Tensor, g_len: Tensor, ends: Tensor | None, frames: int, steps: int, rows: int
    ) -> None:
        f_len, g_len, self.ends = as_int64(f_len, g_len, ends)
        self.rows = rows
        valid = (f_len >= 0) & (f_len <= frames) & (g_len >= 0) & (g_len <= steps)
        t = torch.arange(frames, device=f_len.device)[:, None]
        u = torch.arange(steps, device=f_len.device)
        if ends is None:
            first = torch.arange(f_len.shape[0], device=f_len.device) * (frames * steps)
            self.row = first[:, None, None] + t * steps + u
        else:
            first = torch.cat((self.ends.new_zeros(1), self.ends))[:-1]
            fits = (first >= 0) & (self.ends <= rows) & (self.ends - first == f_len * g_len)
            valid = valid & fits
            self.row = first[:, None, None] + t * g_len[:, None, None] + u
        self.valid = valid
        self.inside = (t < (f_len * valid)[:, None, None]) & (u < g_len[:, None, None])

    def poison(self, like: Tensor) -> Tensor:
        """For each utterance 1, or NaN if its lengths or offsets are wrong."""
        return like.new_ones(self.valid.shape).masked_fill(~self.valid, math.nan)

    def unpack(self, values: Tensor) -> Tensor:
        """[batch, frames, steps, width] from the rows, with zeros in the padding."""
        if self.ends is not None:
            values = torch.cat((values, values.new_zeros(1, values.shape[1])))
            values = values[self.row.masked_fill(~self.inside, self.rows)]
        return values.masked_fill(~self.inside[..., None], 0)

    def pack(self, values: Tensor, padding: Tensor) -> Tensor:
        """The reverse. `padding` has the value of each utterance's rows that hold no cell."""
        if self.ends is None:
            return torch.where(self.inside[..., None], values, padding[:, None, None, None])
        row = torch.arange(self.rows, device=values.device)
        owner = (row[:, None] >= self.ends[:-1]).sum(1)
        cell = self.cell_of_rows()
        found = values.reshape(self.row.numel(), values.shape[3])[cell.clamp(min=0)]
        return torch.where(cell[:, None] >= 0, found, padding[owner][:, None])

    def cell_of_rows(self) -> Tensor:
        """For each packed row the flat index of its cell, or -1."""
        row = self.row.masked_fill(~self.inside, self.rows).reshape(-1)
        cell = torch.arange(row.shape[0], device=row.device)
        return row.new_full((self.rows + 1,), -1).scatter(0, row, cell)[:-1]
