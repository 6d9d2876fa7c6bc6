"""Masks that keep n of every m weights. A pattern is a function of a matrix and a density."""

from __future__ import annotations

import functools
from itertools import combinations, product
from typing import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

import apex._sparsity  # noqa: F401

# Apex gives a tie to the first of these.
_TWO_OF_FOUR = [(1, 3), (0, 1), (1, 2), (0, 2), (0, 3), (2, 3)]


def create_mask(tensor: Tensor, pattern: str = "m4n2_1d", density: float = 0.5) -> Tensor:
    """1 for each weight to keep and 0 for the others, in the shape and dtype of `tensor`.

    The groups lie along dimension 1, or along a vector. `pattern` names a function of this module.
    """
    function = pattern_named(pattern)
    if not tensor.dim():
        raise ValueError("tensor must have at least one dimension, got a scalar")
    mask = torch.empty_like(tensor)
    if tensor.numel():
        rank = tensor.dim()
        order = {1: [0], 3: [0, 2, 1]}.get(rank, [*range(2, rank), 0, 1])
        view = tensor.detach().permute(order)
        matrix = view.reshape(-1, view.shape[-1]).float()
        mask.permute(order).copy_(function(matrix, density).reshape(view.shape))
    return mask


def pattern_named(pattern: str) -> Callable[[Tensor, float], Tensor]:
    function: Callable[[Tensor, float], Tensor] | None = globals().get(pattern)
    if not callable(function) or pattern in _NO_PATTERNS:
        raise ValueError(
            f"pattern must be 'm4n2_1d', 'm4n2_2d_greedy' or 'm4n2_2d_best', got {pattern!r}"
        )
    return function


def m4n2_1d(mat: Tensor, density: float) -> Tensor:
    return mn_1d_best(mat, 4, 2)


def m4n2_2d_greedy(mat: Tensor, density: float) -> Tensor:
    return mn_2d_greedy(mat, 4, 2)


def m4n2_2d_best(mat: Tensor, density: float) -> Tensor:
    return mn_2d_best(mat, 4, 2)


def mn_1d_best(matrix: Tensor, m: int, n: int) -> Tensor:
    """Of each m neighbours in a row, keep the n largest. Zeros pad a short last group."""
    padded = pad(matrix, (0, -matrix.shape[1] % m))
    return _best(padded.reshape(-1, m), _rows(m, n)).view(padded.shape)[:, : matrix.shape[1]]


def mn_2d_best(matrix: Tensor, m: int, n: int) -> Tensor:
    """In each m by m block, keep the most magnitude with n weights in every row and column."""
    rows, cols = matrix.shape
    padded = pad(matrix, (0, -cols % m, 0, -rows % m))
    blocks = _blocks(padded, m)
    mask = _best(blocks.reshape(-1, m * m), _squares(m, n)).view(blocks.shape)
    return mask.transpose(1, 2).reshape(padded.shape)[:rows, :cols]


def mn_2d_greedy(matrix: Tensor, m: int, n: int) -> Tensor:
    """In each m by m block, by falling magnitude, keep a weight unless its row or column has n.

    Partial blocks stay dense.
    """
    mask = torch.ones_like(matrix, dtype=torch.float32)
    blocks = _blocks(matrix, m)
    ranking = blocks.reshape(-1, m * m).abs().sort(dim=1, descending=True, stable=True).indices
    keep = mask.new_zeros(len(ranking), m, m)
    each = torch.arange(len(ranking), device=matrix.device)
    for place in ranking.unbind(1):
        row, col = place.div(m, rounding_mode="floor"), place % m
        free = (keep[each, row].sum(1) < n) & (keep[each, :, col].sum(1) < n)
        keep[each, row, col] = free.float()
    _blocks(mask, m).copy_(keep.view(blocks.shape))
    return mask


def _blocks(matrix: Tensor, m: int) -> Tensor:
    """A view of the whole blocks, as [block row, block column, m, m]."""
    rows, cols = matrix.shape[0] // m, matrix.shape[1] // m
    return matrix[: rows * m, : cols * m].view(rows, m, cols, m).transpose(1, 2)


def _rows(m: int, n: int) -> list[list[int]]:
    choices = _TWO_OF_FOUR if (m, n) == (4, 2) else list(combinations(range(m), n))
    return [[int(place in choice) for place in range(m)] for choice in choices]


@functools.lru_cache(maxsize=None)
def _squares(m: int, n: int) -> list[list[int]]:
    squares = product(_rows(m, n), repeat=m)
    valid = [square for square in squares if all(sum(col) == n for col in zip(*square))]
    return [[bit for row in square for bit in row] for square in valid]


def _best(groups: Tensor, masks: Sequence[Sequence[int]]) -> Tensor:
    """Sums are in fp64, which neither autocast nor TF32 rounds."""
    table = groups.new_tensor(masks, dtype=torch.float64)
    parts = groups.abs().nan_to_num().split(2**18)
    return table.float()[torch.cat([(part.double() @ table.t()).argmax(1) for part in parts])]


# A program may add patterns to this module, but what else it holds now is none.
_NO_PATTERNS = {name for name in globals() if not name.startswith("m4n2_")}
