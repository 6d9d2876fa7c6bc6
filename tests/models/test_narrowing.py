"""A norm writes 16 bits only where linear layers under autocast alone read it."""

import copy

import pytest
import torch
from torch import nn

import apex
from apex._core.compat import TORCH_VERSION
from tests.models import layers
from tests.models.architectures import assert_alike, batch_for, build, outcome
from tests.models.layers import WIDTH


def project(module, x, other=None):
    other = x if other is None else other
    return module.first(x) + module.second(other[:, : x.shape[1]])


class Reader(nn.Module):
    is_narrow = True

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, flag, x=None):
        y = project(self, x)
        x = y.sin()
        return x.view(x.shape)


class Wide(Reader):
    is_narrow = False

    def forward(self, flag, x=None):
        y = self.first(x)
        if flag:
            y = x
        return y * 1


class AskingTheDtype(Wide):
    def forward(self, flag, x=None):
        return self.first(x).to(x.dtype)


class Returning(Wide):
    def forward(self, flag, x=None):
        return x


class Storing(Wide):
    def forward(self, flag, x=None):
        self.kept = [x]
        return self.kept.pop()


class Closing(Wide):
    def forward(self, flag, x=None):
        return (lambda: x)()


class Looping(Wide):
    def forward(self, flag, x=None):
        y = None
        for _ in range(2):
            y, x = x, y
        return x


class WithoutAutocast(Wide):
    def forward(self, flag, x=None):
        with torch.autocast(x.device.type, enabled=False):
            return self.first(x)


class Spreading(Wide):
    def forward(self, flag, **given):
        return given["x"]


class Decorated(Wide):
    forward = layers.doubled(Reader.forward)


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.reader = nn.LayerNorm(WIDTH), kind()

    def forward(self, x):
        y = self.norm(x)
        return self.reader(True, x=y)


def compare(kind, device, change=lambda module: None):
    plain, found = Layer(kind).to(device), []
    fused, x = copy.deepcopy(plain), torch.randn(2, 3, WIDTH, device=device)
    report = apex.fuse(fused)
    for module in (fused, plain):
        change(module)
        with torch.autocast(device.type, torch.bfloat16):
            y = module(x)
        y.sum().backward()
        found.append({"loss": y, **{name: p.grad for name, p in module.named_parameters()}})
    assert_alike(*found, 1e-4 if y.dtype is torch.float32 and kind is not AskingTheDtype else 3e-2)
    return report.calls("narrow norm").fused


@pytest.mark.parametrize("kind", [Reader, Wide, *Wide.__subclasses__()])
def test_readers(kernel_device, kind):
    assert compare(kind, kernel_device) == kind.is_narrow


@pytest.mark.skipif(TORCH_VERSION < (2, 0), reason="such hooks need PyTorch 2.0")
@pytest.mark.parametrize("name", ["reader", "reader.second"])
def test_a_hook_sees_fp32(kernel_device, name):
    seen = []

    def hook(module):
        module.get_submodule(name).register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(kwargs.get("x", args[0]).dtype), with_kwargs=True
        )

    assert compare(Reader, kernel_device, hook) == 0 and seen == [torch.float32] * 2


def test_a_reader_that_is_replaced_later(kernel_device):
    assert not compare(Reader, kernel_device, lambda m: setattr(m.reader, "first", nn.Tanh()))


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_both_norms_of_each_layer(kernel_device, name):
    plain, batch = build(name, kernel_device), batch_for(name, kernel_device)
    fused = copy.deepcopy(plain)
    report = apex.fuse(fused)
    with torch.autocast(kernel_device.type, torch.bfloat16):
        assert_alike(outcome(fused, batch), outcome(plain, batch), 0.1)
    assert report.calls("narrow norm") == (2 * plain.config.num_hidden_layers, {})
