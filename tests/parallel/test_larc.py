import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex import amp
from apex.parallel.LARC import LARC
from tests.amp.loops import distinct, loss_of, network, train
from tests.support.numerics import FLOAT_DTYPES

CPU = torch.device("cpu")


def larc(params, **options):
    return LARC(torch.optim.SGD(params, lr=0.5, momentum=0.9, weight_decay=0.01), **options)


@given(
    shapes=st.lists(st.lists(st.integers(1, 5), max_size=3), min_size=1, max_size=4),
    clip=st.booleans(),
    decay=st.sampled_from([0.0, 0.1]),
    lr=st.sampled_from([0.001, 1.0]),
    dtype=st.sampled_from(FLOAT_DTYPES),
)
def test_the_rule(real_device, shapes, clip, decay, lr, dtype):
    params = [nn.Parameter(torch.randn(shape).to(real_device, dtype)) for shape in shapes]
    expected = []
    for param in params:
        param.grad = torch.randn_like(param)
        p, g = param.detach().double(), param.grad.double()
        rate = 0.05 * p.norm() / (g.norm() + decay * p.norm() + 1e-8)
        expected.append((min(rate / lr, 1) if clip else rate) * (g + decay * p))
    before = [param.detach().clone() for param in params]
    optimizer = LARC(torch.optim.SGD(params, lr=lr, weight_decay=decay), 0.05, clip)
    optimizer.step()
    slack = 8 * torch.finfo(dtype).eps
    for param, start, grad in zip(params, before, expected):
        torch.testing.assert_close(param.grad.double(), grad, rtol=slack, atol=slack / 8)
        torch.testing.assert_close(param.detach(), start.add(param.grad, alpha=-lr))
    assert optimizer.param_groups[0]["weight_decay"] == decay


def test_zero_norms():
    idle, zero = nn.Parameter(torch.ones(2)), nn.Parameter(torch.zeros(2))
    idle.grad, zero.grad = torch.zeros(2), torch.ones(2)
    LARC(torch.optim.SGD([idle, zero], lr=0.125, weight_decay=0.125)).step()
    assert distinct([idle]) == {1 - 1 / 64} and distinct([zero]) == {-0.125}


def test_closures_schedulers_and_state():
    model = network(CPU)
    optimizer = larc(model[:2].parameters())
    optimizer.add_param_group({"params": model[2:].parameters()})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    assert optimizer.step(closure) > optimizer.step(closure)
    scheduler.step()
    assert [group["lr"] for group in optimizer.optim.param_groups] == [0.25, 0.25]
    assert optimizer.state is optimizer.optim.state
    twin = copy.deepcopy(optimizer)
    twin.state.clear()
    twin.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(twin.state_dict()["state"], optimizer.optim.state_dict()["state"])


@pytest.mark.parametrize("wrap_first", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_under_amp(real_device, level, wrap_first):
    def run(level):
        model = network(real_device)
        model[0].bias.requires_grad_(False)  # Its gradient is rounding noise.
        optimizer = larc(model.parameters())
        given = optimizer if wrap_first else optimizer.optim
        amp.initialize(model, given, opt_level=level, max_loss_scale=1024, verbosity=0)
        return model, optimizer, train(model, optimizer, range(8))

    expected = run("O0")[2]
    model, optimizer, losses = run(level)
    assert losses == pytest.approx(expected, rel=0.02)
    before = copy.deepcopy(list(model.parameters()))
    with amp.scale_loss(loss_of(model) * math.inf, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)
