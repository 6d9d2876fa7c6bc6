"""The convolution that cuts images into patches, against the same in fp64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import apex
from apex._fuse.swap import class_forward

pytestmark = pytest.mark.no_launch


def results(module, x):
    x = x.detach().to(module.weight.dtype).requires_grad_()
    y = module(x)
    return y, *torch.autograd.grad(y.sin().sum(), (x, *module.parameters()))


def compare(module, x):
    """Returns whether the call went without a convolution."""
    exact = results(copy.deepcopy(module).double(), x)
    found = results(module, x)
    assert found[0].stride() == class_forward(module)(module, x).stride() or 1 in found[0].shape
    for ours, wanted in zip(found, exact):
        assert (ours - wanted).norm() <= 2e-2 * wanted.norm()
    return "Convolution" not in found[0].grad_fn.name()


@given(data=st.data())
def test_any_patches(kernel_device, data):
    high, wide = (data.draw(st.integers(8, 16)) for _ in range(2))
    batch, channels, down, across = (data.draw(st.integers(1, 4)) for _ in range(4))
    module = nn.Conv2d(channels, 24, (high, wide), (high, wide), bias=data.draw(st.booleans()))
    assert apex.fuse(module.to(kernel_device, torch.bfloat16)).swapped == {"": "patch embedding"}
    x = torch.randn(batch, channels, down * high, across * wide).to(module.weight)
    assert compare(module, x)


@pytest.mark.parametrize("sides", [(2, 8, 10), (6, 16, 30)])
def test_patches_of_a_video(kernel_device, sides):
    module = nn.Conv3d(3, 24, (2, 8, 10), (2, 8, 10)).to(kernel_device, torch.bfloat16)
    assert apex.fuse(module).swapped == {"": "patch embedding"}
    assert compare(module, torch.randn(5, 3, *sides).to(module.weight))


def test_other_calls_stay_convolutions(kernel_device):
    module = nn.Conv2d(3, 24, 8, 8).to(kernel_device, torch.bfloat16)
    apex.fuse(module)
    x = torch.randn(2, 3, 16, 24).to(module.weight)
    for other in (x[:, :, :15].contiguous(), x.contiguous(memory_format=torch.channels_last)):
        assert not compare(module, other)
    assert module(x[0]).shape == (24, 2, 3)
    for name, value in (("padding", (1, 1)), ("stride", (4, 4)), ("dilation", (2, 2))):
        changed = copy.deepcopy(module)
        setattr(changed, name, value)
        assert not compare(changed, x)
    assert not compare(module.float(), x.float())


def test_one_channel_keeps_its_layout(kernel_device):
    module = nn.Conv2d(1, 24, 8, 8).to(kernel_device, torch.bfloat16)
    apex.fuse(module)
    x = torch.randn(2, 1, 16, 24).to(module.weight)
    assert not compare(module, x.to(memory_format=torch.channels_last))
    assert not compare(module.to(memory_format=torch.channels_last), x)


def test_a_bias_that_the_forward_leaves_out(kernel_device):
    class Unbiased(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight, None)

    module = Unbiased(3, 24, 8, 8).to(kernel_device, torch.bfloat16)
    assert apex.fuse(module).swapped
    assert not module(torch.zeros(2, 3, 16, 24).to(module.weight)).any()


def test_a_later_parametrization_runs_once(kernel_device):
    module, calls = nn.Conv2d(3, 24, 8, 8).to(kernel_device, torch.bfloat16), []
    apex.fuse(module)
    change = nn.Tanh()
    nn.utils.parametrize.register_parametrization(module, "weight", change)
    x = torch.randn(2, 3, 16, 24).to(module.bias)
    change.register_forward_hook(lambda *args: calls.append(args))
    module(x)
    assert len(calls) == 1


@pytest.mark.parametrize("side", [3, 8])
def test_a_lazy_convolution_is_not_swapped(side):
    assert not apex.fuse(nn.LazyConv2d(8, side, side)).swapped


@pytest.mark.parametrize("sizes", [(3, 8, 8, 4), (3, 8, 2, 2), (64, 8, 8, 8), (3, 8, 8, 8, 1)])
def test_other_convolutions_are_not_swapped(sizes):
    assert not apex.fuse(nn.Conv2d(*sizes)).swapped
