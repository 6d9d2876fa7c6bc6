"""The group batch norms against the formula for the joined batch, alone and on two real ranks."""

import copy
import itertools

import pytest
import torch
from torch import nn

from apex.contrib.cudnn_gbn import GroupBatchNorm2d
from apex.contrib.groupbn import BatchNorm2d_NHWC
from tests.parallel.ranks import mine
from tests.vision.checking import assert_near, outcome

pytestmark = pytest.mark.no_launch  # The kernels are PyTorch's.

CHANNELS = 5
LAYERS = [
    lambda size: BatchNorm2d_NHWC(CHANNELS, bn_group=size),
    lambda size: BatchNorm2d_NHWC(CHANNELS, True, size, 1, 0, True),
    lambda size: GroupBatchNorm2d(CHANNELS, size, eps=1e-2, momentum=0.7),
    lambda size: GroupBatchNorm2d(CHANNELS, size, affine=False, momentum=None),
    lambda size: GroupBatchNorm2d(CHANNELS, size, track_running_stats=False),
]


def check(device, sizes, make, dtype):
    """Two training steps and an evaluation. `sizes` are the batches of the group's ranks."""
    layer = copy.deepcopy(make(len(sizes))).to(device)
    for param in layer.parameters():
        nn.init.uniform_(param, 0.5, 1.5)
    share = (lambda t: mine(t, sizes)) if len(sizes) > 1 else (lambda t: t)
    params = [param.detach().double().cpu().requires_grad_() for param in layer.parameters()]
    running = [torch.zeros(CHANNELS).double(), torch.ones(CHANNELS).double()]
    for step in (1, 2, 3)[: 2 + layer.track_running_stats]:
        layer.train(step < 3)
        x, z, dy = torch.randn(3, sum(sizes), 3, 2, CHANNELS).to(dtype).double()
        x.requires_grad_()
        mean, variance = (x.mean((0, 1, 2)), x.var((0, 1, 2), False)) if step < 3 else running
        y = (x - mean) / (variance + layer.eps).sqrt()
        y = y * params[0] + params[1] if params else y
        own = share(x).detach().to(device, dtype).requires_grad_()
        if isinstance(layer, GroupBatchNorm2d):
            found = layer(own.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        elif layer.fuse_relu:
            y, found = (y + z).relu(), layer(own, share(z).to(own))
        else:
            found = layer(own)
        assert found.dtype == dtype
        exact = outcome(y, [x, *params], dy)
        found = outcome(found, [own, *layer.parameters()], share(dy))
        for ours, expected in zip(found[:2], exact):
            assert_near(ours, share(expected))
        if step < 3:
            for ours, expected in zip(found[2:], exact[2:]):
                assert_near(ours.to(dtype), expected / len(sizes))
            for kept, new in zip(running, (mean, x.var((0, 1, 2), True))):
                kept.lerp_(new.detach(), layer.momentum or 1 / step)
    if layer.track_running_stats:
        assert_near(layer.running_var, running[1])
        assert layer.num_batches_tracked == (2 if layer.momentum is None else 0)


def check_all(device, sizes):
    for make, dtype in itertools.product(LAYERS, (torch.float32, torch.bfloat16)):
        check(device, sizes, make, dtype)


def test_alone(real_device):
    check_all(real_device, [4])


@pytest.mark.parametrize("sizes", [[3, 3], [5, 1], [4]], ids=["equal", "unequal", "apart"])
def test_two_ranks(two_ranks, real_device, sizes):
    two_ranks(check_all, real_device, sizes)


def refuse_three_ranks():
    with pytest.raises(AssertionError, match="must divide 2, the ranks, got 3"):
        GroupBatchNorm2d(CHANNELS, 3)


def test_bad_arguments(two_ranks):
    two_ranks(refuse_three_ranks)
    x = torch.randn(2, 3, 3, CHANNELS)
    with pytest.raises(RuntimeError, match=r"must come after torch\.distributed"):
        BatchNorm2d_NHWC(CHANNELS, bn_group=2)
    with pytest.raises(AssertionError, match="pass fuse_relu=True"):
        BatchNorm2d_NHWC(CHANNELS)(x, x)
    with pytest.raises(ValueError, match="5 channels in dimension 1"):
        GroupBatchNorm2d(CHANNELS, 1)(x)


def test_keys_and_autocast(real_device):
    layer = GroupBatchNorm2d(CHANNELS, 1).to(real_device)
    keys = list(nn.BatchNorm2d(CHANNELS).state_dict())
    assert list(layer.state_dict()) == list(BatchNorm2d_NHWC(CHANNELS).state_dict()) == keys
    with torch.autocast(real_device.type, torch.bfloat16):
        assert layer(torch.randn(2, CHANNELS, 3, 3, device=real_device)).dtype == torch.bfloat16
