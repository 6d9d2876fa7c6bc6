"""torch.compile, export, tracing, scripting and CUDA graphs."""

import io

import pytest
import torch
from torch import nn

from apex._core import compat, modes
from apex._core.errors import KernelUnavailable
from apex._core.family import resolve
from apex._norm.family import FAMILY
from apex.contrib.group_norm import GroupNorm
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedRMSNorm
from apex.normalization import fused_layer_norm as api
from tests.conftest import launches
from tests.norm.oracle import BF16, F32, check_module, randomized
from tests.norm.test_functions import EPS, FORMS, Problem
from tests.support.marks import needs_torchscript

needs_operators = pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs custom operators")


class Model(nn.Module):
    """Every form of norm, on [samples, 4, 4, 24]."""

    def __init__(self, device):
        super().__init__()
        self.layer = FusedLayerNorm(24, device=device)
        self.rms = FusedRMSNorm(24, memory_efficient=True, zero_centered_gamma=True, device=device)
        self.fast = FastLayerNorm(24, device=device)
        self.group = GroupNorm(3, 24, act="silu", device=device)
        randomized(self)

    def forward(self, x):
        y, stream = self.rms(self.layer(x), x)
        y = api.fused_rms_norm(self.fast(y) + stream, (24,))
        y = api.FusedLayerNormAffineFunction.apply(y, self.layer.weight, self.fast.bias, (24,), 0.1)
        return self.group(y.permute(0, 3, 1, 2))


def take_operators(monkeypatch):
    """Put custom operators into graphs on the CPU too. They run the reference there."""

    def decline(*args):
        raise KernelUnavailable("there is no GPU", expected=True)

    monkeypatch.setattr(modes, "takes_kernels", lambda tensor: True)
    for operator in map(resolve, FAMILY.operators):
        monkeypatch.setattr(operator, "Forward", decline)
        monkeypatch.setattr(operator, "Backward", decline)


def sample(device, samples=2):
    return torch.randn(samples, 4, 4, 24, device=device, requires_grad=True)


def results(run, model, x):
    y = run(x)
    return y, *torch.autograd.grad(y.float().sin().sum(), [x, *model.parameters()])


@needs_operators
@pytest.mark.parametrize("autocast", [False, True])
def test_compile_makes_one_graph_for_all_row_counts(real_device, autocast, monkeypatch):
    # On the CPU, one of the two cases takes the operators too.
    by_operators = real_device.type == "cuda" or autocast
    if real_device.type == "cpu" and by_operators:
        take_operators(monkeypatch)
    torch.compiler.reset()
    graphs, model = [], Model(real_device)

    def backend(graph, inputs):
        graphs.append("".join(getattr(part, "code", "") for part in graph.modules()))
        name = "inductor" if real_device.type == "cuda" else "aot_eager"
        return torch._dynamo.lookup_backend(name)(graph, inputs)

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    tolerance = 0.1 if autocast else 1e-4
    for samples in (2, 5, 7):
        x = sample(real_device, samples)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.autocast(real_device.type, BF16, enabled=autocast):
            before = launches()
            found = results(compiled, model, x)
            inside = launches() - before
            expected = results(model, model, x)
        # Each of the six norms launches at least one kernel each way.
        assert inside >= 12 or real_device.type == "cpu"
        assert found[0].dtype == (BF16 if autocast else F32)
        for ours, eager in zip(found, expected):
            slack = tolerance * eager.abs().max().item()
            torch.testing.assert_close(ours, eager, rtol=0, atol=slack)
    assert len(graphs) == 1
    assert graphs[0].count("_norm_forward.default(") == 6 * by_operators


@needs_operators
@pytest.mark.parametrize("by_operators", [False, True])
@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.no_launch
def test_compiled_autograd_functions_keep_their_gradients(
    real_device, by_operators, memory_efficient, monkeypatch
):
    if real_device.type == "cpu" and by_operators:
        take_operators(monkeypatch)
    torch.compiler.reset()
    *problems, fast = (Problem(real_device, form, (24,)) for form in (*FORMS[:4], FORMS[0]))
    functions = [getattr(api, problem.function_name) for problem in problems]

    def run():
        pairs = zip(functions, problems)
        outputs = [f.apply(*problem.inputs, (24,), EPS, memory_efficient) for f, problem in pairs]
        return [*outputs, FastLayerNormFN.apply(*fast.inputs, EPS, memory_efficient)]

    outputs = torch.compile(run, fullgraph=True, backend="eager")()
    for problem, y in zip((*problems, fast), outputs):
        problem.check(y)


@needs_operators
@pytest.mark.parametrize("by_operators", [False, True])
def test_apex_operators_compile(by_operators, monkeypatch):
    if by_operators:
        take_operators(monkeypatch)
    x, weight = torch.randn(5, 24), torch.randn(24)

    def run(x):
        y, *statistics = api.fused_layer_norm_affine_fwd(x, weight, weight, [24], EPS)
        dx = api.fused_layer_norm_affine_bwd(y, *statistics, x, [24], weight, weight, EPS)[0]
        y, sums = torch.ops.apex.group_norm_nhwc_fprop(dx, 3, weight, None, EPS)
        return torch.ops.apex.group_norm_nhwc_bprop(x, sums, y, 3, weight, None, EPS)

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 7), reason="export is told apart from 2.7 on")
@pytest.mark.parametrize("strict", [False, True])
def test_export_yields_standard_operators(real_device, strict):
    model, other = Model(real_device), sample(real_device, 5)
    shapes = ({0: torch.export.Dim("samples", max=64)},)
    with torch.set_grad_enabled(not strict):  # Strict export refuses to drop a Function's gradient.
        program = torch.export.export(
            model, (sample(real_device),), dynamic_shapes=shapes, strict=strict
        )
    assert "torch.ops.apex" not in program.graph_module.print_readable(print_output=False)
    torch.testing.assert_close(program.module()(other), model(other), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@needs_torchscript
def test_tracing_yields_standard_operators(real_device):
    model, other, file = Model(real_device), sample(real_device, 5), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, sample(real_device), check_trace=False), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "apex::" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(other), model(other), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [pytest.param(False, marks=needs_torchscript), True])
def test_onnx_export(real_device, dynamo, tmp_path):
    if dynamo and compat.TORCH_VERSION < (2, 7):
        pytest.skip("export is told apart from 2.7 on")
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    import onnx
    from onnx.reference import ReferenceEvaluator

    model, x, file = Model(real_device).eval(), sample(real_device).detach(), tmp_path / "m.onnx"
    exporter = {"dynamo": dynamo} if compat.TORCH_VERSION >= (2, 5) else {}
    torch.onnx.export(model, (x,), str(file), input_names=["x"], **exporter)
    graph = onnx.load(str(file))
    assert {node.domain for node in graph.graph.node} == {""}
    (y,) = ReferenceEvaluator(graph).run(None, {"x": x.cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x).cpu(), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: FusedLayerNorm((3, 8)),
        lambda: FusedLayerNorm(8, elementwise_affine=False),
        lambda: FusedRMSNorm(8, zero_centered_gamma=True, dtype=BF16),
        lambda: MixedFusedRMSNorm(8, dtype=BF16),
        lambda: FastLayerNorm(8),
    ],
)
@pytest.mark.parametrize("scripted", [pytest.param(True, marks=needs_torchscript), False])
def test_scripting_and_symbolic_tracing(make, scripted):
    capture = torch.jit.script if scripted else torch.fx.symbolic_trace
    module, x = randomized(make()), torch.randn(2, 3, 8)
    captured = capture(nn.Sequential(module, nn.Identity()))
    assert check_module(module, x, captured).dtype == module(x).dtype


def test_cuda_graph_replays_forward_and_backward(cuda):
    model, x, graph = Model(cuda), sample(cuda), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        results(model, model, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = [tensor.detach() for tensor in results(model, model, x)]
    x.data.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, results(model, model, x)))
