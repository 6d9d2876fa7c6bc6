"""The planned path of FusedDense and the GELU pair. The emulator gets a stand-in for cuBLASLt."""

import ctypes

import pytest
import torch

from apex._dense import cublaslt, epilogues, prepared, rule
from tests.dense.oracle import build, check, draw, gelu, plain
from tests.support.numerics import LAYOUTS

pytestmark = pytest.mark.no_launch
BF16 = torch.bfloat16
both_blocks = pytest.mark.parametrize("kind", ["dense", "gelu"])


def tensor_at(address, dtype, shape, strides):
    size = torch.Size(shape).numel() * torch.finfo(dtype).bits // 8
    memory = (ctypes.c_char * size).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


class StandIn:
    """Does on the CPU what a plan of the library does, and scribbles on its workspace."""

    workspace_bytes = 300

    def __init__(self, *fields):
        self.problem = cublaslt.Problem(*fields)

    def run(self, left, right, out, workspace, bias=0, aux=0):
        p = self.problem
        ctypes.memset(workspace, 255, self.workspace_bytes)
        assert (bool(bias), bool(aux)) == (bool(p.epilogue & 4), bool(p.epilogue & 128))
        left = tensor_at(left, p.dtype, (p.m, p.k), p.left_strides).double()
        result = left @ tensor_at(right, p.dtype, (p.k, p.n), p.right_strides).double()
        if bias:
            result += tensor_at(bias, p.dtype, (p.n,), (1,))
        z = tensor_at(aux, p.dtype, (p.m, p.n), (p.n, 1)) if aux else None
        if p.epilogue == cublaslt.DGELU:
            result = torch.autograd.functional.vjp(gelu, z.double(), result)[1]
        elif aux:
            z.copy_(result)
            result = gelu(result)
        tensor_at(out, p.out_dtype, (p.m, p.n), p.out_strides).copy_(result)


@pytest.fixture(params=[True, False], ids=["slope in product", "slope in kernel"])
def planned(request, kernel_device, monkeypatch):
    monkeypatch.setattr(rule, "gelu_gradient_epilogue", lambda weight: request.param)
    if kernel_device.type == "cpu":
        monkeypatch.setattr(rule, "activation_epilogue", lambda x, activation: True)
        monkeypatch.setattr(cublaslt, "plan", StandIn)
    return kernel_device


def was_planned(y):
    return type(y.grad_fn).__name__ == "PreparedFunctionBackward"


@both_blocks
@pytest.mark.parametrize("stored", [BF16, torch.float32])
@pytest.mark.parametrize("bias", [True, False])
def test_matches_fp64(planned, kind, stored, bias):
    module = build(kind, planned, stored, bias=bias)
    call = torch.autocast(planned.type, BF16, enabled=stored != BF16)(module)
    for lead, needs_dx in (((3, 50), True), ((3, 50), False), ((), True)):
        x = draw(module, *lead, dtype=BF16).requires_grad_(needs_dx)
        assert was_planned(check(module, x, call, LAYOUTS["transposed"])[0])


@both_blocks
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_at_the_widths_of_gpt2(cuda, kind, dtype):
    module = build(kind, cuda, sizes=(768, 3072, 768))
    x = draw(module, 4, 1024, dtype=dtype)
    assert was_planned(check(module, x, torch.autocast("cuda", dtype)(module))[0])


def test_a_plan_serves_only_what_it_was_made_for(planned):
    module = build("gelu", planned)
    x = draw(module, 8, dtype=BF16)
    call = torch.autocast(planned.type, BF16)(module)
    assert was_planned(call(x))
    with pytest.raises(RuntimeError, match=r"weight1 must be torch\.bfloat16"):
        module(x)
    for layout in ("misaligned", "transposed"):
        assert not was_planned(check(module, LAYOUTS[layout](x), call)[0])
    module.weight1.data = module.weight1.data.bfloat16()
    module.bias2 = None
    assert was_planned(check(module, x, call)[0])
    module.weight2.requires_grad_(False)
    assert not was_planned(check(module, x, call)[0])
    module.weight2 = torch.nn.Parameter(module.weight2[:, :8].clone())
    with pytest.raises(RuntimeError, match="weight2 must be"):
        call(x)


@both_blocks
def test_saved_tensors_may_come_back_in_another_layout(planned, kind):
    module = build(kind, planned)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), LAYOUTS["strided"]):
        call = torch.autocast(planned.type, BF16)(module)
        assert was_planned(check(module, draw(module, 8, dtype=BF16), call)[0])


@both_blocks
@pytest.mark.parametrize("product", ["forward", "input_gradient"])
def test_a_late_refusal_gives_the_same_result(planned, monkeypatch, kind, product):
    def refuse(*args):
        raise cublaslt.Declined

    module = build(kind, planned, BF16)
    x = draw(module, 8)
    module(x)
    (block,) = prepared.blocks.values()
    monkeypatch.setattr(getattr(block.last, product), "run", refuse)
    check(module, x)


def test_second_derivative(planned):
    module = build("gelu", planned, BF16)
    x = draw(module, 8)

    def curvature(y):
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), module.weight1)[0].float()

    found, expected = curvature(module(x)), curvature(plain(module, x))
    assert (found - expected).norm() < 0.02 * expected.norm()


@both_blocks
def test_parameters_may_change_dtype_before_backward(planned, kind):
    module = build(kind, planned, BF16)
    x = draw(module, 8)
    y = module(x)
    assert was_planned(y)
    (expected,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    module.float()  # Swaps each parameter's memory, which autograd does not notice.
    (found,) = torch.autograd.grad(y.sum(), x)
    assert (found - expected).norm() < 0.02 * expected.norm()


@both_blocks
def test_a_weight_released_before_backward_is_an_error(planned, kind):
    module = build(kind, planned, BF16)
    y = module(draw(module, 8))
    weight = next(module.parameters())
    weight.data = weight.new_empty(0)
    with pytest.raises(RuntimeError):
        y.sum().backward()


def test_the_gradient_epilogue_takes_no_weight_that_has_changed(monkeypatch):
    products = []
    monkeypatch.setattr(cublaslt, "matmul", lambda *args: products.append(args))
    dy, weight, z = (torch.ones(shape, dtype=BF16) for shape in ((4, 8), (8, 16), (4, 16)))
    for changed in (weight.float(), weight[:0], weight.to("meta")):
        with pytest.raises(cublaslt.Declined):
            epilogues.gelu_gradient(dy, changed, z, None)
    epilogues.gelu_gradient(dy, weight, z, None)
    assert len(products) == 1


@both_blocks
@pytest.mark.skipif(not hasattr(torch, "func"), reason="needs PyTorch 2.0")
def test_backward_under_vmap(planned, kind):
    module = build(kind, planned, BF16)
    x = draw(module, 3)
    y = module(x)

    def gradient(dy):
        return torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    dys = torch.randn(2, *y.shape, device=y.device, dtype=BF16)
    expected = torch.stack([gradient(dy) for dy in dys])
    assert (torch.vmap(gradient)(dys) - expected).norm() < 0.02 * expected.norm()
