"""Adapters in the joint nodes: stacked A matrices, dropout, and our own product."""

import pytest
import torch
from torch.nn import functional

from apex import fused_dense as ours
from apex._dense.products.hopper import plans
from tests.dense.oracle import assert_close_enough, results
from tests.dense.test_checkpointing import products  # noqa: F401
from tests.dense.test_compile import compiled
from tests.dense.test_functions import silu
from tests.dense.test_hopper import card, hopper  # noqa: F401
from tests.dense.test_program import planned  # noqa: F401

pytestmark = pytest.mark.no_launch
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def make(kind, device, dtype, ranks=(8, 16, 8), dropouts=(0, 0, 0), adapters=F32, mid=40):
    """Layers on 48 inputs, with frozen weights. A rank of 0 is a layer without an adapter."""
    shapes = {
        "mlp": [(mid, 48), (mid, 48), (24, mid)],
        "packed": [(2 * mid, 48), (24, mid)],
        "projections": [(mid, 48), (24, 48), (24, 48)],
    }[kind]
    layers = []
    for (rows, cols), rank, dropout in zip(shapes, ranks, dropouts):
        weight = (torch.randn(rows, cols) / 6).to(device, dtype)
        factors = torch.randn(rank, cols) / 6, torch.randn(rows, rank) / 6
        a, b = ((one.to(dtype).to(device, adapters)).requires_grad_() for one in factors)
        layers.append((weight, None, a, b, 1.5, dropout) if rank else (weight, None))
    return layers


def fused(kind, x, layers):
    if kind == "projections":
        return torch.cat(ours.fused_projections(x, layers), -1)
    return ours.lora_gated_mlp(x, layers, recompute=kind == "mlp")


def formula(kind, x, layers, like):
    """In the dtype of x, with the masks that PyTorch's dropout draws for tensors `like` that."""

    def layer(x, weight, _, a=None, b=None, scale=None, dropout=0):
        y = x @ weight.to(x.dtype).t()
        if a is None:
            return y
        kept = functional.dropout(like.new_ones(x.shape), dropout) != 0
        scale = scale / (1 - dropout) if dropout < 1 else 0
        return y + scale * ((x * kept) @ a.to(x.dtype).t() @ b.to(x.dtype).t())

    if kind == "projections":
        return torch.cat([layer(x, *one) for one in layers], -1)
    gate, up = torch.cat([layer(x, *one) for one in layers[:-1]], -1).chunk(2, -1)
    return layer(silu(gate) * up, *layers[-1])


def compare(kind, layers, rows=13, call=fused, columns=slice(None)):
    x = torch.randn(1, rows, 48).to(layers[0][0]).requires_grad_()
    leaves, outcomes, dy = [x, *[t for layer in layers for t in layer[2:4]]], [], None
    for function in (
        lambda: call(kind, x, layers),
        lambda: formula(kind, x.double(), layers, x),
        lambda: formula(kind, x, layers, x),
    ):
        torch.manual_seed(1)
        y = function()[..., columns]
        dy = torch.randn_like(y) if dy is None else dy
        outcomes.append(results(y, dy.to(y.dtype), leaves))
    for found, exact, peer in zip(*outcomes):
        assert found.dtype == peer.dtype
        assert_close_enough(found, exact.double(), peer, x.dtype)


KINDS = pytest.mark.parametrize("kind", ["mlp", "packed", "projections"])


@KINDS
@pytest.mark.parametrize("ranks", [(8, 16, 8), (4, 8, 3), (0, 8, 8), (8, 8, 0)])
@pytest.mark.parametrize("adapters", [F32, BF16])
def test_any_ranks(planned, kind, ranks, adapters):  # noqa: F811
    compare(kind, make(kind, planned, BF16, ranks, adapters=adapters))


@KINDS
@pytest.mark.parametrize("dropouts", [(0.3, 0.3, 0.3), (0, 0.5, 0), (0.1, 0, 1.0)])
@pytest.mark.parametrize("dtype, mid", [(BF16, 40), (F32, 7)])
def test_each_layer_has_its_own_dropout(device, needs_products, kind, dropouts, dtype, mid):
    needs_products(device, dtype)
    layers = make(kind, device, dtype, dropouts=dropouts, mid=mid)
    compare(kind, layers)
    compare(kind, layers, rows=0)


def test_dropout_keeps_the_one_node(kernel_device):
    layers = make("mlp", kernel_device, F32, dropouts=(0.1,) * 3)
    y = fused("mlp", torch.randn(5, 48, device=kernel_device, requires_grad=True), layers)
    assert {type(n).__name__ for n, _ in y.grad_fn.next_functions if n} == {"AccumulateGrad"}


@pytest.mark.skipif(not hasattr(torch.library, "register_fake"), reason="needs PyTorch 2.4")
@pytest.mark.parametrize("kind", ["mlp", "projections"])
def test_stacks_and_dropout_in_one_compiled_graph(kernel_device, kind):
    for dropouts in ((0, 0, 0), (1.0, 0, 1.0)):  # A compiler draws other masks.
        layers = make(kind, kernel_device, F32, dropouts=dropouts)
        compare(kind, layers, call=compiled(fused, kernel_device))


@pytest.mark.parametrize("frozen", [(2,), (3,), (2, 3)])
def test_a_frozen_factor_in_a_stack(kernel_device, frozen):
    for place in range(2):
        layers = make("mlp", kernel_device, F32)
        for entry in frozen:
            layers[place][entry].requires_grad_(False)
        compare("mlp", layers)


def test_a_stack_with_an_unused_result(device):
    layers = make("projections", device, F32)
    for one in layers[1][2:4]:
        one.requires_grad_(False)

    def without_keys(_, x, layers):
        q, k, v = ours.fused_projections(x, layers)
        return torch.cat([q, k.detach(), v], -1)

    compare("projections", layers, call=without_keys, columns=[*range(40), *range(64, 88)])


def test_a_stack_takes_one_product_where_three_adapters_would(kernel_device, products):  # noqa: F811
    x = torch.randn(5, 48, device=kernel_device, requires_grad=True)
    for ranks, forward, backward in (((8, 16, 8), 7, 11), ((4, 4, 4), 9, 15)):
        layers = make("projections", kernel_device, F32, ranks)
        assert products(lambda: fused("projections", x, layers)) == forward  # noqa: B023
        assert products(fused("projections", x, layers).sum().backward) == backward


@pytest.mark.parametrize("kind", ["mlp", "packed"])
@pytest.mark.parametrize("ranks", [(16, 16, 16), (8, 72, 72)])
def test_our_product_takes_the_adapters_along(kernel_device, hopper, needs_products, kind, ranks):  # noqa: F811
    needs_products(kernel_device, BF16)
    compare(kind, make(kind, kernel_device, BF16, ranks, mid=264), rows=300)
    assert hopper() == {plans.GATE, plans.THROUGH_GATE}


def test_our_product_leaves_other_adapters(kernel_device, hopper, needs_products):  # noqa: F811
    needs_products(kernel_device, BF16)
    for options in ({"ranks": (4, 4, 4)}, {"ranks": (72, 72, 136)}, {"dropouts": (0.1,) * 3}):
        compare("mlp", make("mlp", kernel_device, BF16, **options))
    assert not hopper()


@KINDS
def test_small_gradients_survive_an_fp16_base_without_autocast(device, needs_products, kind):
    needs_products(device, F16)
    layers = make(kind, device, F16)
    compare(kind, layers)
    for layer in layers:
        layer[3].data *= 1e-6
    x = torch.randn(9, 48).to(device, F16)
    leaves, y = [layer[2] for layer in layers], fused(kind, x, layers)
    dy = torch.randn_like(y) / 100
    exact = torch.autograd.grad(formula(kind, x.double(), layers, x), leaves, dy.double())
    for found, wanted in zip(torch.autograd.grad(y, leaves, dy), exact):
        assert (found - wanted).norm() < 0.01 * wanted.norm()


def test_bad_layers():
    x, layers = torch.ones(2, 48), make("mlp", "cpu", F32)
    for message, first in [
        ("dropout must be a probability", (*layers[0][:5], -0.1)),
        ("a layer must be .* got 4 values", layers[0][:4]),
        ("gate_lora_b must be .* got None", (*layers[0][:3], None, 1.0)),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            ours.lora_gated_mlp(x, [first, *layers[1:]])
