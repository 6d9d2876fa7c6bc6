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

    def times_experts(self, blocks: Tensor, weights: Tensor) -> Tensor:
        return torch.bmm(blocks, weights.index_select(0, self.owners).transpose(1, 2))

    def first_layer(self, x: Tensor, gate_up: Tensor) -> Tensor:
        by_pair = x.unsqueeze(-2).expand(*x.shape[:-1], self.choices, x.shape[-1]).flatten(0, -2)
        return self.times_experts(self.to_blocks(by_pair), gate_up)


def _picked(rows: Tensor, numbers: Tensor) -> Tensor:
    """The rows with these numbers, counted from 1. Number 0 gives zeros."""
    return functional.pad(rows, (0, 0, 1, 0)).index_select(0, numbers)


def forward(
    options: Any, x: Tensor, indices: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    indices = in_range("expert_indices", indices, 0, down.shape[0])
    routing, wide, mid = _Routing(indices, down.shape[0]), compute_type(x.dtype), down.shape[2]
    both = routing.first_layer(x, gate_up).to(wide)
    gated = activate(both[..., :mid], options.activation) * both[..., mid:]
    h = routing.to_blocks(shares.flatten()[:, None].to(wide)) * gated
    rows = routing.to_pairs(routing.times_experts(h.to(x.dtype), down))
    return rows.reshape(*indices.shape, x.shape[-1]).sum(-2)


def extras(options: Any, needs: Needs, x: Tensor, indices: Tensor, *others: Tensor) -> Tensors:
    """The first layer's rows, sorted by expert; each pair's row; and where each expert's end."""
    if not any(needs):
        return None, None, None
    routing = _Routing(indices, others[1].shape[0])
    counts = routing.chosen.sum(0)
    rows = routing.rows_from(counts.cumsum(0) - counts)
    slots = rows.new_zeros(1 + routing.pairs).scatter(0, rows, routing.slots)
    both = _picked(routing.first_layer(x, others[1]).flatten(0, 1), slots[1:])
    return both, (rows - 1).int(), counts.cumsum(0).int()
