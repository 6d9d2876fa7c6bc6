"""Where the cells (b, t, u) of a batch lie among its rows: utterance.cuh, in PyTorch.

The references that use it can be traced, and never wait for a GPU.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.ranges import in_range


def as_int64(*tensors: Tensor | None) -> tuple[Any, ...]:
    """As the kernels read them. The caller holds these until it has launched."""
    return tuple([None if tensor is None else tensor.long().contiguous() for tensor in tensors])


def fitting(
    f_len: Tensor, g_len: Tensor, ends: Tensor | None, frames: int, steps: int, rows: int
) -> tuple[Any, ...]:
    """The lengths and offsets as int64. Those that do not fit are refused."""
    f_len, g_len, ends = as_int64(f_len, g_len, ends)
    f_len, g_len = in_range("f_len", f_len, 0, frames), in_range("g_len", g_len, 0, steps)
    if ends is None:
        return f_len, g_len, None
    ends = in_range("batch_offset", ends, 0, rows)
    excess = ends - torch.cat((ends.new_zeros(1), ends))[:-1] - f_len * g_len
    excess = in_range("each step of batch_offset, less its utterance's cells,", excess, 0, 0)
    return f_len, g_len, ends + excess


class Cells:
    """A batch with room for `frames` by `steps` cells in each utterance.

    It is packed into `rows` rows if there are `ends`, which are Apex's `batch_offset`.
    """

    def __init__(
        self, f_len: Tensor, g_len: Tensor, ends: Tensor | None, frames: int, steps: int, rows: int
    ) -> None:
        f_len, g_len, self.ends = fitting(f_len, g_len, ends, frames, steps, rows)
        self.rows = rows
        t = torch.arange(frames, device=f_len.device)[:, None]
        u = torch.arange(steps, device=f_len.device)
        if ends is None:
            first = torch.arange(f_len.shape[0], device=f_len.device) * (frames * steps)
            self.row = first[:, None, None] + t * steps + u
        else:
            self.row = (self.ends - f_len * g_len)[:, None, None] + t * g_len[:, None, None] + u
        self.inside = (t < f_len[:, None, None]) & (u < g_len[:, None, None])

    def unpack(self, values: Tensor) -> Tensor:
        """[batch, frames, steps, width] from the rows, with zeros in the padding."""
        if self.ends is not None:
            values = torch.cat((values, values.new_zeros(1, values.shape[1])))
            values = values[self.row.masked_fill(~self.inside, self.rows)]
        return values.masked_fill(~self.inside[..., None], 0)

    def pack(self, values: Tensor, padding: int) -> Tensor:
        """The reverse. The rows that hold no cell get `padding`."""
        if self.ends is None:
            return values.masked_fill(~self.inside[..., None], padding)
        cell = self.cell_of_rows()
        found = values.reshape(self.row.numel(), values.shape[3])[cell.clamp(min=0)]
        return found.masked_fill(cell[:, None] < 0, padding)

    def cell_of_rows(self) -> Tensor:
        """For each packed row the flat index of its cell, or -1."""
        row = self.row.masked_fill(~self.inside, self.rows).reshape(-1)
        cell = torch.arange(row.shape[0], device=row.device)
        return row.new_full((self.rows + 1,), -1).scatter(0, row, cell)[:-1]
