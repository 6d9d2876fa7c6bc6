"""Every operator behind an autograd Function like Apex's, where it gets a real `ctx`."""

import pytest
import torch

from apex._core import compat
from apex._core.functions import PublicFunction, differentiate, record
from tests.modes.cases import OPERATORS, cases, like, step

# Only these have a Function, or could: all their results but the first are None in this example.
NAMES = [name for name, operator in OPERATORS.items() if operator.count == 1] + ["layer_norm"]
some_operators = pytest.mark.parametrize("name", NAMES)


def function_of(case, prepare=lambda value: value):
    """The case as a user's subclass, which hands each value on through `prepare`."""
    operator = case.operator

    class Derived(PublicFunction):
        @staticmethod
        def forward(ctx, *values):
            inputs = case.filled([prepare(value) for value in values])
            found = record(ctx, operator, case.options, *inputs)
            return found if operator.count == 1 else found[0]

        @staticmethod
        def backward(ctx, dy):
            gradients = differentiate(ctx, operator, dy, *[None] * (operator.count - 1))
            return tuple([gradients[place] for place in case.places])

    return lambda *values: [Derived.apply(*values)]


@some_operators
def test_a_subclass_may_pass_on_copies_and_change_the_result(name, device):
    case = cases(name, device)[0]
    function = function_of(case, torch.clone)
    case.compare(lambda _, leaves: step(function, leaves), step)
    function(*case.leaves())[0].mul_(2)


@pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs a Dynamo that follows ctx")
@pytest.mark.parametrize("name", ["layer_norm", "cross_entropy"])
def test_a_compiled_subclass_may_pass_on_copies(name, device):
    case = cases(name, device)[0]
    torch._dynamo.reset()
    function = torch.compile(function_of(case, torch.clone), backend="aot_eager", fullgraph=True)
    case.compare(lambda _, leaves: step(function, leaves), step)


@pytest.mark.no_launch
@pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs a Dynamo that follows torch.func")
@pytest.mark.parametrize("name", ["layer_norm", "rotary"])
def test_a_function_that_dynamo_inlines_keeps_its_gradient(name, real_device):
    case = cases(name, real_device)[0]
    function, (dy,) = function_of(case), like(case.call(*case.values))

    def gradient(x):
        return torch.func.grad(lambda x: (function(x, *case.values[1:])[0] * dy).sum())(x)

    torch._dynamo.reset()
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    case.compare(
        lambda _, leaves: [compiled(leaves[0].detach())],
        lambda function, leaves: step(function, leaves)[1:2],
    )
