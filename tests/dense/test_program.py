"""Programs on bare addresses, with each epilogue. The emulator gets a stand-in for cuBLASLt."""

import ctypes

import pytest
import torch

from apex._dense.products import cublaslt
from apex._dense.steps.program import Program
from tests.dense.oracle import build, check, draw, gelu
from tests.dense.test_functions import FUNCTIONS, Block
from tests.support.numerics import LAYOUTS

pytestmark = pytest.mark.no_launch
BF16 = torch.bfloat16


def matrix_at(address, dtype, shape, strides):
    elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    memory = (ctypes.c_char * (elements * torch.finfo(dtype).bits // 8)).from_address(address)
    assert address % 16 == 0
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


class StandIn:
    """Does on the CPU what a plan of the library does, and scribbles on its workspace."""

    workspace_bytes = 300

    def __init__(self, *fields):
        self.problem = cublaslt.Problem(*fields)

    def run(self, left, right, out, workspace, bias, aux, scale, add):
        p = self.problem
        ctypes.memset(workspace, 255, self.workspace_bytes)
        assert (bool(bias), bool(aux)) == (bool(p.epilogue & 4), bool(p.epilogue & 128))
        left = matrix_at(left, p.dtype, (p.m, p.k), p.left_strides).double()
        result = scale * left @ matrix_at(right, p.dtype, (p.k, p.n), p.right_strides).double()
        out = matrix_at(out, p.out_dtype, (p.m, p.n), p.out_strides)
        if bias or add:
            result += matrix_at(bias, p.dtype, (p.n,), (1,)) if bias else out
        z = matrix_at(aux, p.dtype, (p.m, p.n), (p.n, 1)) if aux else None
        if p.epilogue == cublaslt.DGELU:
            result = torch.autograd.functional.vjp(gelu, z.double(), result)[1]
        elif aux:
            z.copy_(result)
        if p.epilogue & (cublaslt.GELU | cublaslt.RELU):
            result = gelu(result) if p.epilogue & cublaslt.GELU else result.relu()
        out.copy_(result)


@pytest.fixture(params=["plain", "epilogue"])
def planned(request, kernel_device, force, monkeypatch):
    force(request.param)
    if kernel_device.type == "cpu":
        monkeypatch.setattr(cublaslt, "plan", StandIn)
    return kernel_device


@pytest.mark.parametrize("kind", ["dense", "gelu", "gelu-recompute", "relu", "swiglu", *FUNCTIONS])
@pytest.mark.parametrize("stored", [BF16, torch.float32])
def test_matches_fp64(planned, kind, stored):
    module = (Block if kind in FUNCTIONS else build)(kind, planned, stored)
    call = torch.autocast(planned.type, BF16, enabled=stored != BF16)(module)
    for lead, needs_dx in (((3, 10), True), ((), False)):
        x = draw(module, *lead, dtype=BF16).requires_grad_(needs_dx)
        check(module, x, call, LAYOUTS["transposed"])


@pytest.mark.parametrize("kind", ["dense", "gelu"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_at_the_widths_of_gpt2(cuda, kind, dtype):
    module = build(kind, cuda, sizes=(768, 3072, 768))
    check(module, draw(module, 4, 1024, dtype=dtype), torch.autocast("cuda", dtype)(module))


def test_a_program_serves_only_what_it_was_made_for(planned):
    module = build("gelu", planned)
    x = draw(module, 8, dtype=BF16)
    call = torch.autocast(planned.type, BF16)(module)
    check(module, x, call)
    with pytest.raises(RuntimeError, match=r"weight1 must be torch\.bfloat16"):
        module(x)
    for layout in ("misaligned", "transposed"):
        check(module, LAYOUTS[layout](x).requires_grad_(), call)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), LAYOUTS["strided"]):
        check(module, x, call)
    module.weight1.data, module.bias1.data = module.weight1.half(), module.bias1.bfloat16()
    module.bias2 = None
    check(module, x, call)
    module.weight2 = torch.nn.Parameter(module.weight2[:, :8].clone())
    with pytest.raises(RuntimeError, match="weight2 must be"):
        call(x)


@pytest.mark.parametrize("refused", range(6))
def test_a_late_refusal_gives_the_same_result(planned, monkeypatch, refused):
    kind = StandIn if planned.type == "cpu" else cublaslt.Plan
    products, run = iter(range(6)), kind.run

    def refuse(*args):
        if next(products) == refused:
            raise cublaslt.NoAlgorithm
        run(*args)

    monkeypatch.setattr(kind, "run", refuse)
    module = build("gelu", planned, BF16)
    check(module, draw(module, 8))


def test_a_weight_released_before_backward_is_an_error(kernel_device):
    module = build("gelu", kernel_device, BF16)
    y = module(draw(module, 8))
    module.weight2.data = module.weight2.new_empty(0)
    with pytest.raises(RuntimeError, match="change it only after backward"):
        y.sum().backward()


def test_arrays_share_memory_only_after_their_last_use():
    x, seen = torch.ones(64), []
    program = Program([x])
    chain = [*program.inputs, *[program.new((64,), x.dtype) for _ in range(9)]]
    for source, target in zip(chain, chain[1:]):
        program.add(lambda *addresses: seen.append(addresses), (source, target, chain[1]))
    program.finish([], None)
    program.run(x)
    assert all(len(set(addresses)) == 3 for addresses in seen[2:])
    assert len({target for _, target, _ in seen}) == 3


def test_many_layers_on_one_input_are_each_planned_once(kernel_device, monkeypatch):
    heads = [build("dense", kernel_device, sizes=(16, 0, width)) for width in range(1, 25)]
    x = draw(heads[0], 3)
    expected = [head(x) for head in heads]
    monkeypatch.setattr(Program, "finish", None)
    torch.testing.assert_close([head(x) for head in heads], expected, rtol=0, atol=0)
