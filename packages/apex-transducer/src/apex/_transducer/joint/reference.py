"""The joint in PyTorch. For one seed, dropout strikes the same elements here as in the kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._core.draws import spared
from apex._core.tensors import compute_type
from apex._transducer.cells import Cells
from apex._transducer.joint.plans import vector_length


class Options(NamedTuple):
    relu: bool = False
    dropout: float = 0.0  # The probability.
    rows: int = 0  # Of a packed result.
    # `check` fills in the rest, since backward has neither f nor g.
    frames: int = 0
    steps: int = 0
    scale: float = 1.0

    @property
    def masks(self) -> bool:
        return self.relu or self.dropout > 0


def shape_of(options: Options, f: Tensor, g: Tensor, ends: Tensor | None) -> tuple[int, ...]:
    return (*f.shape[:2], *g.shape[1:]) if ends is None else (options.rows, f.shape[2])


def _spared(row: Tensor, width: int, seed: Tensor, probability: float) -> Tensor:
    vec = vector_length(width)
    place = row[..., None] * (width // vec) + torch.arange(width // vec, device=row.device)
    return spared(place, vec, seed, probability).reshape(*row.shape, width)


def _sums(options: Options, f: Tensor, g: Tensor, *rest: Any) -> tuple[Cells, Tensor, Any]:
    """The cells, their sums, and the mask if there is one."""
    f_len, g_len, ends, seed = rest
    cells = Cells(f_len, g_len, ends, f.shape[1], g.shape[1], options.rows)
    wide = compute_type(f.dtype)
    sums = f.to(wide).contiguous()[:, :, None] + g.to(wide).contiguous()[:, None]
    mask = ~(sums <= 0) if options.relu else None
    if options.dropout > 0:
        kept = _spared(cells.row, int(f.shape[2]), seed, options.dropout)
        mask = kept if mask is None else mask & kept
    return cells, sums, mask


def reference(options: Options, f: Tensor, g: Tensor, *rest: Any) -> Tensor:
    cells, sums, mask = _sums(options, f, g, *rest)
    if mask is not None:
        sums = sums.masked_fill(~mask, 0) * options.scale
    return cells.pack(sums.to(f.dtype), -1)


def extras(options: Options, needs: Any, f: Tensor, g: Tensor, *rest: Any) -> tuple[Tensor | None]:
    """The mask, with a byte for each vector."""
    if not (options.masks and any(needs)):
        return (None,)
    cells, _, mask = _sums(options, f, g, *rest)
    vec = vector_length(int(f.shape[2]))
    bits = mask.reshape(*cells.row.shape, f.shape[2] // vec, vec) * _bit_values(vec, f)
    kept = bits.sum(-1, dtype=torch.uint8)
    return (cells.pack(kept, 0),)


def _bit_values(vec: int, like: Tensor) -> Tensor:
    return (2 ** torch.arange(vec, device=like.device)).to(torch.uint8)


def unpack_mask(kept: Tensor, width: int) -> Tensor:
    """The mask as bools in the shape of the result."""
    bits = kept[..., None] & _bit_values(vector_length(int(width)), kept)
    return bits.reshape(*kept.shape[:-1], width) != 0


def backward(options: Options, needs: Any, dh: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    f_len, g_len, ends, kept = saved
    cells = Cells(f_len, g_len, ends, options.frames, options.steps, options.rows)
    if kept is not None:
        dh = dh.masked_fill(~unpack_mask(kept, dh.shape[-1]), 0)
    wide = cells.unpack(dh).to(compute_type(dh.dtype))
    df, dg = [(wide.sum(dim) * options.scale).to(dh.dtype).contiguous() for dim in (2, 1)]
    return df if needs[0] else None, dg if needs[1] else None, None, None, None, None
