"""The masks and the search, against brute force."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.contrib.sparsity import create_mask, sparse_masklib
from apex.contrib.sparsity.permutation_search_kernels import (
    accelerated_search_for_good_permutation as search,
)
from apex.contrib.sparsity.permutation_search_kernels import sum_after_2_to_4
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS

TIES = ["0101", "1100", "0110", "1010", "1001", "0011"]


def kept(matrix):
    return matrix.double().abs().reshape(-1, 4).topk(2).values.sum().item()


def row_mask(row):
    values, mask = [abs(x) for x in row] + [0] * 3, []
    for at in range(0, len(row), 4):
        mask += max(TIES, key=lambda bits: sum(int(b) * x for b, x in zip(bits, values[at:])))
    return [int(bit) for bit in mask[: len(row)]]


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=5),
    st.sampled_from(FLOAT_DTYPES),
    st.sampled_from(list(LAYOUTS.values())),
)
def test_any_rank_width_and_tie(real_device, shape, dtype, layout):
    weight = layout(torch.randint(-3, 4, shape).to(real_device, dtype))
    mask, dim = create_mask(weight), min(1, len(shape) - 1)
    assert (mask.shape, mask.dtype, mask.device) == (weight.shape, dtype, weight.device)
    rows, found = (t.movedim(dim, -1).reshape(-1, shape[dim]).tolist() for t in (weight, mask))
    assert found == [row_mask(row) for row in rows]


def test_the_best_blocks(real_device):
    weight = torch.randn(8, 12, device=real_device)
    mask = create_mask(weight, "m4n2_2d_best")
    rows = [[int(bit) for bit in bits] for bits in TIES]
    squares = weight.new_tensor(list(itertools.product(rows, repeat=4)))
    squares = squares[(squares.sum(1) == 2).all(1)]
    for i, j in itertools.product((0, 4), (0, 4, 8)):
        best = (squares * weight[i : i + 4, j : j + 4].abs()).sum((1, 2)).argmax()
        assert torch.equal(mask[i : i + 4, j : j + 4], squares[best])
    assert create_mask(weight[:7, :5], "m4n2_2d_best")[:4, :4].equal(mask[:4, :4])


@pytest.mark.parametrize("shape", [(10, 9, 1, 1), (4, 8, 2, 3), (3, 8, 1, 1)])
def test_greedy_blocks(real_device, shape):
    weight = torch.randn(shape)
    matrix = weight.permute(2, 3, 0, 1).flatten(0, 2).abs()
    expected = torch.ones_like(matrix)
    for i, j in itertools.product(range(0, len(matrix) - 3, 4), range(0, shape[1] - 3, 4)):
        block = expected[i : i + 4, j : j + 4].zero_()
        for place in matrix[i : i + 4, j : j + 4].flatten().argsort(descending=True).tolist():
            row, col = divmod(place, 4)
            block[row, col] = block[row].sum() < 2 and block[:, col].sum() < 2
    mask = create_mask(weight.to(real_device), "m4n2_2d_greedy").cpu()
    assert torch.equal(mask.permute(2, 3, 0, 1).flatten(0, 2), expected)


def test_patterns_are_attributes(monkeypatch):
    weight = torch.arange(8.0)
    with pytest.raises(ValueError, match="got 'eighths'"):
        create_mask(weight, "eighths")
    pattern = lambda matrix, density: sparse_masklib.mn_1d_best(matrix, 8, 1)  # noqa: E731
    monkeypatch.setattr(sparse_masklib, "eighths", pattern, raising=False)
    assert create_mask(weight, "eighths").tolist() == [0] * 7 + [1]


def test_the_search_is_good_and_repeats(real_device):
    matrix = torch.randn(32, 32, device=real_device)
    order = search(matrix)
    assert sorted(order) == list(range(32))
    assert kept(matrix[:, order]) >= 0.77 * matrix.abs().sum()
    assert search(matrix) == order
    assert kept(matrix[:, order][:, search(matrix[:, order], {"escape_attempts": 3})]) >= kept(
        matrix[:, order]
    )


@pytest.mark.parametrize("shape", [(5, 8), (24, 12), (9, 24)])
def test_no_regrouping_of_two_groups_gains(real_device, shape):
    matrix = torch.randn(shape)
    groups = matrix[:, search(matrix.to(real_device), {"escape_attempts": 0})].split(4, 1)
    for pair in itertools.combinations(groups, 2):
        both = torch.cat(pair, 1)
        for left in itertools.combinations(range(8), 4):
            order = [*left, *(i for i in range(8) if i not in left)]
            assert kept(both[:, order]) <= kept(both) * (1 + 1e-4)


def test_arrays_and_bad_matrices():
    matrix = torch.randn(3, 8)
    assert sum_after_2_to_4(matrix.numpy()) == pytest.approx(kept(matrix))
    assert search(torch.zeros(2, 8).numpy()) == list(range(8))
    for bad in (matrix[:, :6], matrix / 0):
        with pytest.raises(ValueError, match="the matrix must"):
            search(bad)
