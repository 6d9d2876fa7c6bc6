"""Rewritten layers compute what they did, whatever happens to them afterwards."""

import copy
import importlib.util
import pickle
import traceback
import types

import pytest
import torch
from torch import nn

import apex
from apex._core import gpu
from tests.models import layers
from tests.models.layers import HEADS, WIDTH

BLOCKS = [getattr(layers, name) for name in dir(layers) if name.endswith("Block")]
LEAKING = [layers.ReturningBlock, layers.StoringBlock, layers.HandingBlock]


def pair(kind, device):
    original = kind().to(device)
    for parameter in original.parameters():
        nn.init.normal_(parameter, std=0.3)
    fused = copy.deepcopy(original)
    return original, fused, apex.fuse(fused)


def launched(device, function):
    """How many of our kernels `function` launches."""
    kernels = gpu.get_gpu(torch.empty(0, device=device).get_device()).kernels
    before = sum(kernel.launches for kernel in kernels.values())
    function()
    return sum(kernel.launches for kernel in kernels.values()) - before


def assert_same(original, fused, *args, **kwargs):
    found = []
    for module in (fused, original):
        x = args[0].clone().requires_grad_()
        y = module(x, *args[1:], **kwargs)
        grads = torch.autograd.grad(
            y, [x, *module.parameters()], y.detach().cos(), allow_unused=True
        )
        found.append([y, *grads])
    for actual, wanted in zip(*found):
        error = 0 if wanted is None else 2e-4 * wanted.abs().max().item()
        torch.testing.assert_close(actual, wanted, rtol=1e-3, atol=error)


def tables(device, batch=1, dtype=torch.float32):
    return torch.randn(2, batch, 5, WIDTH // HEADS, device=device).to(dtype)


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("kind", BLOCKS)
def test_residual_adds(kernel_device, kind, flag):
    original, fused, report = pair(kind, kernel_device)
    x = torch.randn(3, WIDTH, device=kernel_device)
    left = (layers.OverwritingBlock, layers.TokenBlock, layers.RebindingBlock, *LEAKING)
    assert report.swapped.get("") == (None if kind in left else "residual add")
    assert_same(original, fused, x, flag=flag)
    with torch.inference_mode():
        torch.testing.assert_close(
            fused(x, flag=flag), original(x, flag=flag), rtol=1e-3, atol=1e-3
        )
    assert_same(original, pickle.loads(pickle.dumps(fused)), x, flag=flag)
    assert b"apex" not in pickle.dumps(fused)


def test_a_sum_that_changes_before_its_norm_is_normalized_again(kernel_device):
    original, fused, _ = pair(layers.Clamping, kernel_device)
    x = torch.randn(3, WIDTH, device=kernel_device)
    with torch.no_grad():
        torch.testing.assert_close(fused(x, flag=True), original(x, flag=True))


@pytest.mark.parametrize("kind", LEAKING)
def test_a_sum_that_leaves_its_layer_has_its_whole_gradient(kernel_device, kind):
    found, x = [], torch.randn(3, WIDTH, device=kernel_device)
    for module in pair(kind, kernel_device)[:2]:
        sums = module.sums = []
        y = module(x, sums)
        y, h = y if kind is layers.ReturningBlock else (y, sums[0])
        found.append(torch.autograd.grad(y.sin().sum(), h))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_the_add_is_inside_the_norm(kernel_device):
    _, fused, _ = pair(layers.PostNormBlock, kernel_device)
    y = fused(torch.randn(3, WIDTH, device=kernel_device))
    steps = y.grad_fn.next_functions
    assert not any("AddBackward" in type(node).__name__ for node, _ in steps)


def test_a_norm_that_is_hooked_or_replaced_later_is_called(kernel_device):
    original, fused, _ = pair(layers.Block, kernel_device)
    x = torch.randn(3, WIDTH, device=kernel_device)
    for module in (original, fused):
        module.norm.register_forward_pre_hook(lambda module, args: args[0].sin())
    assert_same(original, fused, x)
    original.norm = fused.norm = nn.Tanh()
    assert_same(original, fused, x)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("kind", [layers.Attention, layers.PeekingAttention])
def test_rotary_embedding(kernel_device, kind, batch):
    original, fused, report = pair(kind, kernel_device)
    x, (cos, sin) = torch.randn(3, 5, WIDTH, device=kernel_device), tables(kernel_device, batch)
    assert report.swapped[""] == "rotary embedding"
    assert_same(original, fused, x, cos, sin)
    expected = 1 if kind is layers.Attention else 3
    assert launched(kernel_device, lambda: fused(x, cos, sin)) == expected


def test_rotary_calls_that_the_kernel_does_not_take(kernel_device, monkeypatch):
    original, fused, _ = pair(layers.Attention, kernel_device)
    x, (cos, sin) = torch.randn(3, 5, WIDTH, device=kernel_device), tables(kernel_device)
    assert_same(original, fused, x, cos[:, :1], sin[:, :1])
    assert_same(original, fused, x, *tables(kernel_device, dtype=torch.bfloat16))
    assert_same(original, fused, x, cos.clone().requires_grad_(), sin)
    original.k_norm.eps = fused.k_norm.eps = 1.0
    assert_same(original, fused, x, cos, sin)
    for module in (original, fused):
        module.q_norm.register_forward_hook(lambda module, args, y: 2 * y)
    assert_same(original, fused, x, cos, sin)
    for name, patch in (("half_turn", torch.sin), ("rotate", lambda q, k, cos, sin: (k, q))):
        monkeypatch.setattr(layers, name, patch)
        assert_same(original, fused, x, cos, sin)


def test_a_rotation_that_the_kernels_library_wraps(kernel_device, monkeypatch):
    kernels = pytest.importorskip("kernels", minversion="0.19")
    wrapped = kernels.use_kernel_forward_from_hub("rotary_pos_emb")(layers.rotate)
    monkeypatch.setattr(layers, "hub_rotate", wrapped, raising=False)
    kind = kernels.use_kernelized_func(wrapped)(type("Attention", (layers.HubAttention,), {}))
    original, fused, report = pair(kind, kernel_device)
    x, (cos, sin) = torch.randn(3, 5, WIDTH, device=kernel_device), tables(kernel_device)
    assert report.swapped[""] == "rotary embedding"
    assert_same(original, fused, x, cos, sin)
    assert launched(kernel_device, lambda: fused(x, cos, sin)) == 1
    with wrapped.register_forward_hook(lambda module, args, pair: pair[::-1]):
        assert_same(original, fused, x, cos, sin)
    for module in (original, fused):  # As `kernelize` does.
        (own,) = module._kernel_funcs.values()
        own.forward = types.MethodType(lambda self, *args: layers.rotate_back(*args), own)
    assert_same(original, fused, x, cos, sin)
    assert launched(kernel_device, lambda: fused(x, cos, sin)) == 0


def test_variables_in_capitals(kernel_device):
    original, fused, report = pair(layers.CapitalAttention, kernel_device)
    assert report.swapped[""] == "rotary embedding"
    x = torch.randn(3, 5, WIDTH, device=kernel_device)
    assert_same(original, fused, x, *tables(kernel_device))


def test_another_rotation_is_left_alone():
    assert "" not in pair(layers.SwappingAttention, "cpu")[2].swapped


def test_an_error_names_its_own_line():
    _, fused, _ = pair(layers.Block, "cpu")
    with pytest.raises(RuntimeError) as caught:
        fused(torch.randn(3, 5))
    assert "h = x + self.inner(x)" in [frame.line for frame in traceback.extract_tb(caught.tb)]


def test_source_that_is_not_the_running_code_is_not_used(tmp_path):
    path = tmp_path / "edited.py"
    with open(layers.__file__) as file:
        path.write_text(text := file.read())
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
    path.write_text(text.replace("residual * self.norm(h)", "residual / self.norm(h)"))
    assert apex.fuse(edited.Block()).swapped == {"norm": "LayerNorm"}
