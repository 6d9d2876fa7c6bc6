"""A small model, and the loops that the tests run it in."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from apex import amp
from apex._amp import casting, decorators, scaler
from apex._core import compat

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
LEVELS = ["O0", "O1", "O2", "O3"]


def reset_amp():
    casting.deactivate()
    scaler.read_checks()
    decorators._registered.clear()
    vars(amp._amp_state).clear()
    amp._amp_state.__init__()


def need_fp16(device):
    if device.type == "cpu" and not compat.HAS_CPU_FP16_AUTOCAST:
        pytest.skip("this PyTorch has no fp16 operations on the CPU")


def network(device, seed=0):
    need_fp16(device)
    torch.manual_seed(seed)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 4)
    return nn.Sequential(*layers).to(device)


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9)


def adam(params):
    return torch.optim.Adam(params, lr=0.01)


def prepared(device, level, make_optimizer=sgd, seed=0, **options):
    """Starts at a scale that the network does not overflow at."""
    model = network(device, seed)
    options = {"verbosity": 0, "max_loss_scale": 1024.0, **options}
    return amp.initialize(model, make_optimizer(model.parameters()), opt_level=level, **options)


def loss_of(model, step=0, dtype=F32):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(32, 8, generator=generator).to(next(model.parameters()).device, dtype)
    return functional.mse_loss(model(x).to(dtype), x[:, :4].sin())


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, step)
        backward(loss, optimizer)
        optimizer.step()
        losses.append(loss.item())
    return losses


def exact_losses(device, make_optimizer, steps):
    """The same training in fp64, without amp."""
    model = network(device).double()
    optimizer, losses = make_optimizer(model.parameters()), []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, step, torch.float64)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


class Weights(nn.Module):
    """The gradient of `forward(slope)` is `slope` in every element, so results are exact."""

    def __init__(self, device, value=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4,), value, device=device))
        self.norm = nn.BatchNorm1d(2).to(device)  # Stays fp32 at O2.

    def forward(self, slope):
        return sum(param.float().sum() for param in self.parameters()) * slope


def weights(device, level, value=1.0, **options):
    if level == "O1":
        need_fp16(device)
    model = Weights(device, value)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    return amp.initialize(model, optimizer, opt_level=level, **{"verbosity": 0, **options})


def distinct(tensors):
    return {value for tensor in tensors for value in tensor.flatten().tolist()}


def grads(optimizer):
    """The distinct values in the gradients that the optimizer would use."""
    return distinct(param.grad for param in amp.master_params(optimizer))


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
