"""Every operator behind an autograd Function like Apex's, where it gets a real `ctx`."""

import pytest
import torch

from apex._core import compat
from apex._core.functions import PublicFunction, differentiate, record
from apex.contrib.bottleneck.halo_exchangers import HaloExchangerNoComm, HaloPadder
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction
from tests.modes.cases import OPERATORS, assert_close, cases, like, step

# A Function has one result. In LayerNorm's first example, the others are None.
NAMES = [name for name, operator in OPERATORS.items() if operator.count == 1] + ["layer_norm"]
needs_dynamo = pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs PyTorch 2.4")


def function_of(case):
    """The case as a user's subclass, which passes on copies of its arguments."""
    operator = case.operator

    class Derived(PublicFunction):
        @staticmethod
        def forward(ctx, *values):
            inputs = case.filled([value.clone() for value in values])
            found = record(ctx, operator, case.options, *inputs)
            return found if operator.count == 1 else found[0]

        @staticmethod
        def backward(ctx, dy):
            gradients = differentiate(ctx, operator, dy, *[None] * (operator.count - 1))
            return tuple([gradients[place] for place in case.places])

    return lambda *values: [Derived.apply(*values)]


@pytest.mark.parametrize("name", NAMES)
def test_a_subclass_may_pass_on_copies_and_change_the_result(name, device):
    case = cases(name, device)[0]
    function = function_of(case)
    case.compare(lambda _, leaves: step(function, leaves), step)
    function(*case.leaves())[0].mul_(2)


class ZeroCentered(FusedLayerNormAffineFunction):
    @staticmethod
    def forward(ctx, x, weight, bias):
        return FusedLayerNormAffineFunction.forward(ctx, x, weight + 1, bias, (8,), 1e-5)


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def leaves_and_exact_step(device):
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 8), 8, 8)]
    return leaves, step(
        lambda x, weight, bias: [torch.nn.functional.layer_norm(x, (8,), weight + 1, bias)],
        [leaf.double() for leaf in leaves],
    )


@needs_dynamo
def test_a_compiled_subclass_may_pass_on_what_it_computed(device):
    leaves, exact = leaves_and_exact_step(device)
    assert_close(step(compiled(lambda *xs: [ZeroCentered.apply(*xs)]), leaves), exact)


@needs_dynamo
@pytest.mark.no_launch
def test_a_function_that_dynamo_inlines_keeps_its_gradient(real_device):
    leaves, exact = leaves_and_exact_step(real_device)
    x, weight, bias = (leaf.detach() for leaf in leaves)
    (dy,) = like([x])

    def loss(x):
        return (FusedLayerNormAffineFunction.apply(x, weight + 1, bias, (8,), 1e-5) * dy).sum()

    assert_close([compiled(lambda x: torch.func.grad(loss)(x))(x)], exact[1:2])


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *values):
        return self.function(*values)


@needs_dynamo
@pytest.mark.parametrize("name", NAMES)
def test_export_keeps_the_gradient_or_refuses(name):
    case = cases(name, torch.device("cpu"))[0]
    model, leaves = Calls(function_of(case)), tuple(case.leaves())
    # An older Dynamo gives up on this test's closure before it comes to the Function.
    older = "|sourceless builder" if compat.TORCH_VERSION < (2, 13) else ""
    with pytest.raises(RuntimeError, match=f"would drop the gradient{older}"):
        torch.export.export(model, leaves, strict=True)
    if compat.TORCH_VERSION < (2, 6) and name in ("mlp", "softmax"):
        return  # Such a PyTorch exports no Function that saves its own result.
    exported = torch.export.export(model, leaves, strict=False).module()
    case.compare(lambda _, leaves: step(exported, leaves), step)


@needs_dynamo
def test_strict_export_of_a_function_for_inference():
    model = Calls(lambda x, labels: SoftmaxCrossEntropyLoss.apply(x, labels))
    inputs = (torch.randn(3, 5, requires_grad=True), torch.tensor([1, 2, 4]))
    with pytest.raises(RuntimeError, match=r"export under torch\.no_grad"):
        torch.export.export(model, inputs, strict=True)
    with torch.no_grad():
        exported = torch.export.export(model, inputs, strict=True).module()
    torch.testing.assert_close(exported(*inputs), model(*inputs))


@needs_dynamo
@pytest.mark.parametrize("strict", [False, True])
def test_a_backward_across_ranks_is_not_exported(strict):
    padder = HaloPadder(HaloExchangerNoComm([0], 0))
    images = torch.randn(1, 2, 3, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="would drop the gradient of halos"):
        torch.export.export(Calls(lambda y: padder(y, 1, False, True)), (images,), strict=strict)
