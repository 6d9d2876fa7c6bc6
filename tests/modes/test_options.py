"""A remembered launch serves every call whose options are equal, so their types must not matter."""

import numpy
import pytest
import torch

from apex.contrib.xentropy import fused_cross_entropy
from apex.transformer.functional import fused_apply_rotary_pos_emb_2d
from tests.modes.cases import assert_close, cases, every_operator, step


def respelled(value, spell):
    if isinstance(value, tuple):
        return tuple([respelled(part, spell) for part in value])
    return spell(value) if isinstance(value, (int, float)) else value


@every_operator
def test_equal_options_of_another_type_come_first(name, kernel_device):
    for case in cases(name, kernel_device):
        options = case.options
        case.options = respelled(options, lambda v: int(v) if type(v) is bool else float(v))
        case.compare(step)
        case.options = options
        case.compare(step)


@pytest.mark.parametrize("spell", [numpy.array, numpy.int64, torch.tensor])
def test_an_option_in_an_array(spell, kernel_device):
    logits, labels = torch.randn(4, 8, device=kernel_device), torch.arange(4, device=kernel_device)
    exact = torch.nn.functional.cross_entropy(logits.double(), labels, ignore_index=2)
    assert_close([fused_cross_entropy(logits, labels, ignore_index=spell(2))], [exact])


def test_an_option_in_a_tensor_that_changes(kernel_device):
    x, tables = torch.randn(1, 6, 1, 16), torch.randn(4, 1, 3, 1, 8)
    grid = torch.tensor([2, 3])
    sides = grid.unbind()
    for _ in range(2):
        found = fused_apply_rotary_pos_emb_2d(
            x.to(kernel_device), *sides, *tables.to(kernel_device)
        )
        exact = fused_apply_rotary_pos_emb_2d(x.double(), *grid.tolist(), *tables)
        assert_close([found], [exact])
        grid.copy_(grid.flip(0))


@pytest.mark.no_launch
@pytest.mark.parametrize("bad", [None, 2.5])
def test_an_option_of_the_wrong_type_is_named(bad, kernel_device):
    logits, labels = torch.randn(4, 8, device=kernel_device), torch.arange(4, device=kernel_device)
    with pytest.raises(TypeError, match=f"ignore_index must be of type int, got {bad}"):
        fused_cross_entropy(logits, labels, ignore_index=bad)
