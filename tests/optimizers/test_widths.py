"""Widths that depend on the group, or on the weight."""

import pytest
import torch

from apex.optimizers import FusedAdam, FusedMuon
from tests.optimizers.oracle import assert_same, give_grads, make_params, train

BF16, F32 = torch.bfloat16, torch.float32
SHAPES = [(64, 64)] * 3


def widths(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [optimizer.state[param].values() for param in params]
    return [min(8 * tensor.element_size() for tensor in state) for state in states]


def test_each_group_has_its_own_width(device):
    def made(params):
        groups = [{"params": params[:1], "state_bits": 32}, {"params": params[1:2]}]
        return FusedAdam([*groups, {"params": params[2:], "state_bits": 16}], state_bits=8)

    params, expected = (make_params(device, shapes=SHAPES) for _ in range(2))
    optimizer = made(params)
    apart = [FusedAdam([param], state_bits=bits) for param, bits in zip(expected, (32, 8, 16))]
    for seed in range(3):
        give_grads(params, seed), give_grads(expected, seed)
        for each in (optimizer, *apart):
            each.step()
        saved, optimizer = optimizer.state_dict(), made(params)
        optimizer.load_state_dict(saved)
    assert widths(optimizer) == [32, 8, 16]
    assert_same(params, expected)

    wide = FusedAdam([{"params": [param]} for param in params])
    wide.load_state_dict(saved)
    train(wide, [3])
    assert widths(wide) == [32] * 3


@pytest.mark.parametrize("kind", [FusedAdam, FusedMuon])
@pytest.mark.parametrize(("dtype", "bits"), [(F32, 32), (BF16, 16)])
def test_auto_looks_at_the_weights_when_it_makes_their_state(kind, dtype, bits, device):
    """accelerate widens a bf16 model for FSDP2 after the optimizer has been built."""
    params = make_params(device, BF16, SHAPES)
    optimizer = kind(params, state_bits="auto")
    for param in params:
        param.data = param.data.to(dtype)
    expected = [param.detach().clone() for param in params]
    train(optimizer, range(2)), train(kind(expected, state_bits=bits), range(2))
    assert widths(optimizer) == [bits] * 3
    assert_same(params, expected)


def test_auto_gives_a_mixed_model_pytorch_s_widths(device):
    params = [*make_params(device, BF16, [(8,)]), *make_params(device, F32, [(8,)])]
    ours, theirs = FusedAdam(params, state_bits="auto"), torch.optim.AdamW(params)
    train(ours, [0]), train(theirs, [0])
    assert widths(ours) == [16, 32]
    ours.load_state_dict(theirs.state_dict())
    assert widths(ours) == [16, 32]
