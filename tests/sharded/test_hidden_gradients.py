"""What PyTorch's own functions do to the gradients that a sharded optimizer has taken."""

import copy

import pytest
import torch
from torch import nn

from apex.contrib.clip_grad import clip_grad_norm_
from tests.sharded.training import Exact, adam, backward, gradients, lamb, make_params, norm_of

pytestmark = pytest.mark.no_launch
CPU = torch.device("cpu")
buffer_or_not = pytest.mark.parametrize("contiguous", [False, True])

READERS = {
    "pytorch's clipping": lambda params: nn.utils.clip_grad_norm_(params, 1.0),
    "clipping by value": lambda params: nn.utils.clip_grad_value_(params, 1.0),
    "our clipping": lambda params: clip_grad_norm_(params, 1.0),
    "scaling": lambda params: params[0].grad.data.div_(2),
    "another optimizer": lambda params: torch.optim.SGD(params, 0.1).step(),
}


@pytest.mark.parametrize("reader", READERS)
def test_using_a_gradient_raises_and_changes_nothing(reader, real_device):
    params = make_params(real_device)
    optimizer, exact = adam(params), Exact(params)
    backward(params, gradients(params, 0))
    with pytest.raises(RuntimeError, match="clip_grad_norm"):
        READERS[reader](params)
    optimizer.step()
    exact.step(gradients(params, 0))
    exact.check(params)
    assert all(param.grad is None for param in params)


@buffer_or_not
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("last_pass", ["synced", "quiet", "only quiet", "failed", "normed"])
def test_the_model_s_zero_grad_discards(set_to_none, last_pass, contiguous, real_device):
    params = make_params(real_device)
    optimizer, exact = adam(params, contiguous_grad_buffer=contiguous), Exact(params)
    optimizer.zero_grad()
    if last_pass == "failed":
        early = params[0] * 1
        early.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (early.sum() + params[1].sum()).backward()
    elif last_pass in ("only quiet", "normed"):
        with optimizer.no_sync():
            backward(params, gradients(params, 1))
        if last_pass == "normed":
            optimizer.clip_grad_norm(1e-3)
    else:
        backward(params, gradients(params, 1))
    if last_pass == "quiet":
        with optimizer.no_sync():
            backward(params, gradients(params, 2))
    nn.ParameterList(params).zero_grad(set_to_none=set_to_none)
    backward(params, gradients(params, 0))
    optimizer.step()
    exact.step(gradients(params, 0))
    exact.check(params)


@buffer_or_not
def test_one_gradient_can_be_dropped_or_replaced(contiguous):
    params = make_params(CPU)
    optimizer, exact = adam(params, contiguous_grad_buffer=contiguous), Exact(params)
    grads = gradients(params, 0)
    backward(params, grads)
    optimizer.grad_norm()
    params[0].grad, params[1].grad = None, grads[1] * 3
    norm = exact.step([grads[0] * 0, grads[1] * 3, grads[2]])
    assert optimizer.grad_norm().item() == pytest.approx(norm)
    optimizer.step()
    exact.check(params)


def test_the_model_can_be_moved_copied_and_differentiated_meanwhile():
    params = make_params(CPU)
    model, optimizer, exact = nn.ParameterList(params), adam(params), Exact(params)
    backward(params, gradients(params, 0))
    model.to(CPU).cpu(), copy.deepcopy(model), torch.autograd.grad(params[0].sum(), params[0])
    optimizer.step()
    exact.step(gradients(params, 0))
    exact.check(params)


def test_each_set_of_parameters_has_its_own_norm():
    params = make_params(CPU)
    optimizer, grads = adam(params), gradients(params, 0)
    backward(params, grads)
    for param, grad in zip(params, grads):
        assert optimizer.grad_norm([param]).item() == pytest.approx(norm_of([grad]))


def test_lamb_does_not_miss_a_change_after_its_reductions():
    params = make_params(CPU)
    optimizer, exact = lamb(params), Exact(params, trust=True)
    backward(params, gradients(params, 0))
    optimizer.complete_reductions()
    nn.utils.clip_grad_norm_(params, 0.1)
    with pytest.raises(RuntimeError, match="complete_reductions again"):
        optimizer.step()
    optimizer.complete_reductions()
    optimizer.step()
    exact.step(gradients(params, 0), max_norm=0.1)
    exact.check(params)


def test_a_discarded_optimizer_leaves_nothing_behind():
    params = make_params(CPU)
    optimizer = adam(params)
    backward(params, gradients(params, 0))
    del optimizer
    backward(params, gradients(params, 1))
    torch.testing.assert_close([param.grad for param in params], gradients(params, 1))
