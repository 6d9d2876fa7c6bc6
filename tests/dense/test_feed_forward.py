"""MLPs of each activation, with and without adapters, and the gate with limits."""

import pytest
import torch
from torch.nn import functional

from apex import fused_dense as ours
from apex._dense.products.hopper import plans
from tests.dense.oracle import assert_close_enough, gelu, results
from tests.dense.test_hopper import card, hopper  # noqa: F401

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
ACTIVATIONS = {
    "gelu_tanh": gelu,
    "silu": lambda z: z / (1 + (-z).exp()),
    "quick_gelu": lambda z: z / (1 + (-1.702 * z).exp()),
    "relu": lambda z: z * (z > 0),
    "relu2": lambda z: z * z * (z > 0),
}


def draw(device, dtype, *shape):
    """Multiples of an eighth, so that no rounding moves a unit across ReLU's kink."""
    return (torch.randn(shape).round() / 8).to(device, dtype)


def make(device, dtype, ranks, dropout=0.0, trained=False, transposed=False, mid=40):
    layers = []
    for (rows, cols), rank in zip([(mid, 48), (24, mid)], ranks):
        weight = draw(device, dtype, *((cols, rows) if transposed else (rows, cols)))
        base = [t.requires_grad_(trained) for t in (weight, draw(device, dtype, rows))]
        shapes = (rank, cols), (rows, rank)
        adapter = [draw(device, F32, *shape).requires_grad_() for shape in shapes]
        layers.append((*base, *adapter, 2.0, dropout) if rank else tuple(base))
    return layers


def compare(fused, formula, x, leaves):
    outcomes, dy = [], None
    for function, given in ((fused, x), (formula, x.double()), (formula, x)):
        torch.manual_seed(1)
        y = function(given)
        dy = torch.randn_like(y) if dy is None else dy
        outcomes.append(results(y, dy.to(y.dtype), [x, *leaves]))
    for found, exact, peer in zip(*outcomes):
        assert found.dtype == peer.dtype
        assert_close_enough(found, exact.double(), peer, x.dtype)


def check(layers, activation, rows=13, passes_on=True, **options):
    like = layers[0][0]

    def layer(x, weight, bias, a=None, b=None, scale=None, dropout=0):
        y = x @ (weight if options.get("transposed") else weight.t()).to(x) + bias.to(x)
        if a is None:
            return y
        kept = functional.dropout(like.new_ones(x.shape), dropout) != 0
        return y + scale / (1 - dropout) * ((x * kept) @ a.to(x).t() @ b.to(x).t())

    def formula(x):
        h = ACTIVATIONS[activation](layer(x, *layers[0]))
        return layer(h, *layers[1]) if layers[1:] else h

    compare(
        lambda x: ours.fused_feed_forward(x, layers, activation=activation, **options),
        formula,
        (8 * draw(like.device, like.dtype, 1, rows, 48)).requires_grad_(passes_on),
        [tensor for one in layers for tensor in one[:4]],
    )


@pytest.mark.parametrize("activation", ["quick_gelu", "relu", "relu2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_activations(device, activation, recompute):
    for ranks in ((0, 0), (8, 8), (0,)):
        check(make(device, F32, ranks, trained=True), activation, recompute=recompute)


@pytest.mark.parametrize("ranks", [(8, 4), (0, 8), (8, 0), (8,)])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_adapters_on_frozen_layers(device, ranks, dropout):
    for passes_on, transposed in ((True, False), (False, True)):
        layers = make(device, F32, ranks, dropout, transposed=transposed)
        check(layers, "gelu_tanh", passes_on=passes_on, recompute=True, transposed=transposed)


@pytest.mark.no_launch
def test_fp32_adapters_beside_fp16(device, needs_products):
    needs_products(device, F16)
    check(make(device, F16, (8, 8)), "silu")


@pytest.mark.parametrize(
    ("activation", "ranks"),
    [("gelu_tanh", (16, 8)), pytest.param("relu2", (0, 0), marks=pytest.mark.slow)],
)
def test_our_own_product(kernel_device, hopper, needs_products, activation, ranks):  # noqa: F811
    needs_products(kernel_device, BF16)
    check(make(kernel_device, BF16, ranks, trained=True, mid=264), activation, 150, recompute=True)
    assert hopper() == {plans.ACTIVATE, plans.THROUGH_ACTIVATION}


@pytest.mark.parametrize("activation", ["relu", "relu2"])
def test_gates_of_relu(device, activation):
    weights = [draw(device, F32, *shape).requires_grad_() for shape in ((80, 48), (24, 40))]

    def formula(x):
        gate, up = (x @ weights[0].to(x).t()).chunk(2, -1)
        return (ACTIVATIONS[activation](gate) * up) @ weights[1].to(x).t()

    def fused(x):  # Backward must not need the result.
        return ours.gated_mlp(x, weights[0], None, weights[1], activation=activation).add_(0)

    compare(fused, formula, draw(device, F32, 5, 48).requires_grad_(), weights)


@pytest.mark.parametrize("shape", [(0.75, 1.0, 0.0), (1.0, 1.702, 1.0), (None, 2.0, -0.5)])
def test_a_gate_with_limits(device, shape):
    limit, alpha, offset = shape

    def formula(both):
        gate, up = both.chunk(2, -1)
        gate, up = (gate.clamp(max=limit), up.clamp(-limit, limit)) if limit else (gate, up)
        return gate * (alpha * gate).sigmoid() * (up + offset)

    def fused(both):
        return ours.gated_activation(both, limit=limit, alpha=alpha, up_offset=offset)

    compare(fused, formula, torch.randn(7, 48, device=device, requires_grad=True), [])


def test_bad_arguments():
    x, layer = torch.ones(2, 4), (torch.ones(4, 4), None)
    for call, message in (
        (lambda: ours.fused_feed_forward(x, [layer] * 3), "one or two layers"),
        (lambda: ours.fused_feed_forward(x, [layer], activation="tanh"), "activation must be"),
        (lambda: ours.fused_feed_forward(x, [layer, (x.t(), None)]), r"weight2 must be .* 4\)"),
        (lambda: ours.gated_activation(x, limit=-1.0), "limit must be"),
        (lambda: ours.gated_activation(x, alpha=0.0), "alpha must be"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
