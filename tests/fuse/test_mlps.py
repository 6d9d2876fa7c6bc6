"""The forms of MLPs compute what they did, as modules of their own or inside a longer forward."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import apex

pytest.importorskip("apex.fused_dense")
WIDTH = 16


class SquaredReLU(nn.Module):
    def forward(self, x):
        return functional.relu(x).square()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.both = nn.Linear(WIDTH, 2 * WIDTH)
        self.act, self.drop, self.p, self.limit = nn.GELU(), nn.Dropout(0.25), 0.5, 0.75


class Dropping(Layers):
    def forward(self, x):
        h = functional.dropout(self.act(self.first(x)), self.p, self.training)
        return functional.dropout(self.last(h), p=self.p, training=self.training)


class GatedSquares(Layers):
    def forward(self, x):
        return self.last(torch.relu(self.first(x)) ** 2 * self.up(x))


class GateLast(Layers):
    def forward(self, x):
        up, gate = self.both(x).chunk(2, dim=-1)
        return self.last(up * self.act(gate))


class Clamped(Layers):
    def forward(self, x):
        gate = self.first(x).clamp(max=self.limit)
        return self.last(functional.silu(gate) * self.up(x).clamp(-self.limit, self.limit))


class Shaped(Layers):
    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        gate, up = gate.clamp(max=self.limit), up.clamp(min=-self.limit, max=self.limit)
        return self.last((up + 1.0) * gate * torch.sigmoid(gate * 1.5))


class Lopsided(Layers):
    def forward(self, x):
        gate = self.first(x).clamp(max=self.limit)
        return self.last(functional.silu(gate) * self.up(x).clamp(0.0, self.limit))


class Casting(Layers):
    def forward(self, x):
        h = self.drop(self.act(self.first(x).float()) * self.up(x))
        if h.dtype != self.last.weight.dtype:
            h = h.to(self.last.weight.dtype)
        return self.last(h).float()


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return functional.gelu(self.layer(x), approximate="tanh")


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.ModuleList([Projection(), nn.Dropout(0.25), nn.Linear(WIDTH, WIDTH)])

    def forward(self, x):
        for part in self.net:
            x = part(x)
        return x


class Inline(Layers):
    def forward(self, x):
        h = self.first(x.cos())
        h = self.act(h)
        h = nn.functional.dropout(h, p=self.p, training=self.training)
        y = self.last(h)
        return x + y


class Nested(Layers):
    def forward(self, x):
        return x + self.last(self.drop(functional.gelu(self.first(self.up(x)))))


class Rereading(Layers):
    def forward(self, x):
        z = self.first(x)
        h = self.act(z)
        y = self.last(h)
        return y + z * h


def sequential():
    return nn.Sequential(nn.Linear(WIDTH, 24), SquaredReLU(), nn.Linear(24, WIDTH))


def pair(make, device):
    original = make().to(device)
    fused = copy.deepcopy(original)
    return original, fused, apex.fuse(fused)


def assert_same(original, fused, device):
    x, found = torch.randn(2, 3, WIDTH, device=device, requires_grad=True), []
    for module in (fused, original):
        torch.manual_seed(0)
        y = module(x)
        leaves = [x, *module.parameters()]
        found.append((y, *torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (Dropping, "GELU MLP"),
        (GatedSquares, "ReLU MLP"),
        (GateLast, "GeGLU"),
        (Clamped, "SwiGLU"),
        (Shaped, "SwiGLU"),
        (Casting, "GeGLU"),
        (Listed, "GELU MLP"),
        (sequential, "ReLU MLP"),
        (Inline, "inline MLP"),
        (Nested, "inline MLP"),
    ],
)
def test_each_form_with_and_without_dropout(kernel_device, make, rule):
    original, fused, report = pair(make, kernel_device)
    for training in (True, False):
        assert_same(original.train(training), fused.train(training), kernel_device)
    assert report.calls(rule) == (2, {})


@pytest.mark.no_launch
@pytest.mark.parametrize("make", [Lopsided, Rereading])
def test_near_misses(kernel_device, make):
    original, fused, report = pair(make, kernel_device)
    assert_same(original, fused, kernel_device)
    assert not [rule for rule, _ in report.outcomes if "MLP" in rule or "GLU" in rule]


@pytest.mark.no_launch
@pytest.mark.parametrize("make", [Listed, sequential, Inline, Casting])
def test_a_hook_on_any_part_is_called_once(kernel_device, make):
    original, fused, _ = pair(make, kernel_device)
    for ours, theirs in list(zip(fused.modules(), original.modules()))[1:]:
        calls = [], []
        hooks = [
            part.register_forward_hook(lambda module, args, y, seen=seen: seen.append(1) or 2 * y)
            for part, seen in zip((ours, theirs), calls)
        ]
        assert_same(original, fused, kernel_device)
        assert calls[0] == calls[1]
        for hook in hooks:
            hook.remove()


def test_no_other_rule_takes_the_place_of_an_excluded_one():
    assert "MLP" not in apex.fuse(Dropping(), exclude=["GELU MLP"]).swapped.get("", "")


def test_a_list_that_grows_later(kernel_device):
    original, fused, _ = pair(Listed, kernel_device)
    assert_same(original, fused, kernel_device)
    for module in (original, fused):
        module.net.append(nn.Tanh())
    assert_same(original, fused, kernel_device)


def test_casts_keep_their_dtypes(kernel_device):
    original, fused, report = pair(lambda: Casting().eval().bfloat16(), kernel_device)
    x = torch.randn(3, WIDTH, device=kernel_device).bfloat16()
    torch.testing.assert_close(fused(x), original(x), rtol=0.05, atol=0.02)
    for module in (original, fused):
        module.last.float()
    assert torch.equal(fused(x), original(x)) and report.calls("GeGLU").fused == 1
