"""The elementwise kernels on their own, where no product's error hides theirs."""

import pytest
import torch

from apex._dense import steps
from apex._dense.settings import GELU_ERF, GELU_TANH, NONE, RELU, SIGMOID
from apex.fused_dense import FusedDenseGeluDense, silu_gate
from tests.dense.oracle import gelu, results
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS, assert_accurate, misaligned

FORMULAS = {
    RELU: torch.relu,
    SIGMOID: torch.sigmoid,
    GELU_TANH: gelu,
    GELU_ERF: lambda z: gelu(z, "none"),
}


def check_activation(z, bias, activation):
    da = torch.randn_like(z)
    wide = (z.double() + bias.double()).requires_grad_()
    exact_a, exact_dz = results(FORMULAS[activation](wide), da.double(), [wide])
    a = steps.ACTIVATION(z, bias, activation, False)
    assert_accurate(a, exact_a, ulps=4)
    from_z = activation in (GELU_TANH, GELU_ERF)
    if activation == SIGMOID:
        exact_dz = da.double() * a.double() * (1 - a.double())
    saved = (z, bias) if from_z else (a, None)
    dz, dbias, again = steps.ACTIVATION_BACKWARD(
        da, *saved, activation, torch.float32, from_z, False
    )
    assert_accurate(dz, exact_dz)
    assert_accurate(dbias, exact_dz.sum(0))
    if from_z:
        assert_accurate(again, exact_a, ulps=4)


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_activations(device, activation, dtype):
    z = (2 * torch.randn(150, 264)).to(device, dtype)
    check_activation(z, z[0] / 2, activation)


@pytest.mark.parametrize(
    "rows, cols", [(1, 1), (700, 3), (9, 1031), (2500, 8), (3, 4104), (40, 10)]
)
def test_tile_edges(kernel_device, rows, cols):
    z = torch.randn(rows, cols).to(kernel_device)
    check_activation(z, z[0] / 2, GELU_TANH)
    sums = steps.ACTIVATION_BACKWARD(z, None, None, NONE, torch.float32, False, False)[1]
    assert_accurate(sums, z.double().sum(0), z.sum(0))


@pytest.mark.parametrize("cols", [8, 768, 3072])
def test_bias_gradient_of_many_rows_is_accurate_and_repeatable(cuda, cols):
    dy = torch.randn(20011, cols, device=cuda).bfloat16()
    first, second = (
        steps.ACTIVATION_BACKWARD(dy, None, None, NONE, torch.float32, False, False)[1]
        for _ in range(2)
    )
    assert_accurate(first, dy.double().sum(0))
    assert torch.equal(first, second)


@pytest.mark.parametrize("activation", [GELU_TANH, GELU_ERF])
def test_gelu_saturates_without_nan(device, activation):
    z = torch.tensor([[15.0, 1e4, 1e20, 1e38, -15.0, -1e4, -1e20, -1e38]], device=device)
    dz, _, a = steps.ACTIVATION_BACKWARD(torch.ones_like(z), z, None, activation, None, True, False)
    torch.testing.assert_close([a, dz], [z.relu(), (z > 0).float()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_parameters_are_cast_as_pytorch_casts_them(kernel_device, dtype):
    sizes = [1, 4099, 0, 2048, 6, 3, 2049, 40]  # More than one launch takes.
    parameters = [misaligned(1e4 * torch.randn(size).to(kernel_device)) for size in sizes]
    found = steps.cast(torch.ones(1, device=kernel_device, dtype=dtype), parameters)
    torch.testing.assert_close(found, [p.to(dtype) for p in parameters], rtol=0, atol=0)


def check_gate(gate, up):
    dh = torch.randn(gate.shape).to(gate)
    wide = [tensor.detach().double().requires_grad_() for tensor in (gate, up)]
    exact = results(wide[0] / (1 + torch.exp(-wide[0])) * wide[1], dh.double(), wide)
    for found, expected in zip(results(silu_gate(gate, up), dh, [gate, up]), exact):
        assert found.dtype == gate.dtype
        assert_accurate(found, expected)
    assert torch.equal(gate.double(), wide[0]) and torch.equal(up.double(), wide[1])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gate(device, dtype, layout):
    pair = (3 * torch.randn(2, 3, 9, 264)).to(device, dtype)
    check_gate(*(LAYOUTS[layout](half).requires_grad_() for half in pair))


@pytest.mark.no_launch
@pytest.mark.parametrize("shape", [(), (5,), (0, 4), (4, 0), (3, 1), (2, 3, 6)])
def test_gate_of_any_shape(device, shape):
    check_gate(*(torch.randn(shape).to(device).requires_grad_() for _ in range(2)))


@pytest.mark.parametrize("width, gap", [(16, 0), (16, 1), (7, 0)])
def test_gate_of_packed_halves_and_broadcast_rows(device, width, gap):
    packed = torch.randn(2, 5, 2 * width + gap).to(device).requires_grad_()
    gate, up = packed[..., :width], packed[..., width : 2 * width]
    check_gate(gate, up)
    check_gate(gate, up[0, 0].expand_as(gate))


def test_gate_second_derivative(device):
    pair = torch.randn(2, 3, 8).to(device).requires_grad_()

    def curvature(h):
        (grad,) = torch.autograd.grad(h.square().sum(), pair, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), pair)

    expected = curvature(pair[0] * pair[0].sigmoid() * pair[1])
    torch.testing.assert_close(curvature(silu_gate(*pair)), expected)


def test_gate_refuses_unlike_halves():
    gate = torch.ones(2, 4)
    for up in (gate[0], gate.half(), None):
        with pytest.raises(RuntimeError, match=r"up must be torch.float32 of shape \(2, 4\)"):
            silu_gate(gate, up)


@pytest.mark.large
@pytest.mark.parametrize("path", ["auto", "plain"])
def test_more_than_2_to_the_31_elements(cuda, force, path):
    force(path)
    module = FusedDenseGeluDense(8, 4096, 8, device=cuda, dtype=torch.bfloat16)
    x = torch.randn(2**19 + 8, 8, device=cuda, dtype=torch.bfloat16, requires_grad=True)
    ends = [0, 1, -2, -1]
    few = x.detach()[ends].requires_grad_()
    y, dx, dbias = results(module(x)[ends], few.detach(), [x, module.bias1])
    expected = results(module(few), few.detach(), [few, module.bias1])
    torch.testing.assert_close([y, dx[ends], dbias], expected, rtol=0.02, atol=0.01)


@pytest.mark.large
def test_gate_of_more_than_2_to_the_31_elements(cuda):
    gate = torch.randn(2**19 + 8, 4096, device=cuda, dtype=torch.bfloat16)
    h = steps.GATE(gate, gate, False)
    dgate = steps.GATE_BACKWARD(h, gate, gate, False, False)[0]
    for ends in (slice(8), slice(-8, None)):
        few = gate[ends]
        assert torch.equal(h[ends], steps.GATE(few, few, False))
        assert torch.equal(dgate[ends], steps.GATE_BACKWARD(h[ends], few, few, False, False)[0])
