"""Modulated norms and gated sums in their spellings, and near misses."""

import copy

import pytest
import torch
from torch import nn

import apex
from tests.models.architectures import assert_alike

WIDTH = 64


class Block(nn.Module):
    """A sum and a norm in one launch, and a sum."""

    calls = 3

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.affine, self.inner = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, gate, scale, shift):
        y = gate * self.inner(x)
        x = x + y
        n = self.norm(x)
        n = n * (1 + scale) + shift
        x = x + gate * n.sin()
        return x


class Widening(Block):
    def forward(self, x, gate, scale, shift):
        y = self.inner(x)
        x = (x.float() + y * gate).type_as(x)
        n = (shift + (scale + 1) * self.affine(x.float())).type_as(x)
        return (x.float() + n.float() * gate).to(x.dtype)


class Unshifted(Block):
    calls = 1

    def forward(self, x, gate, scale, shift):
        return self.affine(x) * (1 + scale)[:, :]


class Twice(Block):
    calls = 2

    def forward(self, x, gate, scale, shift):
        n = self.norm(x)
        x = n * (1 + scale) + shift
        y = n * (1 + gate) + scale
        return x - y


class Chained(Block):
    calls = 1

    def forward(self, x, gate, scale, shift):
        n = self.norm(x)
        shift = n * (1 + scale) + shift
        y = n * (1 + gate) + shift
        return self.norm(y) * (1 + scale)


class Reusing(Block):
    """What the fused steps would skip is read again."""

    calls = 1

    def forward(self, x, gate, scale, shift):
        y = gate * x
        x = x + y
        n = self.norm(x)
        m = n * (1 + scale) + shift
        fused = self.norm(x) * (1 + scale)
        return y + n + m + fused


class Leaking(Block):
    def forward(self, x, gate, scale, shift):
        x = x + gate * self.inner(x)
        n = self.norm(x) * (1 + scale) + shift
        self.seen = x
        x = x + gate * n
        return x


class ScaledByTheSum(Block):
    def forward(self, x, gate, scale, shift):
        x = x + gate * self.inner(x)
        n = self.norm(x) * (1 + x)
        x = x + gate * n
        return x


class Rebinding(Block):
    calls = 1

    def forward(self, x, gate, scale, shift):
        self.gate = gate
        n = self.norm(x) * (1 + scale) + shift
        return x + self.gate * self.branch(n)

    def branch(self, x):
        self.gate = 2 * self.gate
        return x


class Overwriting(Block):
    calls = 0

    def forward(self, x, gate, scale, shift):
        own = 2 * scale
        n = self.norm(x) * (1 + own) + shift
        own += 1
        return self.norm(n * own) * (1 + gate)


class Viewing(Block):
    calls = 1

    def forward(self, x, gate, scale, shift):
        y, x = self.inner(x), x.mT.contiguous().mT
        x = x + gate * y
        x = x.mT.view(2, -1).view(2, 3, WIDTH)
        return self.norm(x) * (1 + scale)


class Detaching(Block):
    """The scale, the shift and the norm's parameters get no gradient, not even zeros."""

    calls = 2

    def forward(self, x, gate, scale, shift):
        x = x + gate * self.inner(x)
        n = self.affine(x) * (1 + scale) + shift
        n = n.detach()
        x = x + n
        return x


def run(module, *inputs):
    module.zero_grad()
    leaves = [x.clone().requires_grad_() for x in inputs]
    y = module(*leaves)
    if isinstance(module, Leaking):
        module.seen.retain_grad()
        leaves.append(module.seen)
    y.sin().sum().backward()
    grads = {str(at): x.grad for at, x in enumerate((*leaves, *module.parameters()))}
    return {"loss": y.detach(), **grads}


def compare(kind, device, shape, change=lambda module: None):
    plain = kind().to(device)
    nn.init.normal_(plain.affine.weight), nn.init.normal_(plain.affine.bias)
    fused = copy.deepcopy(plain)
    report = apex.fuse(fused)
    inputs = torch.randn(2, 3, WIDTH, device=device), *torch.randn(3, *shape, device=device)
    change(fused), change(plain)
    assert_alike(run(fused, *inputs), run(plain, *inputs))
    return report.calls("modulation")


@pytest.mark.parametrize("shape", [(2, 1, WIDTH), (1, 1, WIDTH), (2, 3, WIDTH)], ids=str)
@pytest.mark.parametrize("kind", [Block, *Block.__subclasses__()])
def test_spellings(kernel_device, kind, shape):
    assert compare(kind, kernel_device, shape) == (kind.calls, {})


@pytest.mark.no_launch
@pytest.mark.parametrize("shape", [(3, WIDTH), (2, 3, 1), (4, 1, 1, WIDTH), ()], ids=str)
@pytest.mark.parametrize("kind", [Block, Widening])
def test_other_broadcasts_run_the_original(kernel_device, kind, shape):
    assert compare(kind, kernel_device, shape).declined


def test_a_branch_runs_once_and_a_hooked_norm_is_called(kernel_device):
    calls = []

    def hook(module):
        module.inner.register_forward_hook(lambda *_: calls.append(1))
        module.norm.register_forward_hook(lambda _, args, y: 2 * y)

    assert compare(Block, kernel_device, (2, 1, WIDTH), hook).fused == 2 and len(calls) == 2
