"""Our own product that decodes four-bit weights, against their definition in fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex import fused_dense as ours
from apex._core import gpu
from apex._dense.products.hopper import plans
from tests.dense.test_four_bit import random_weight, stated

BF16, F16 = torch.bfloat16, torch.float16


@pytest.fixture
def launches(kernel_device, force, needs_products):
    """Tells how often the product has run since it was last asked."""
    card = gpu.get_gpu(torch.empty(0, device=kernel_device).get_device())
    if card.arch != plans.ARCH:
        pytest.skip("needs compute capability 9.0")
    needs_products(kernel_device, F16)
    force("hopper")
    counts = []

    def since():
        counts.append(sum(k.launches for v, k in card.kernels.items() if "coded" in v.name))
        return counts[-1] - counts[max(len(counts) - 2, 0)]

    since()
    return since


def check(block, coded, *shapes):
    """`block(weights, *tensors)` and its gradients, row by row."""
    like = torch.empty(0, device=coded[0].table.device, dtype=coded[0].dtype)
    tensors = [(torch.randn(shape) / shape[-1] ** 0.5).to(like) for shape in shapes]
    found = []
    for weights, dtype in (
        (coded, like.dtype),
        ([stated(w).double() for w in coded], torch.double),
    ):
        given = [tensor.to(dtype).requires_grad_() for tensor in tensors]
        y = block(weights, *given)
        dy = torch.randn(y.shape, generator=torch.manual_seed(0)).to(like).to(dtype)
        found.append([y, *torch.autograd.grad(y, given, dy)])
    for one, exact in zip(*found):
        sizes = exact.norm(dim=-1)
        assert ((one - exact).norm(dim=-1) <= 0.02 * sizes.clamp(min=sizes.mean())).all()


@pytest.mark.parametrize("nested", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.slow)])
def test_it_decodes_the_same_bits(kernel_device, launches, nested, dtype):
    weight = random_weight((136, 128), kernel_device, dtype, nested=nested)
    x = torch.eye(136, 128, device=kernel_device, dtype=dtype, requires_grad=True)
    y = ours.fused_dense_function(x, weight)
    y.backward(torch.eye(136).to(y))
    assert torch.equal(y[:128].t(), stated(weight)) and torch.equal(x.grad, stated(weight))
    assert launches() == 2


def layer(weights, x, bias, a, b):
    return ours.lora_linear(x, weights[0], bias, a, b, 0.5)


@pytest.mark.parametrize("rank", [8, pytest.param(5, marks=pytest.mark.slow)])
def test_several_ragged_tiles_for_each_block(kernel_device, launches, rank):
    weight = random_weight((264, 320), kernel_device, block_size=128)
    check(layer, [weight], (290, 320), (264,), (rank, 320), (264, rank))
    assert launches() == 2


@given(data=st.data())
def test_random_sizes(cuda, force, data):
    force("hopper")
    rows, rank = data.draw(st.integers(1, 3000)), 8 * data.draw(st.integers(1, 20))
    shape = 8 * data.draw(st.integers(1, 1200)), 64 * data.draw(st.integers(1, 80))
    weight = random_weight(shape, cuda, block_size=data.draw(st.sampled_from([64, 4096])))
    check(layer, [weight], (rows, shape[1]), shape[:1], (rank, shape[1]), (shape[0], rank))


@pytest.mark.slow
@pytest.mark.parametrize("rows", range(128, 257, 16))
def test_each_height_of_a_tile(kernel_device, launches, monkeypatch, rows):
    monkeypatch.setattr(plans, "coded_height", lambda *sizes: (rows, True))
    weight = random_weight((64, 64), kernel_device)
    check(layer, [weight], (rows + 3, 64), (64,), (8, 64), (64, 8))
    assert launches() == 2


def test_it_is_chosen_where_an_h100_gains():
    def gains(cols):
        return [
            rows for rows in (128, 448, 832, 1088, 4096) if plans.coded_height(rows, cols, 66)[1]
        ]

    assert gains(4096) == [448, 832] and gains(14336) == [128, 448, 832]


def test_a_gated_mlp_adds_up_its_gradient(kernel_device, launches):
    def block(weights, x, *factors):
        layers = [(w, None, *factors[2 * i : 2 * i + 2], 0.5) for i, w in enumerate(weights)]
        return ours.lora_gated_mlp(x, layers, recompute=True)

    weights = [random_weight((64, 64), kernel_device) for _ in range(3)]
    check(block, weights, (20, 64), *[(8, 64), (64, 8)] * 3)
    assert launches() == 6


@pytest.mark.parametrize("shape, block_size", [((64, 96), 64), ((64, 64), 32), ((60, 64), 64)])
def test_other_weights_are_decoded_apart(kernel_device, launches, shape, block_size):
    weight = random_weight(shape, kernel_device, block_size=block_size)
    check(layer, [weight], (20, shape[1]), shape[:1], (8, shape[1]), (shape[0], 8))
    assert launches() == 0
