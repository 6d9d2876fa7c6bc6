"""The modules and Function classes under torch.compile and export."""

import pytest
import torch

from apex._core import compat
from apex.fused_dense import FusedDenseGeluDenseFunc, silu_gate
from apex.mlp import MlpFunction
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32
from tests.conftest import launches
from tests.dense.oracle import build, check, draw, main_blocks
from tests.dense.test_functions import Block

pytestmark = pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs PyTorch 2.4")


def compiled(function, device, **options):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@main_blocks
@pytest.mark.no_launch
def test_one_graph(real_device, kind):
    module, before = build(kind, real_device), launches()
    check(module, draw(module, 2, 5), compiled(module, real_device))
    # A single layer is left to the compiler.
    assert (launches() > before) == (real_device.type == "cuda" and kind != "dense")


@pytest.mark.parametrize("kind", ["gelu", "relu", "swiglu"])
def test_autocast_with_any_number_of_rows(cuda, kind):
    module = build(kind, cuda)
    call = torch.autocast("cuda", torch.bfloat16)(compiled(module, cuda, dynamic=True))
    check(module, draw(module, 3, 5), call, dtype=torch.bfloat16)
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(module, draw(module, 6, 7), call, dtype=torch.bfloat16)


def test_inference_and_frozen_weights(cuda):
    module = build("gelu", cuda).requires_grad_(False)
    call, x = compiled(module, cuda), draw(module, 5)
    check(module, x, call)
    with torch.no_grad():
        torch.testing.assert_close(call(x), module(x))


def test_compiled_cuda_graphs(cuda):
    module = build("gelu", cuda)
    call = compiled(module, cuda, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        check(module, draw(module, 8), call)


@pytest.mark.no_launch
def test_autocast_with_symbolic_shapes(device):
    module = build("gelu-recompute", device)
    call = torch.autocast(device.type, torch.bfloat16)(compiled(module, device, dynamic=True))
    check(module, draw(module, 2, 5), call, dtype=torch.bfloat16)


@pytest.mark.parametrize("kind", ["half", "packed lora mlp"])
def test_functions_without_a_module(kernel_device, kind):
    module = Block(kind, kernel_device)
    check(module, draw(module, 2, 5), compiled(module, kernel_device))


@pytest.mark.no_launch
def test_functions_and_the_gate(real_device):
    pair, mlp = build("gelu", real_device), build("sigmoid", real_device)
    for module, call in [
        (pair, lambda x: FusedDenseGeluDenseFunc.apply(x, *pair.parameters())),
        (mlp, lambda x: MlpFunction.apply(1, 2, x, *mlp.weights, *mlp.biases)),
    ]:
        check(module, draw(module, 2, 5), compiled(call, real_device))
    gate, up = torch.randn(2, 3, 8, device=real_device)
    torch.testing.assert_close(compiled(silu_gate, real_device)(gate, up), silu_gate(gate, up))


@pytest.mark.no_launch
@pytest.mark.parametrize("kind", ["relu", "sigmoid"])
def test_mlp_function_of_a_matrix_has_a_gradient(real_device, kind):
    mlp = build(kind, real_device)
    call = compiled(
        lambda x: MlpFunction.apply(1, mlp.activation, x, *mlp.weights, *mlp.biases), real_device
    )
    check(mlp, draw(mlp, 5), call)


@pytest.mark.no_launch
@pytest.mark.parametrize("kind", ["dense", "gelu-recompute", "relu", "swiglu"])
def test_export_gives_standard_operators(real_device, kind):
    module = build(kind, real_device)
    x, other = draw(module, 4).detach(), draw(module, 9).detach()
    rows = torch.export.Dim("rows")
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: rows}])
    assert "apex" not in str(program.graph)
    torch.testing.assert_close(program.module()(other), module(other))


@pytest.mark.no_launch
def test_accumulation(real_device):
    x = torch.ones(257, 8, device=real_device, dtype=torch.bfloat16, requires_grad=True)
    dweight = torch.ones(8, 8, device=real_device)
    compiled(wgrad_gemm_accum_fp32, real_device)(x, x, dweight)
    assert dweight.eq(258).all()
