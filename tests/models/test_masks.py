"""What is read from a mask rebuilds it, or else the mask is declined."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex._fuse.rule import Unproven
from apex._models.tower.packing import sequences


@given(data=st.data())
def test_spans(device, data):
    batch, rows, cols, start = (data.draw(st.integers(1, most)) for most in (3, 9, 300, 8))
    share = data.draw(st.sampled_from([0, 0.02, 0.5, 0.99, 1]))
    mask = (torch.rand(batch, rows, start + cols) < share).to(device)[..., start:]
    seen = [row.nonzero().flatten().tolist() for row in mask.flatten(0, 1)]
    expected = [[keys[0], keys[-1], len(keys)] if keys else [cols, -1, 0] for keys in seen]
    assert sequences.SPANS(mask).flatten(1).t().tolist() == expected


def mask_of(owners, left, right):
    """`owners` numbers each position's sequence, and has 0 for padding."""
    at = torch.arange(owners.shape[1])
    ahead, query, key = at - at[:, None], owners[:, :, None], owners[:, None]
    near = (-left <= ahead) & (ahead <= right)
    return (near & (key > 0) & ((query == key) | (query == 0)))[:, None]


@settings(max_examples=150)
@given(data=st.data())
def test_whatever_is_accepted_is_right(data):
    length = data.draw(st.integers(2, 9))
    runs = st.lists(st.integers(0, 3), min_size=length, max_size=length).map(sorted)
    owners = torch.tensor(data.draw(st.lists(runs, min_size=1, max_size=3)))
    owners = owners.flip(1) if data.draw(st.booleans()) else owners
    mask = mask_of(owners, data.draw(st.integers(1, 9)), data.draw(st.sampled_from([0, 2, 9])))
    flips = data.draw(st.lists(st.integers(0, mask.numel() - 1), max_size=2))
    mask.view(-1)[flips] ^= True
    with contextlib.suppress(Unproven) if flips or not owners.any() else contextlib.nullcontext():
        found = sequences.read(mask, *owners.shape)
        numbers = torch.arange(len(found.lengths)).repeat_interleave(torch.tensor(found.lengths))
        rebuilt = torch.zeros_like(owners).view(-1).index_copy(0, found.places, numbers + 1)
        reach = (length if side is None else side for side in found.reach(None))
        rebuilt = mask_of(rebuilt.view_as(owners), *reach).view(-1, length)[found.places]
        if found.blind is not None:
            rebuilt[found.blind] = False
        assert torch.equal(rebuilt, mask.view(-1, length)[found.places])
        assert set(mask[:, 0].diagonal(0, 1, 2).flatten().nonzero().flatten().tolist()) <= set(
            found.places.tolist()
        )


def test_a_window_is_remembered_through_short_batches():
    found = sequences.read(mask_of(torch.ones(1, 4, dtype=torch.int64), 5, 0), 1, 4)
    assert [found.reach(known) for known in (None, (5, 0), (2, 0))] == [
        (None, 0),
        (5, 0),
        (None, 0),
    ]


def test_masks_of_numbers_are_declined():
    with pytest.raises(Unproven, match="sdpa"):
        sequences.read(torch.zeros(1, 1, 4, 4), 1, 4)
