"""Linear layers that share their input become one node, and only while that changes nothing."""

import copy

import pytest
import torch
from torch import nn

import apex
from apex._models.rules import concatenation
from tests.models.architectures import assert_alike, batch_for, build, outcome

pytest.importorskip("apex.fused_dense")
pytestmark = pytest.mark.no_launch


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(8, 8), nn.Linear(8, 8, bias=False), nn.Linear(8, 8)

    def forward(self, h):
        q = self.q(h).tanh()
        k = self.k(h)
        v = self.v(h)
        return q * k + v


class Unused(Attention):
    def forward(self, h):
        _ = self.q(h)
        k = self.k(h)
        v = self.v(h)
        return k * v


class Rebound(Attention):
    def forward(self, h):
        h = self.q(h)
        h = self.k(h)
        h = self.v(h)
        return h


def nodes():
    return apex.paths().get("projections", {}).get("kernel", 0)


CHANGES = {
    "none": (Attention, lambda m: None, 1),
    "tied": (Attention, lambda m: setattr(m, "v", m.q), 1),
    "hooked": (Attention, lambda m: m.k.register_forward_hook(lambda _, x, y: 2 * y), 0),
    "replaced": (Attention, lambda m: setattr(m, "v", nn.Tanh()), 0),
    "frozen": (Attention, lambda m: m.requires_grad_(False), 0),
    "unused": (Unused, lambda m: None, 1),
    "rebound": (Rebound, lambda m: None, 0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_three_layers_on_one_input(kernel_device, change):
    kind, apply, expected = CHANGES[change]
    plain = kind().to(kernel_device)
    fused, before, found = copy.deepcopy(plain), nodes(), []
    apex.fuse(fused)
    x = torch.randn(2, 3, 8, device=kernel_device, requires_grad=True)
    for model in (fused, plain):
        apply(model)
        y, x.grad = model(x), None
        y.square().sum().backward()
        found.append([y, x.grad, *[parameter.grad for parameter in model.parameters()]])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert nodes() - before == expected


@pytest.mark.parametrize(
    "targets, dropout",
    [(None, 0), (["q_proj", "v_proj"], 0), ("all-linear", 0), ("all-linear", 0.3)],
    ids=str,
)
def test_each_attention_of_llama_is_one_node(kernel_device, targets, dropout):
    model, batch = build("llama", kernel_device), batch_for("llama", kernel_device)
    if targets:
        peft = pytest.importorskip("peft")
        adapters = peft.LoraConfig(
            r=4, target_modules=targets, init_lora_weights=False, lora_dropout=dropout
        )
        model = peft.get_peft_model(model, adapters)
    fused, before = copy.deepcopy(model), nodes()
    apex.fuse(fused)
    assert_alike(*[(torch.manual_seed(1), outcome(each, batch))[1] for each in (fused, model)])
    assert nodes() - before == model.config.num_hidden_layers


class SideBySide(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(24, 8)

    def forward(self, a, b, dim):
        both = torch.cat([a, b], dim=dim)
        return 2 * self.out(both)


class Overwriting(SideBySide):
    def forward(self, a, b, dim):
        both = torch.cat([a, b], dim=dim)
        y = self.out(both)
        a += y
        return a


def test_parts_that_are_written_later_are_concatenated():
    assert "concatenated input" in apex.fuse(SideBySide()).swapped[""]
    assert "concatenated input" not in apex.fuse(Overwriting()).swapped.get("", "")


@pytest.mark.parametrize(
    ("widths", "dim", "is_hooked", "calls"),
    [((8, 16), -1, 0, 1), ((8, 16), 2, 1, 0), ((4, 20), 2, 0, 0), ((24, 24), 1, 0, 0)],
    ids=str,
)
def test_a_layer_on_a_concatenation(kernel_device, monkeypatch, widths, dim, is_hooked, calls):
    monkeypatch.setattr(concatenation, "LEAST_INPUT", 0)
    plain, found = SideBySide().to(kernel_device), []
    fused = copy.deepcopy(plain)
    report = apex.fuse(fused)
    parts = [torch.randn(2, 3, n, device=kernel_device, requires_grad=True) for n in widths]
    for model in (fused, plain):
        if is_hooked:
            model.out.register_forward_pre_hook(lambda _, args: args[0].sin())
        y = model(*parts, dim)
        found.append([y, *torch.autograd.grad(y.sin().sum(), [*parts, *model.parameters()])])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert report.calls("concatenated input").fused == calls
