"""The blocks stated afresh, and one comparison of a block with that statement in fp64."""

import copy
import math
import os

import pytest
import torch

import apex
from apex.fused_dense import FusedDense, FusedDenseGeluDense, FusedSwiGLU
from apex.mlp import MLP
from tests.support.numerics import assert_accurate

BLOCKS = {
    "dense": lambda i, m, o, **k: FusedDense(i, o, **k),
    "gelu": FusedDenseGeluDense,
    "erf": lambda *sizes, **k: FusedDenseGeluDense(*sizes, approximate="none", **k),
    "gelu-recompute": lambda *sizes, **k: FusedDenseGeluDense(*sizes, recompute=True, **k),
    "relu": lambda i, m, o, **k: MLP([i, m, m, o], **k),
    "sigmoid": lambda *sizes, **k: MLP(sizes, activation="sigmoid", **k),
    "none": lambda *sizes, **k: MLP(sizes, activation="none", **k),
    "swiglu": FusedSwiGLU,
    "swiglu-recompute": lambda *sizes, **k: FusedSwiGLU(*sizes, recompute=True, **k),
}
MAIN = ["dense", "gelu", "relu", "swiglu"]
every_block = pytest.mark.parametrize("kind", BLOCKS)
main_blocks = pytest.mark.parametrize("kind", MAIN)


def build(kind, device, dtype=torch.float32, sizes=(16, 40, 24), bias=True):
    return BLOCKS[kind](*sizes, bias=bias, device=device, dtype=dtype)


def gelu(z, approximate="tanh"):
    if z.element_size() == 2:
        return gelu(z.float(), approximate).to(z.dtype)
    if approximate == "none":
        return z * (1 + torch.erf(z / math.sqrt(2))) / 2
    return z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2


def plain(module, x):
    """The module's formula in the dtype of `x`."""

    def layer(a, weight, bias):
        product = a @ weight.to(a.dtype).t()
        return product if bias is None else product + bias.to(a.dtype)

    if hasattr(module, "formula"):
        return module.formula(x, *[parameter.to(x.dtype) for parameter in module.parameters()])
    if isinstance(module, FusedDense):
        return layer(x, module.weight, module.bias)
    if isinstance(module, FusedDenseGeluDense):
        h = gelu(layer(x, module.weight1, module.bias1), module.approximate)
        return layer(h, module.weight2, module.bias2)
    if isinstance(module, FusedSwiGLU):
        gate, up = (layer(x, part.weight, part.bias) for part in (module.gate_proj, module.up_proj))
        return layer(gate * gate.sigmoid() * up, module.down_proj.weight, module.down_proj.bias)
    for index in range(module.num_layers):
        x = layer(x, getattr(module, f"weight_{index}"), getattr(module, f"bias_{index}", None))
        x = (x, x.relu(), x.sigmoid())[module.activation]
    return x


def results(y, dy, leaves):
    return [y, *torch.autograd.grad(y, [leaf for leaf in leaves if leaf.requires_grad], dy)]


def draw(module, *lead, dtype=None):
    """An input for `module`. A ReLU network gets small integers, as do its parameters.

    Its products are then nearly exact, and rounding cannot move a unit across the kink.
    """
    first = next(module.parameters())
    width = getattr(module, "in_features", None) or first.shape[1]
    x = torch.randn(*lead, width, device=first.device, dtype=dtype or first.dtype)
    if getattr(module, "activation", None) == 1:
        x = x.round()
        for parameter in module.parameters():
            parameter.data.copy_((torch.randn(parameter.shape) / 2).round() / 4)
    return x.requires_grad_()


def check(module, x, call=None, dy_layout=None, dtype=None):
    """Compare the output and every gradient. `dtype` is that of the products, if not that of x."""
    y = (module if call is None else call)(x)
    assert y.dtype == (dtype or x.dtype)
    dy = torch.randn(y.shape, device=y.device, dtype=y.dtype)
    dy = dy_layout(dy) if dy_layout else dy
    before = [tensor.detach().clone() for tensor in (x, dy, *module.parameters())]
    actual = results(y, dy, [x, *module.parameters()])
    torch.testing.assert_close([x, dy, *module.parameters()], before, rtol=0, atol=0)
    peer = results(plain(module, x.to(y.dtype)), dy, [x, *module.parameters()])
    wide, wide_x = copy.deepcopy(module).double(), x.detach().double()
    wide_x.requires_grad_(x.requires_grad)
    exact = results(plain(wide, wide_x), dy.double(), [wide_x, *wide.parameters()])
    assert [tensor.dtype for tensor in actual] == [tensor.dtype for tensor in peer]
    for ours, wanted, theirs in zip(actual, exact, peer):
        assert_close_enough(ours, wanted, theirs, y.dtype)
    return actual


def assert_close_enough(actual, exact, peer, dtype):
    """The shared rule, plus one rounding at the largest element for what 16-bit layers store.

    In a tensor of a few elements, the peer's worst error can be small by luck.
    """
    forced = {os.environ.get(f"APEX_DENSE_{way}") for way in ("FORWARD", "BACKWARD")}
    ulps = 256 if actual.is_cuda and "epilogue" in forced else 16  # The library approximates tanh.
    if exact.numel() == 1:  # Its terms may cancel, and no other element shows how large they are.
        ulps *= 16
    assert_accurate(actual, exact, peer, ulps=ulps + torch.finfo(dtype).eps * 2**23)


def calls(name, path="kernel"):
    return apex.paths().get(name, {}).get(path, 0)
