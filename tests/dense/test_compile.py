"""torch.compile, export, tracing and torch.func."""

import pytest
import torch

from apex._core import compat
from apex._dense import operators
from apex._dense.settings import GELU_TANH, NONE, RELU, Settings
from apex.fused_dense import FusedDenseGeluDenseFunc, silu_gate
from apex.mlp import MlpFunction
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32
from tests.conftest import launches
from tests.dense.oracle import build, check, draw, every_block
from tests.support.marks import needs_torchscript

pytestmark = pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs PyTorch 2.4")


def compiled(function, device, **options):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@every_block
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


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("dense", Settings((NONE,))),
        ("gelu", Settings((GELU_TANH, NONE), recompute=True)),
        ("relu", Settings((RELU,) * 3)),
        ("swiglu", Settings((NONE,) * 3, gated=True)),
    ],
)
def test_operators_on_the_cpu(kind, settings):
    """Only a GPU tensor reaches them through a module."""
    module = build(kind, "cpu")
    call = compiled(
        lambda x: operators.block(x.bfloat16(), settings, *module.parameters()),
        torch.device("cpu"),
        dynamic=True,
    )
    check(module, draw(module, 2, 5), call, dtype=torch.bfloat16)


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


@needs_torchscript
@pytest.mark.no_launch
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["dense", "gelu-recompute", "relu", "swiglu"])
def test_tracing_gives_standard_operators(real_device, kind):
    module = build(kind, real_device)
    x, other = draw(module, 4).detach(), draw(module, 9).detach()
    traced = torch.jit.trace(module, x)
    assert "PythonOp" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(other), module(other))


@pytest.mark.no_launch
def test_accumulation(real_device):
    x = torch.ones(257, 8, device=real_device, dtype=torch.bfloat16, requires_grad=True)
    dweight = torch.ones(8, 8, device=real_device)
    compiled(wgrad_gemm_accum_fp32, real_device)(x, x, dweight)
    assert dweight.eq(258).all()


@every_block
def test_vmap(kind):
    module = build(kind, "cpu")
    x = draw(module, 3, 4)
    torch.testing.assert_close(torch.func.vmap(module)(x), module(x))
