"""The elementwise kernels on their own, where no product's error hides theirs."""

import pytest
import torch

from apex._dense.activations import GELU_ERF, GELU_TANH, RELU, SIGMOID
from apex._dense.steps import plans
from apex._dense.steps.planned import Routine
from apex.fused_dense import FusedDenseGeluDense, gated_activation, silu_gate
from tests.dense.oracle import gelu, results
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS, assert_accurate, misaligned

FORMULAS = {
    RELU: torch.relu,
    SIGMOID: torch.sigmoid,
    GELU_TANH: gelu,
    GELU_ERF: lambda z: gelu(z, "none"),
}


GATES = {"silu": lambda z: z / (1 + torch.exp(-z)), "gelu": FORMULAS[GELU_ERF], "gelu_tanh": gelu}


def run(statement, *tensors):
    """The results of `statement(steps, *tensors)`, on kernels where there are any."""
    launch = Routine(lambda steps, _, __, *arrays: statement(steps, *arrays), None, None, *tensors)
    return launch.run(*tensors)


def column_sums(dz):
    return run(lambda steps, dz: [steps.column_sums(dz, torch.float32)], dz)[0]


def backward(da, saved, activation):
    again = activation in (GELU_TANH, GELU_ERF)
    return run(
        lambda steps, *both: steps.activation_backward(
            *both, activation, torch.float32, again=again
        ),
        da,
        saved,
    )


def check_activation(z, activation):
    da, wide = torch.randn_like(z), z.double().requires_grad_()
    exact_a, exact_dz = results(FORMULAS[activation](wide), da.double(), [wide])
    (a,) = run(lambda steps, z: [steps.activate(z, activation)], z)
    assert_accurate(a, exact_a, ulps=4)
    from_z = activation in (GELU_TANH, GELU_ERF)
    if activation == SIGMOID:
        exact_dz = da.double() * a.double() * (1 - a.double())
    dz, dbias, again = backward(da, z if from_z else a, activation)
    assert_accurate(dz, exact_dz)
    assert_accurate(dbias, exact_dz.sum(0))
    if from_z:
        assert_accurate(again, exact_a, ulps=4)


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_activations(device, needs_products, activation, dtype):
    needs_products(device, dtype)  # Older versions lack accurate activations there too.
    z = (2 * torch.randn(150, 264)).to(device, dtype)
    check_activation(z, activation)


@pytest.mark.parametrize(
    "rows, cols", [(1, 1), (700, 3), (9, 1031), (2500, 8), (3, 4104), (40, 10)]
)
def test_tile_edges(kernel_device, rows, cols):
    z = torch.randn(rows, cols).to(kernel_device)
    check_activation(z, GELU_TANH)
    assert_accurate(column_sums(z), z.double().sum(0), z.sum(0))


@pytest.mark.parametrize("cols", [8, 768, 3072])
def test_bias_gradient_of_many_rows_is_accurate_and_repeatable(cuda, cols):
    dy = torch.randn(20011, cols, device=cuda).bfloat16()
    first, second = column_sums(dy), column_sums(dy)
    assert_accurate(first, dy.double().sum(0))
    assert torch.equal(first, second)


@pytest.mark.parametrize("activation", [GELU_TANH, GELU_ERF])
def test_gelu_saturates_without_nan(device, activation):
    z = torch.tensor([[15.0, 1e4, 1e20, 1e38, -15.0, -1e4, -1e20, -1e38]], device=device)
    dz, _, a = backward(torch.ones_like(z), z, activation)
    torch.testing.assert_close([a, dz], [z.relu(), (z > 0).float()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_parameters_are_cast_as_pytorch_casts_them(kernel_device, dtype):
    sizes = [1, 4099, 0, 2048, 6, 3, 2049, 40]  # More than one launch takes.
    parameters = [misaligned(1e4 * torch.randn(size).to(kernel_device)) for size in sizes]
    parameters[1] = parameters[1].bfloat16()
    (vector,) = run(lambda steps, *arrays: [steps.cast(arrays, dtype)], *parameters)
    found = [
        room[:size] for room, size in zip(vector.split(list(map(plans.cast_room, sizes))), sizes)
    ]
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


@pytest.mark.parametrize("activation", GATES)
@pytest.mark.parametrize("dtype, width", [(torch.bfloat16, 136), (torch.float32, 7)])
def test_each_gate_of_one_packed_tensor(device, activation, dtype, width):
    packed = (3 * torch.randn(2, 5, 2 * width + 8)).to(device, dtype)[..., 8:].requires_grad_()
    dh, wide = torch.randn(2, 5, width).to(packed), packed.detach().double().requires_grad_()
    exact = results(GATES[activation](wide[..., :width]) * wide[..., width:], dh.double(), [wide])
    for halves in ([packed], packed.chunk(2, -1)):
        h = gated_activation(*halves, activation=activation)
        for found, expected in zip(results(h, dh, [packed]), exact):
            assert_accurate(found, expected)


def test_gate_refuses_unlike_halves():
    gate = torch.ones(2, 4)
    for up in (gate[0], gate.half(), None):
        with pytest.raises(RuntimeError, match=r"up must be torch.float32 of shape \(2, 4\)"):
            silu_gate(gate, up)
    with pytest.raises(RuntimeError, match="gate must be a tensor whose last dimension is even"):
        gated_activation(gate[:, 1:])
    with pytest.raises(ValueError, match=r"activation must be one of .*'gelu_tanh'"):
        gated_activation(gate, activation="tanh")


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

    def both_ways(z):
        h = silu_gate(z.requires_grad_(), z.detach())
        return results(h, h.detach(), [z])

    found = both_ways(gate)
    for ends in (slice(8), slice(-8, None)):
        assert all(map(torch.equal, [t[ends] for t in found], both_ways(gate.detach()[ends])))
