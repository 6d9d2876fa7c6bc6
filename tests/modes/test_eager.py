"""Every operator in eager calls, on awkward tensors, and under autograd's rarer uses."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import apex
from apex._core import compat, launches, modes
from apex._core.errors import KernelUnavailable
from apex._core.samples import check_first_example
from tests.modes.cases import (
    ON_MATRIX_UNITS,
    OPERATORS,
    assert_close,
    cases,
    every_operator,
    like,
    step,
)
from tests.support.numerics import LAYOUTS

pytestmark = every_operator


def test_first_and_repeated_calls(name, device):
    for case in cases(name, device):
        before = case.operator.calls.kernel, case.operator.backward_calls.kernel
        case.compare(step)
        case.compare(step)
        kernels = 2 * modes.takes_kernels(case.inputs[0])
        after = case.operator.calls.kernel, case.operator.backward_calls.kernel
        assert after == (before[0] + kernels, before[1] + kernels)
        for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
            with mode():
                case.compare(lambda function, leaves: function(*leaves))
                assert not any(y.requires_grad for y in case.call(*case.leaves()))
    assert name in apex.paths()


def test_the_doctor_passes_it(name, device, request):
    if name in ON_MATRIX_UNITS:
        request.node.add_marker("no_launch")
    check_first_example(OPERATORS[name], device)


def test_bf16(name, kernel_device):
    for case in cases(name, kernel_device, torch.bfloat16):
        exact = case.exact()
        assert_close(step(case.call, case.leaves()), step(exact.reference, exact.leaves()), 3e-2)


def test_only_the_last_input_is_trained(name, device):
    def procedure(function, leaves):
        return step(function, [*[leaf.detach() for leaf in leaves[:-1]], leaves[-1]])

    for case in cases(name, device):
        case.warm_up()
        case.compare(procedure)


def test_one_result_at_a_time_and_backward_twice(name, device):
    def procedure(function, leaves):
        found = []
        for result in function(*leaves) * 2:
            grads = torch.autograd.grad(
                result, leaves, like([result]), retain_graph=True, allow_unused=True
            )
            found += [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, grads)]
        return found

    for case in cases(name, device):
        case.compare(procedure)


@pytest.mark.no_launch  # The forward of a bare product has no kernel of ours.
def test_results_are_new_tensors_with_the_strides_of_the_reference(name, kernel_device):
    for case in cases(name, kernel_device):
        leaves = case.leaves()
        for result, plain in zip(case.call(*leaves), case.reference(*leaves)):
            assert (result.dtype, result.stride()) == (plain.dtype, plain.stride())
            result.mul_(2)
        assert all(map(torch.equal, leaves, case.values))


@pytest.mark.parametrize("layout", ["misaligned", "strided", "transposed"])
def test_other_layouts_after_a_contiguous_call(name, layout, kernel_device):
    def procedure(function, leaves):
        return step(
            function, [LAYOUTS[layout](x).requires_grad_() for x in leaves], LAYOUTS[layout]
        )

    for case in cases(name, kernel_device):
        case.warm_up()
        case.compare(procedure, step)


@pytest.mark.parametrize("layout", ["misaligned", "strided"])
def test_a_hook_may_return_saved_tensors_in_another_layout(name, layout, kernel_device):
    def procedure(function, leaves):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, LAYOUTS[layout]):
            return step(function, leaves)

    for case in cases(name, kernel_device):
        case.warm_up()
        case.compare(procedure, step)
        case.compare(procedure, step)


def negated_lazily(tensor):
    return torch._neg_view(-tensor)


def lazy_zeros(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def test_tensors_whose_memory_is_not_their_values(name, kernel_device):
    def negated_inputs(function, leaves):
        return step(lambda *xs: function(*map(negated_lazily, xs)), leaves, negated_lazily)

    def negated_saved_tensors(function, leaves):
        def unpack(tensor):
            return negated_lazily(tensor) if tensor.is_floating_point() else tensor

        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), unpack):
            return step(function, leaves)

    for case in cases(name, kernel_device):
        case.warm_up()
        case.compare(negated_inputs, step)
        case.compare(negated_saved_tensors, step)
        case.compare(
            lambda function, leaves: step(function, leaves, lazy_zeros),
            lambda function, leaves: step(function, leaves, torch.zeros_like),
        )
        case.compare(
            lambda function, xs: function(*[x.detach() for x in xs[:-1]], lazy_zeros(xs[-1])),
            lambda function, xs: function(*xs[:-1], torch.zeros_like(xs[-1])),
        )


def test_second_derivatives(name, device):
    def procedure(function, leaves):
        loss = sum((y * y + y * dy).sum() for y in function(*leaves) for dy in like([y]))
        grads = torch.autograd.grad(loss, leaves, create_graph=True)
        again = sum((grad * weight).sum() for grad, weight in zip(grads, like(grads)))
        return [*grads, *torch.autograd.grad(again, leaves)]

    for case in cases(name, device):
        case.warm_up()
        case.compare(procedure)


def test_batched_gradients(name, device):
    def batched(function, leaves):
        results = function(*leaves)
        return torch.autograd.grad(results, leaves, like(results, 2), is_grads_batched=True)

    def one_by_one(function, leaves):
        results = function(*leaves)
        rows = zip(*like(results, 2))
        grads = [torch.autograd.grad(results, leaves, row, retain_graph=True) for row in rows]
        return [torch.stack(pair) for pair in zip(*grads)]

    for case in cases(name, device):
        case.warm_up()
        case.compare(batched, one_by_one)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant, device):
    def procedure(function, leaves):
        results = checkpoint(function, *leaves, use_reentrant=reentrant)
        torch.autograd.backward(results, like(results))
        return [*results, *[leaf.grad for leaf in leaves]]

    for case in cases(name, device):
        case.compare(procedure, step)


def test_autocast_changes_nothing_that_the_options_fix(name, kernel_device):
    def procedure(function, leaves):
        with torch.autocast(kernel_device.type, torch.bfloat16):
            found = step(function, leaves)
            assert compat.autocast_dtype(kernel_device.type) is torch.bfloat16
        return found

    for case in cases(name, kernel_device):
        case.warm_up()
        case.compare(procedure, step)
        case.compare(procedure, step)


def test_a_saved_tensor_that_changed_its_shape_is_refused(name, kernel_device):
    for case in cases(name, kernel_device):
        case.warm_up()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t[None]):
            results = case.call(*case.leaves())
        with pytest.raises(RuntimeError, match="change it only after backward"):
            torch.autograd.backward(results, like(results))


@pytest.mark.no_launch
def test_a_constant_that_expects_a_gradient_is_refused(name, device):
    for case in cases(name, device):
        for place in filter(case.operator.is_constant, range(len(case.inputs))):
            inputs = list(case.inputs)
            if inputs[place] is not None and inputs[place].is_floating_point():
                inputs[place] = inputs[place].clone().requires_grad_()
                with pytest.raises(RuntimeError, match="requires a gradient, but gets none"):
                    case.operator(case.options, *inputs)
                with torch.no_grad():
                    case.operator(case.options, *inputs)


@pytest.mark.no_launch
@pytest.mark.parametrize("direction", ["Forward", "Backward"])
def test_without_a_kernel(name, direction, kernel_device, monkeypatch, request):
    def decline(*args):
        raise KernelUnavailable(f"no compiler in {request.node.name}")

    monkeypatch.setattr(OPERATORS[name], direction, decline)
    case = cases(name, kernel_device)[0]
    with pytest.raises(RuntimeError, match="APEX_STRICT is set: no compiler"):
        step(case.call, case.leaves())
    monkeypatch.setenv("APEX_STRICT", "0")
    launches.forget()
    with pytest.warns(apex.FallbackWarning, match="no compiler"):
        case.compare(step)
