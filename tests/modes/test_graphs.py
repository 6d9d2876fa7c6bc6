"""Every operator under torch.compile and torch.export."""

import pytest
import torch

from apex._core import compat, modes
from apex._core.compat import TORCH_VERSION
from apex._core.errors import KernelUnavailable
from tests.modes.cases import OPERATORS, assert_close, cases, every_operator, like, step

pytestmark = pytest.mark.skipif(TORCH_VERSION < (2, 1), reason="needs torch.compile")
needs_operators = pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs custom operators")


def some_cases(name, device):
    """Without kernels a graph holds only the reference, and one example will do."""
    found = cases(name, device)
    return found if modes.on_nvidia_gpu(found[0].inputs[0]) else found[:1]


def compiled(case, device, **keywords):
    torch._dynamo.reset()
    keywords.setdefault("backend", "inductor" if device.type == "cuda" else "aot_eager")
    return torch.compile(lambda *xs: case.call(*xs), fullgraph=True, **keywords)


def kernel_calls(operator):
    return operator.calls.kernel, operator.backward_calls.kernel


@every_operator
def test_compile(name, device):
    for case in some_cases(name, device):
        case.warm_up()
        before, operator = kernel_calls(case.operator), case.operator
        assert_close(step(compiled(case, device), case.leaves()), case.expected())
        ran = compat.HAS_CUSTOM_OP and not operator.inline and modes.takes_kernels(case.inputs[0])
        assert kernel_calls(operator) == (before[0] + ran, before[1] + ran)


@every_operator
def test_compile_for_inference_with_dynamic_shapes(name, kernel_device):
    def procedure(function, leaves):
        with torch.no_grad():
            return compiled(case, kernel_device, dynamic=True, backend="aot_eager")(*leaves)

    case = cases(name, kernel_device)[0]
    case.warm_up()
    case.compare(procedure, lambda function, leaves: function(*leaves))


@needs_operators
@pytest.mark.emulated
@pytest.mark.parametrize("kernel_device", ["emulated"], indirect=True)
def test_inductor_takes_our_operators(kernel_device):
    case = cases("swish", kernel_device)[0]
    function = compiled(case, kernel_device, backend="inductor")
    assert_close(step(function, case.leaves()), case.expected())


@needs_operators
@every_operator
def test_a_compiler_is_told_the_shapes_and_strides_that_kernels_give(name, kernel_device):
    from torch._subclasses.fake_tensor import FakeTensorMode

    def layouts(tensors):
        return [
            None if t is None else (t.dtype, t.shape, t.contiguous() is t or t.stride())
            for t in tensors
        ]

    def compare(run, tensors):
        real = run(tensors)
        with FakeTensorMode() as mode:
            fake = run([None if t is None else mode.from_tensor(t) for t in tensors])
        assert layouts(fake) == layouts(real)
        return real

    for case in cases(name, kernel_device):
        operator = case.operator
        options = operator.checked(case.options, case.inputs)
        needs = operator.needs(case.filled(case.leaves()))
        outputs = compare(lambda xs: operator.custom.forward(options, needs, xs), case.inputs)  # noqa: B023
        results = operator.differentiable(outputs)
        grads = [None if y is None else like([y])[0] for y in results]
        saved = operator.saved(options, case.inputs, outputs)
        compare(lambda xs: operator.custom.backward(options, needs, xs), [*grads, *saved])  # noqa: B023


@needs_operators
@every_operator
@pytest.mark.no_launch
@pytest.mark.parametrize("direction", ["Forward", "Backward"])
def test_falling_back_inside_a_graph(name, direction, kernel_device, monkeypatch):
    def decline(*args):
        raise KernelUnavailable("no compiler", expected=True)

    operator = OPERATORS[name]
    monkeypatch.setattr(operator, direction, decline)
    for case in cases(name, kernel_device):
        leaves = case.leaves()
        inputs = case.filled(leaves)
        options, needs = operator.checked(case.options, inputs), operator.needs(inputs)
        outputs = operator.custom.forward(options, needs, inputs)
        results = [y for y in operator.differentiable(outputs) if y is not None]
        found = [*results, *torch.autograd.grad(results, leaves, like(results))]
        assert_close(found, case.expected())


class Model(torch.nn.Module):
    """A case, with its constants as buffers."""

    def __init__(self, case):
        super().__init__()
        self.operator, self.options, self.places = case.operator, case.options, case.places
        self.count = len(case.inputs)
        for place, tensor in enumerate(case.inputs):
            if tensor is not None and place not in case.places:
                self.register_buffer(f"input{place}", tensor)

    def forward(self, *values):
        inputs = [getattr(self, f"input{place}", None) for place in range(self.count)]
        for place, value in zip(self.places, values):
            inputs[place] = value
        found = self.operator(self.options, *inputs)
        results = self.operator.differentiable(
            (found,) if len(self.operator.results) == 1 else found
        )
        return tuple([y for y in results if y is not None])


@every_operator
@pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])
def test_export(name, strict, device):
    if TORCH_VERSION < (2, 2) and not strict:
        pytest.skip("export is always strict")
    keywords = {"strict": strict} if TORCH_VERSION >= (2, 2) else {}
    for case in some_cases(name, device)[: 1 if strict else None]:
        case.warm_up()
        torch._dynamo.reset()
        examples = tuple((value / 2).requires_grad_() for value in case.values)
        program = torch.export.export(Model(case), examples, **keywords)
        assert not [node for node in program.graph.nodes if "apex" in str(node.target)]
        exported = program.module()
        assert_close(step(exported, case.leaves()), case.expected())
