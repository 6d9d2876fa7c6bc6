"""Norms with a gate, however they are spelt, and the near misses that must stay as they are."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import apex
from apex._models.rules import gated_norm

RULE = "gated RMSNorm"


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(32)), 0.1

    def normalised(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x, gate):
        return self.normalised(x) * self.weight * F.silu(gate)


class GateFirst(Gated):
    def forward(self, x, gate=None):
        x = x if gate is None else x * gate.sigmoid()
        return self.weight * self.normalised(x)


class Swapped(Gated):
    def forward(self, gate, x):
        return self.normalised(x) * self.weight * F.silu(gate)


class WithGelu(Gated):
    def forward(self, x, gate):
        return self.normalised(x) * self.weight * F.gelu(gate)


class Interleaved(Gated):
    def forward(self, x, gate):
        *rows, width = x.shape
        x = self.normalised(x.view(*rows, width // 2, 2).transpose(-1, -2))
        return x.reshape(*rows, width) * self.weight * F.silu(gate)


def twins(module, device):
    nn.init.normal_(module.weight)
    fused = copy.deepcopy(module.to(device))
    return module, fused, apex.fuse(fused)


def check(plain, fused, shape=(2, 3, 32), gates=None, dtype=torch.float32, **tolerance):
    device, outcomes = plain.weight.device, []
    x, gate, dy = (torch.randn(size, device=device) for size in (shape, gates or shape, shape))
    leaves = [tensor.to(dtype).requires_grad_() for tensor in (x, gate)]
    for module in (plain, fused):
        y = module(leaves[0], gate=leaves[1]) if type(plain) is not Swapped else module(*leaves)
        outcomes.append([y, *torch.autograd.grad(y, [*leaves, module.weight], dy.to(y.dtype))])
    torch.testing.assert_close(*outcomes, **tolerance or {"rtol": 1e-4, "atol": 1e-4})


def of_transformers(model, name, *args, **kwargs):
    pytest.importorskip("transformers")
    try:
        home = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
        return getattr(home, name)(*args, **kwargs)
    except (ImportError, AttributeError):
        pytest.skip(f"this release has no {name}")


@pytest.mark.parametrize("kind", [Gated, GateFirst])
@pytest.mark.parametrize("shape", [(5, 32), (2, 3, 32), (2, 3, 2, 32)])
def test_a_formula_is_found_by_what_it_computes(kind, shape, kernel_device):
    plain, fused, report = twins(kind(), kernel_device)
    check(plain, fused, shape)
    assert report.calls(RULE).fused == 1


@pytest.mark.parametrize(
    ("model", "name", "arguments"),
    [
        ("qwen3_5", "Qwen3_5RMSNormGated", {}),
        ("zamba2", "Zamba2RMSNormGated", {"group_size": 16}),
        ("falcon_h1", "FalconH1RMSNormGated", {"n_groups": 2, "norm_before_gate": False}),
        ("falcon_h1", "FalconH1RMSNormGated", {"n_groups": 2, "norm_before_gate": True}),
    ],
)
def test_the_forms_of_transformers(model, name, arguments, kernel_device):
    plain, fused, report = twins(of_transformers(model, name, 32, **arguments), kernel_device)
    check(plain, fused)
    single = torch.ones(2, 1, 32, device=kernel_device)
    if plain(single, single).shape != single.shape:
        assert report.left_alone
        pytest.skip("in this release its result loses an axis if there is one token")
    assert report.calls(RULE).fused == 1 and not report.left_alone


def test_an_activation_that_is_looked_up_may_change(kernel_device, monkeypatch):
    plain, fused, report = twins(
        of_transformers("qwen3_5", "Qwen3_5RMSNormGated", 32), kernel_device
    )
    if not hasattr(plain, "activation"):
        pytest.skip("this release looks no activation up")
    for plain.activation in ("silu", "sigmoid", "gelu", "silu"):
        fused.activation = plain.activation
        check(plain, fused)
    with monkeypatch.context() as patch:  # A proof that holds needs no second look at the dtypes.
        patch.setattr(gated_norm, "probe", None)
        check(plain, fused)
    monkeypatch.setitem(importlib.import_module("transformers.activations").ACT2FN, "silu", nn.Tanh)
    check(plain, fused)
    assert report.calls(RULE).fused == 4


@pytest.mark.slow
def test_the_result_has_the_plain_dtype(kernel_device):
    plain, fused, report = twins(Gated(), kernel_device)
    check(plain, fused, dtype=torch.bfloat16, rtol=0.05, atol=0.1)
    assert report.calls(RULE).fused == 1


@pytest.mark.no_launch
@pytest.mark.parametrize("kind", [Swapped, WithGelu, Interleaved])
def test_near_misses_stay(kind, kernel_device):
    plain, fused, report = twins(kind(), kernel_device)
    check(plain, fused)
    assert not report.swapped


@pytest.mark.no_launch
def test_a_gate_that_broadcasts_or_is_absent_gets_the_plain_code(kernel_device):
    plain, fused, report = twins(GateFirst(), kernel_device)
    check(plain, fused, gates=(2, 3, 1))
    x = torch.randn(3, 32, device=kernel_device)
    assert torch.equal(fused(x), plain(x)) and torch.equal(fused(x, None), plain(x))
    assert report.calls(RULE).fused == 0
