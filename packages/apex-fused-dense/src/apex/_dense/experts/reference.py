"""The experts in plain PyTorch.

No shape depends on the routing, so it can be traced and exported. For that, each expert's rows are
padded to whole blocks of one size, and each block gets a copy of its expert's weights. The padding
and the copies come to at most twice the rows and twice the weights.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._core.declare import Needs, Tensors
from apex._core.ranges import in_range
from apex._core.tensors import compute_type
from apex._dense.steps.plain import activate


class _Routing:
    """Sorts the pairs of a token and an expert into blocks."""

    def __init__(self, indices: Tensor, experts: int) -> None:
        self.pairs, self.choices = indices.numel(), indices.shape[-1]
        self.count = torch.arange(self.pairs, device=indices.device)
        self.chosen = (indices.flatten()[:, None] == torch.arange(experts).to(self.count)).long()
        self.size = self.pairs // experts + 1
        taken = torch.div(self.chosen.sum(0) + self.size - 1, self.size, rounding_mode="floor")
        self.slots = self.rows_from((taken.cumsum(0) - taken) * self.size)
        blocks = self.count[: 2 * experts, None]
        self.owners = (blocks >= taken.cumsum(0)[:-1]).sum(1)

    def rows_from(self, starts: Tensor) -> Tensor:
        """Each pair's row, counted from 1, if the experts begin at `starts`. 0 is for no expert."""
        return ((self.chosen.cumsum(0) + starts) * self.chosen).sum(1)

    def to_blocks(self, by_pair: Tensor) -> Tensor:
        blocks = self.owners.shape[0]
        sources = self.count.new_zeros(1 + blocks * self.size).scatter(
            0, self.slots, self.count + 1
        )
        return _picked(by_pair, sources[1:]).reshape(blocks, self.size, by_pair.shape[1])

    def to_pairs(self, blocks: Tensor) -> Tensor:
        return _picked(blocks.flatten(0, 1), self.slots)

    def layer(self, options: Any, blocks: Tensor, weights: Tensor, a: Any, b: Any) -> Tensor:
        results = self._times(blocks, weights.transpose(1, 2) if options.transposed else weights)
        return results if a is None else results + self._times(self._times(blocks, a), b)

    def _times(self, blocks: Tensor, weights: Tensor) -> Tensor:
        return torch.bmm(blocks, weights.index_select(0, self.owners).transpose(1, 2))

    def spread(self, x: Tensor) -> Tensor:
        by_pair = x.unsqueeze(-2).expand(*x.shape[:-1], self.choices, x.shape[-1]).flatten(0, -2)
        return self.to_blocks(by_pair)


def _picked(rows: Tensor, numbers: Tensor) -> Tensor:
    """The rows with these numbers, counted from 1. Number 0 gives zeros."""
    return functional.pad(rows, (0, 0, 1, 0)).index_select(0, numbers)


def _gate(options: Any, both: Tensor) -> Tensor:
    mid, limit, alpha = both.shape[-1] // 2, options.limit, options.alpha
    if not options.gated:
        return activate(alpha * both, options.activation) / alpha
    gate, up = both[..., :mid], both[..., mid:]
    if options.interleaved:
        gate, up = both[..., ::2], both[..., 1::2]
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return activate(alpha * gate, options.activation) / alpha * (up + options.up_offset)


def forward(options: Any, x: Tensor, indices: Tensor, shares: Tensor, *weights: Any) -> Tensor:
    gate_up, down, bias, *adapters = weights
    indices = in_range("expert_indices", indices, 0, down.shape[0])
    routing, wide = _Routing(indices, down.shape[0]), compute_type(x.dtype)
    both = routing.layer(options, routing.spread(x), gate_up, *adapters[:2]).to(wide)
    if bias is not None:
        both = both + bias.to(wide).index_select(0, routing.owners)[:, None]
    h = routing.to_blocks(shares.flatten()[:, None].to(wide)) * _gate(options, both)
    rows = routing.to_pairs(routing.layer(options, h.to(x.dtype), down, *adapters[2:]))
    return rows.reshape(*indices.shape, x.shape[-1]).sum(-2)


def extras(options: Any, needs: Needs, x: Tensor, indices: Tensor, *others: Any) -> Tensors:
    """The first layer's rows without the bias, by expert; each pair's row; each expert's end."""
    if not any(needs):
        return None, None, None
    _, gate_up, _, _, *adapters = others
    routing = _Routing(indices, gate_up.shape[0])
    counts = routing.chosen.sum(0)
    rows = routing.rows_from(counts.cumsum(0) - counts)
    slots = rows.new_zeros(1 + routing.pairs).scatter(0, rows, routing.slots)
    blocks = routing.layer(options, routing.spread(x), gate_up, *adapters[:2])
    return _picked(blocks.flatten(0, 1), slots[1:]), (rows - 1).int(), counts.cumsum(0).int()
