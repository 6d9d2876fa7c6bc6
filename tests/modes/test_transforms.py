"""Every operator under transforms, dispatch modes and tensor subclasses."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

from apex._core.compat import TORCH_VERSION
from tests.modes.cases import ON_MATRIX_UNITS, assert_close, cases, every_operator, like, step
from tests.support.marks import needs_torchscript

pytestmark = every_operator


def since(*version):
    return pytest.mark.skipif(version > TORCH_VERSION, reason=f"needs PyTorch {version}")


@since(1, 13)  # Before it, several of PyTorch's own operators have no forward derivative.
@pytest.mark.parametrize("trained", [False, True])
def test_forward_mode(name, trained, lenient):
    def procedure(function, leaves):
        primals = leaves if trained else [leaf.detach() for leaf in leaves]
        with forward_ad.dual_level():
            results = function(*map(forward_ad.make_dual, primals, like(primals)))
            return [part for y in results for part in forward_ad.unpack_dual(y)]

    for case in cases(name, lenient):
        case.warm_up()
        case.compare(procedure)


@since(2, 1)
def test_torch_func(name, lenient):
    def mapped(function, leaves):
        others = [leaf.detach() for leaf in leaves[1:]]
        batch = torch.stack([leaves[0].detach(), leaves[0].detach() / 2]).requires_grad_()
        return step(torch.vmap(lambda x: function(x, *others)), [batch])

    def looped(function, leaves):
        def each(batch):
            return [torch.stack(ys) for ys in zip(*[function(x, *leaves[1:]) for x in batch])]

        return step(each, [torch.stack([leaves[0], leaves[0] / 2]).detach().requires_grad_()])

    def beside(function, leaves):
        """The transform is running, but has wrapped none of the operator's tensors."""
        scales = torch.ones(2).to(leaves[0])
        return step(lambda *xs: [torch.vmap(lambda s: s * function(*xs)[0])(scales)], leaves)

    def jvp(function, leaves):
        return torch.func.jvp(function, tuple(leaves), tuple(like(leaves)))[1]

    def vjp(function, leaves):
        results, pull = torch.func.vjp(function, *leaves)
        return [*results, *pull(tuple(like(results)))]

    for case in cases(name, lenient):
        case.warm_up()
        case.compare(mapped, looped)
        case.compare(jvp)
        if len(case.call(*case.values)) == 1:
            case.compare(beside)
        case.compare(vjp, step)


class Wrapper(torch.Tensor):
    """A tensor with no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **layout)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map(unwrap, (args, kwargs or {}))
        return tree_map(lambda y: cls(y) if torch.is_tensor(y) else y, function(*args, **kwargs))


def unwrap(value):
    return value.inner if isinstance(value, Wrapper) else value


@since(2, 1)
def test_tensor_subclasses(name, lenient):
    def wrapped_input(function, leaves):
        *others, last = (leaf.detach() for leaf in leaves)
        return list(map(unwrap, function(*others, Wrapper(last))))

    def wrapped_gradient(function, leaves):
        return list(map(unwrap, step(function, leaves, Wrapper)))

    for case in cases(name, lenient):
        case.warm_up()
        case.compare(wrapped_input, lambda function, leaves: function(*leaves))
        case.compare(wrapped_gradient, step)


@since(2, 1)
@pytest.mark.parametrize("kind", ["real", "fake", "pre_dispatch"])
def test_make_fx(name, kind, device):
    from torch.fx.experimental.proxy_tensor import make_fx

    keywords = {
        "real": {},
        "fake": {"tracing_mode": "fake", "_allow_non_fake_inputs": True},
        "pre_dispatch": {"pre_dispatch": True},
    }[kind]

    def procedure(function, leaves):
        examples = [(leaf.detach() / 2).requires_grad_() for leaf in leaves]
        if kind == "pre_dispatch":
            return step(make_fx(lambda *xs: function(*xs), **keywords)(*examples), leaves)
        grads = like(function(*leaves))

        def both(xs, grads):
            results = function(*xs)
            return [*results, *torch.autograd.grad(results, xs, grads)]

        with torch.no_grad():
            return torch.enable_grad()(make_fx(both, **keywords))(examples, grads)(leaves, grads)

    for case in cases(name, device):
        case.warm_up()
        case.compare(procedure, step)


def traced_without_gradients(function, leaves):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda *xs: function(*xs))(*[leaf.detach() / 2 for leaf in leaves])


@since(2, 1)
@pytest.mark.no_launch  # An operator that holds products is traced as its reference.
def test_a_graph_gives_gradients_that_its_example_did_not_need(name, device):
    for case in cases(name, device):
        case.compare(lambda function, xs: step(traced_without_gradients(function, xs), xs), step)


@since(2, 4)
@pytest.mark.no_launch
def test_a_custom_operator_loses_no_tangent(name, kernel_device):
    case = cases(name, kernel_device)[0]
    operator, options = case.operator, case.operator.checked(case.options, case.inputs)

    def by_name(*values):  # As the names in `torch.ops.apex` call it.
        return operator.custom.forward(options, (None,) * len(case.inputs), case.filled(values))[:1]

    def tangent(function, leaves):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x.detach(), t) for x, t in zip(leaves, like(leaves))]
            return [forward_ad.unpack_dual(function(*duals)[0]).tangent]

    case.compare(lambda _, leaves: tangent(by_name, leaves), tangent)
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        tangent(traced_without_gradients(by_name, case.values), case.values)


@since(2, 4)
def test_products_are_counted(name, device):
    from torch.utils.flop_counter import FlopCounterMode

    for case in cases(name, device):
        case.warm_up()
        counts = []
        for function in (case.call, case.reference):
            with FlopCounterMode(display=False) as counter:
                found = step(function, case.leaves())
            counts.append(counter.get_total_flops())
            assert_close(found, case.expected())
        assert counts[0] == counts[1] or name in ON_MATRIX_UNITS


@since(2, 5)
@pytest.mark.no_launch
@pytest.mark.parametrize("kept", ["products", "ours", "nothing"])
def test_selective_checkpointing(name, kept, device):
    from torch.utils import checkpoint

    def policy(context, operator, *args, **kwargs):
        products = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        keep = products if kept == "products" else kept == "ours" and "apex" in operator.namespace
        choices = checkpoint.CheckpointPolicy
        return choices.MUST_SAVE if keep else choices.PREFER_RECOMPUTE

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)

    def procedure(function, leaves):
        keywords = {"use_reentrant": False, "context_fn": contexts}
        return step(lambda *xs: checkpoint.checkpoint(function, *xs, **keywords), leaves)

    for case in cases(name, device):
        case.compare(procedure, step)
        case.warm_up()
        case.compare(procedure, step)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tracing(name, device):
    def procedure(function, leaves):
        examples = tuple((leaf.detach() / 2).requires_grad_() for leaf in leaves)
        traced = torch.jit.trace(lambda *xs: function(*xs), examples, check_trace=False)
        assert "Apex" not in str(traced.graph)
        return step(traced, leaves)

    for case in cases(name, device):
        case.warm_up()
        case.compare(procedure, step)
