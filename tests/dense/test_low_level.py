"""fused_dense_cuda, mlp_cuda and fused_weight_gradient_mlp_cuda."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fused_dense_cuda
import mlp_cuda
from apex._dense.products import cublaslt
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32
from tests.dense.oracle import build, calls, draw, gelu, plain, results
from tests.support import golden
from tests.support.numerics import LAYOUTS, assert_accurate

pytestmark = pytest.mark.no_launch
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
ACCUMULATIONS = [
    *[(wgrad_gemm_accum_fp32, dtype, F32) for dtype in (F32, F16, BF16)],
    *[(wgrad_gemm_accum_fp16, dtype, dtype) for dtype in (F16, BF16)],
]


def assert_same(found, expected):
    assert type(found) is list and not any(tensor.requires_grad for tensor in found)
    bound = 1e-12 if found[0].dtype == torch.float64 else 1e-5
    torch.testing.assert_close(found, expected, rtol=bound, atol=bound)


@pytest.fixture(params=["contiguous", "transposed", "fp64", "epilogue"])
def problem(request, device, force):
    """Gives a module, x, dy, the expected output and gradients, and a layout for the arguments."""
    layout = LAYOUTS.get(request.param, lambda tensor: tensor)
    force("epilogue" if request.param == "epilogue" else "plain")

    def make(kind, bias=True):
        module = build(kind, device, torch.float64 if request.param == "fp64" else F32, bias=bias)
        x = draw(module, *((8,) if request.param == "contiguous" else (2, 4)))
        y = plain(module, x)
        dy = torch.randn_like(y)
        return module, layout(x), layout(dy), results(y, dy, [x, *module.parameters()]), layout

    return make


def test_linear_bias(problem):
    module, x, dy, expected, layout = problem("dense")
    weight, bias = map(layout, module.parameters())
    with torch.autocast(x.device.type, BF16):
        assert_same([fused_dense_cuda.linear_bias_forward(x, weight, bias)], expected[:1])
        assert_same(fused_dense_cuda.linear_bias_backward(x, weight, dy), expected[1:])


def test_linear_gelu_linear(problem):
    module, x, dy, expected, layout = problem("gelu")
    weight1, bias1, weight2, bias2 = map(layout, module.parameters())
    h, _, z = found = fused_dense_cuda.linear_gelu_linear_forward(x, weight1, bias1, weight2, bias2)
    exact_z = x @ weight1.t() + bias1
    assert_same(found, [gelu(exact_z), expected[0], exact_z])
    arguments = [x, layout(z), layout(h), weight1, weight2, dy]
    before = [tensor.clone() for tensor in arguments]
    assert_same(fused_dense_cuda.linear_gelu_linear_backward(*arguments), expected[1:])
    assert all(map(torch.equal, arguments, before))


@pytest.mark.parametrize("kind, bias", [("none", 1), ("relu", 1), ("relu", 0), ("sigmoid", 1)])
def test_mlp(problem, kind, bias):
    module, x, dy, expected, layout = problem(kind, bias)
    inputs = [x, *map(layout, module.weights + module.biases)]
    y, reserved = outputs = mlp_cuda.forward(bias, module.activation, inputs)
    assert reserved.dim() == 1 and reserved.dtype == x.dtype
    assert_same([y], expected[:1])
    grads = [expected[1], *expected[2::2], *expected[3::2]] if bias else expected[1:]
    for _ in range(2):
        assert_same(mlp_cuda.backward(bias, module.activation, dy, outputs, inputs), grads)


def test_saved_tensors_and_gradients_are_checked(device):
    x, w, short = (torch.ones(shape, device=device) for shape in ((4, 8), (8, 8), (3, 8)))
    backward = fused_dense_cuda.linear_gelu_linear_backward
    for name, call in [
        ("d_output", lambda: fused_dense_cuda.linear_bias_backward(x, w, short)),
        ("gelu_in", lambda: backward(x, short, x, w, w, x)),
        ("output1", lambda: backward(x, x, x.half(), w, w, x)),
        ("d_output2", lambda: backward(x, x, x, w, w, short)),
        ("grad_o", lambda: mlp_cuda.backward(0, 1, short, [x, x.view(-1)], [x, w, w])),
        (r"fprop_outputs\[1\]", lambda: mlp_cuda.backward(0, 1, x, [x, x[0]], [x, w, w])),
        ("fprop_outputs", lambda: mlp_cuda.backward(0, 1, x, [x], [x, w, w])),
    ]:
        with pytest.raises(RuntimeError, match=f"^{name} must be"):
            call()


@pytest.mark.parametrize("case", golden.cases("call", "fused_weight_gradient_mlp_cuda"))
def test_recorded_accumulations(device, case):
    args = golden.copy_to(case["args"], device)
    assert golden.resolve(case["target"])(*args) is None
    recorded = golden.copy_to(case["args_after"], device)
    bound = 2 * torch.finfo(args[2].dtype).eps * recorded[2].abs().max().item()
    torch.testing.assert_close(list(args), list(recorded), rtol=0, atol=bound)


def check_accumulation(function, x, dy, dweight):
    rows = x.shape[:-1].numel()
    product = dy.reshape(rows, dy.shape[-1]).double().t() @ x.reshape(rows, x.shape[-1]).double()
    exact = dweight.detach().double() + product
    function(x, dy, dweight)
    # For a 16-bit result, cuBLAS may round the product before it adds it.
    peer = exact - product + product.to(dweight.dtype)
    assert_accurate(dweight, exact, peer, ulps=16 + rows**0.5)


@given(
    which=st.sampled_from(ACCUMULATIONS),
    lead=st.lists(st.integers(0, 9), max_size=3),
    widths=st.tuples(*[st.sampled_from([1, 7, 16, 136])] * 2),
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("target_layout", LAYOUTS)
def test_accumulation_in_any_layout(real_device, which, lead, widths, layout, target_layout):
    torch.manual_seed(0)
    function, dtype, target = which
    x, dy = (LAYOUTS[layout](torch.randn(*lead, n).to(real_device, dtype)) for n in widths)
    dweight = torch.randn(widths[::-1]).to(real_device, target)
    check_accumulation(function, x, dy, LAYOUTS[target_layout](dweight))


@pytest.mark.parametrize("function, dtype, target", ACCUMULATIONS)
@pytest.mark.parametrize("start", [1, 8])
def test_accumulation_into_a_flat_buffer(device, function, dtype, target, start):
    buffer = torch.ones(64 * 128 + 16, device=device, dtype=target)
    x, dy = (torch.randn(512, 2, n).to(device, dtype).requires_grad_() for n in (128, 64))
    version, before = buffer._version, calls("weight_gradient_accumulation")
    with torch.autocast(device.type, BF16):
        check_accumulation(function, x, dy, buffer[start : start + 64 * 128].view(64, 128))
    assert buffer[:start].eq(1).all() and buffer[start + 64 * 128 :].eq(1).all()
    assert buffer._version > version and not buffer.requires_grad
    assert calls("weight_gradient_accumulation") - before == (device.type == "cuda")


@pytest.mark.parametrize("function, dtype, target", ACCUMULATIONS)
def test_accumulation_makes_no_temporary(cuda, function, dtype, target):
    x, dy, dweight = (torch.ones(8192, 8192, device=cuda, dtype=t) for t in (dtype, dtype, target))
    torch.cuda.reset_peak_memory_stats()
    function(x, dy, dweight.zero_())
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= cublaslt.WORKSPACE_BYTES < dweight.nbytes
    assert dweight.eq(8192).all()


def test_accumulation_refuses_bad_arguments_before_it_writes(device):
    x, dy, dweight = (torch.ones(shape, device=device) for shape in ((4, 8), (4, 2), (2, 8)))
    for name, function, args in [
        ("input", wgrad_gemm_accum_fp16, (x, dy, dweight)),
        ("input", wgrad_gemm_accum_fp32, (x.double(), dy.double(), dweight)),
        ("d_output", wgrad_gemm_accum_fp32, (x.half(), dy, dweight)),
        ("d_output", wgrad_gemm_accum_fp32, (x, dy[:3], dweight)),
        ("d_output", wgrad_gemm_accum_fp32, (x, dy.to("meta"), dweight)),
        ("d_weight", wgrad_gemm_accum_fp32, (x, dy, dweight.t())),
        ("d_weight", wgrad_gemm_accum_fp32, (x, dy, None)),
        ("d_weight", wgrad_gemm_accum_fp16, (x.half(), dy.half(), dweight)),
    ]:
        with pytest.raises(RuntimeError, match=f"^{name} must be"):
            function(*args)
    assert dweight.eq(1).all()
