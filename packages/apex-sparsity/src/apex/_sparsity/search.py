"""Searches for the order of a matrix's columns that keeps the most magnitude under 2:4 pruning.

A group is four neighbouring columns, and a move trades one or two columns between two groups, which
covers all 35 ways to regroup them. The two largest of a >= b >= c and x sum to a + max(b, x), and
those of p >= q and u >= v to max(p, v) + max(q, u). Since 2 max(x, y) = x + y + |x - y|, the gains
of all moves follow from L1 distances, which `torch.cdist` finds without a large temporary.
"""

from __future__ import annotations

import copy
from itertools import combinations

import torch
from torch import Tensor

# Pair 5 - i holds the columns that pair i does not.
_PAIRS = list(combinations(range(4), 2))
_TRADES: list[tuple[tuple[int, ...], tuple[int, ...]]]
_TRADES = [((i,), (j,)) for i in range(4) for j in range(4)]
_TRADES += [(ours, theirs) for ours in _PAIRS for theirs in _PAIRS]
# A gain below this share of the groups' magnitude may be a rounding error.
_NOISE = 1e-5
_MOST_ROUNDS = 500
_PAIRS_AT_ONCE = 2**19


def kept(matrix: Tensor) -> float:
    """The sum of the magnitudes that 2:4 pruning keeps. A short last group is padded with zeros."""
    groups = torch.nn.functional.pad(matrix.abs(), (0, -matrix.shape[-1] % 4)).reshape(-1, 4)
    a, b, c, d = groups.unbind(1)
    first = torch.maximum(torch.maximum(a, b), torch.minimum(c, d))
    second = torch.maximum(torch.minimum(a, b), torch.maximum(c, d))
    return float(first.sum(dtype=torch.float64) + second.sum(dtype=torch.float64))


def best_order(matrix: Tensor, seed: int, escapes: int | None = None) -> Tensor:
    """An order, for `matrix[:, order]`, that is never worse than the present one.

    After it reaches an order that no move improves, the search makes `escapes` attempts to leave it
    by shuffling a few groups. That pays in small matrices, so by default large ones get none.
    """
    if matrix.dim() != 2 or matrix.shape[1] % 4:
        raise ValueError(f"the matrix must have shape [rows, 4 * n], got {tuple(matrix.shape)}")
    matrix = matrix.detach().float().abs()
    if not matrix.isfinite().all():
        raise ValueError("the matrix must be finite, but it holds an infinity or a NaN")
    identity = torch.arange(matrix.shape[1], device=matrix.device)
    if matrix.shape[1] < 8 or not len(matrix):
        return identity
    best = _Search(matrix)
    # Trading single columns finds most of the gain at a fifth of the cost.
    for pairs in (False, True):
        best.descend(identity[: len(best.groups)], pairs)
    most = kept(matrix[:, best.groups.flatten()])
    generator = torch.Generator().manual_seed(seed)
    for _ in range(min(100, 2**20 // matrix.numel()) if escapes is None else escapes):
        trial = best.clone()
        trial.descend(trial.shuffle(generator), pairs=True)
        found = kept(matrix[:, trial.groups.flatten()])
        if found > most:
            best, most = trial, found
    return best.groups.flatten() if most > kept(matrix) else identity


def _after(ours: tuple[int, ...], theirs: tuple[int, ...]) -> list[int]:
    """The order of two groups' eight columns after a trade."""
    order = list(range(8))
    for i, j in zip(ours, theirs):
        order[i], order[4 + j] = 4 + j, i
    return order


class _Search:
    """The columns of each group, and the best move between any two groups with its gain."""

    def __init__(self, matrix: Tensor) -> None:
        count, device = matrix.shape[1] // 4, matrix.device
        self.columns = matrix.t().contiguous()
        self.groups = torch.arange(4 * count, device=device).view(count, 4)
        self.gains = matrix.new_zeros(count, count)
        self.moves = self.groups.new_zeros(count, count)
        self.orders = self.groups.new_tensor([_after(*trade) for trade in _TRADES])
        self.mirrors = self.groups.new_tensor([_TRADES.index(trade[::-1]) for trade in _TRADES])
        self.pairs = self.groups.new_tensor(_PAIRS)

    def clone(self) -> _Search:
        twin = copy.copy(self)
        twin.groups, twin.gains = self.groups.clone(), self.gains.clone()
        twin.moves = self.moves.clone()
        return twin

    def shuffle(self, generator: torch.Generator) -> Tensor:
        """Mix the columns of four random groups, and return those groups."""
        chosen = torch.randperm(len(self.groups), generator=generator)[:4].to(self.groups)
        order = torch.randperm(4 * len(chosen), generator=generator).to(self.groups)
        self.groups[chosen] = self.groups[chosen].flatten()[order].view(-1, 4)
        return chosen

    def descend(self, changed: Tensor, pairs: bool) -> None:
        """Make the best moves, many at a time, until none gains."""
        for _ in range(_MOST_ROUNDS):
            self._rate(changed, pairs)
            left, right = self._match()
            if not len(left):
                return
            both = torch.cat([self.groups[left], self.groups[right]], 1)
            both = both.gather(1, self.orders[self.moves[left, right]])
            self.groups[left], self.groups[right] = both[:, :4], both[:, 4:]
            changed = torch.cat([left, right])

    def _rate(self, changed: Tensor, pairs: bool) -> None:
        """Renew the gains and moves between the `changed` groups and all others."""
        x = self.columns[self.groups]
        count, sums = len(x), x.sum(2)
        _, second, third, _ = x.sort(1, descending=True).values.split(1, 1)
        # For each column, the median of its three neighbours, and its distance from that.
        medians = torch.where(x >= second, third, second)
        own = (x - medians).abs().sum(2)
        if pairs:
            u, v = x[:, self.pairs[:, 0]], x[:, self.pairs[:, 1]]
            high, low = torch.maximum(u, v), torch.minimum(u, v)
            falling, rising = torch.cat([high, low], 2), torch.cat([low, high], 2)
            whole = (falling[:, 0] - rising[:, 5]).abs().sum(1)
        noise = _NOISE * sums.sum(1)
        for some in changed.split(max(1, _PAIRS_AT_ONCE // count)):
            traded = _distances(medians[some], x) + _distances(x[some], medians)
            gains = (traded - own[some, None, :, None] - own[:, None]).flatten(2)
            if pairs:
                joined = _distances(falling[some], rising).flip(2)
                before = (whole[some, None] + whole)[..., None]
                gains = torch.cat([gains, (joined + joined.flip(2, 3)).flatten(2) - before], 2)
            gain, move = gains.max(2)
            gain -= noise[some, None] + noise
            self.gains[some], self.moves[some] = gain, move
            self.gains[:, some], self.moves[:, some] = gain.t(), self.mirrors[move].t()

    def _match(self) -> tuple[Tensor, Tensor]:
        """Disjoint pairs of groups that gain. Two groups pair up if each is the other's best."""
        gains = torch.minimum(self.gains, self.gains.t()).fill_diagonal_(0)
        partners = everyone = torch.arange(len(gains), device=gains.device)
        for _ in range(len(gains).bit_length() - 1):
            gain, choice = gains.max(1)
            mutual = (gain > 0) & (choice[choice] == everyone)
            partners = torch.where(mutual, choice, partners)
            gains.masked_fill_(mutual[:, None] | mutual, 0)
        left = everyone[partners > everyone]
        return left, partners[left]


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """The L1 distance between a[g, i] and b[h, j], at [g, h, i, j]."""
    flat = torch.cdist(a.flatten(0, 1), b.flatten(0, 1), p=1)
    return flat.view(*a.shape[:2], *b.shape[:2]).transpose(1, 2)
