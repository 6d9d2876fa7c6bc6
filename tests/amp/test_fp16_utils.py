import io
import math
import pickle

import pytest
import torch
from torch import nn

from apex import amp, fp16_utils
from apex._amp import self_test
from apex.fp16_utils import DynamicLossScaler, FP16_Optimizer, LossScaler
from tests.amp.loops import (
    BF16,
    F16,
    F32,
    Weights,
    adam,
    assert_same,
    distinct,
    exact_losses,
    loss_of,
    network,
    sgd,
)

CPU = torch.device("cpu")


def wrapped(device, dtype=F16, **scaler):
    model = fp16_utils.convert_network(Weights(device), dtype)
    inner = torch.optim.SGD(model.parameters(), lr=1.0)
    arguments = {"init_scale": 16, **scaler}
    return model, FP16_Optimizer(inner, 1.0, True, arguments, verbose=False)


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, step)
        optimizer.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_self_test(real_device):
    self_test.run(real_device)


def test_conversions(real_device):
    x = torch.randn(3, 8, device=real_device)
    statistics = network(real_device)[1].running_mean.fill_(1 + 2**-20)
    for convert, prefix in ((fp16_utils.network_to_half, "1."), (fp16_utils.FP16Model, "network.")):
        model = network(real_device)
        model[1].running_mean.copy_(statistics)
        model = convert(model).eval()
        state = model.state_dict()
        assert [state[f"{prefix}{layer}.weight"].dtype for layer in (0, 1, 3)] == [F16, F32, F16]
        assert_same(state[f"{prefix}1.running_mean"], statistics)
        assert model(x).dtype == F16
    model = network(real_device).half()
    assert fp16_utils.BN_convert_float(model) is model and model[1].running_var.dtype == F32


def test_convert_module_casts_gradients_but_not_children():
    model = Weights(CPU)
    model(1.0).backward()
    assert fp16_utils.convert_module(model, BF16) is None
    assert model.weight.dtype == model.weight.grad.dtype == BF16 and model.norm.weight.dtype == F32


@pytest.mark.parametrize("flat", [False, True])
def test_a_step_by_hand(real_device, flat):
    model = fp16_utils.convert_network(Weights(real_device), F16)
    params, masters = fp16_utils.prep_param_lists(model, flat)
    assert len(masters) == (1 if flat else 3)
    assert all(master.dtype == F32 and master.requires_grad for master in masters)
    (model.weight.sum() + 2 * model.norm.bias.sum()).backward()
    fp16_utils.model_grads_to_master_grads(params, masters, flat)
    assert flat or masters[1].grad is None
    torch.optim.SGD(masters, lr=0.25).step()
    assert distinct([model.norm.bias]) == {0}
    fp16_utils.master_params_to_model_params(params, masters, flat)
    assert [param[0].item() for param in model.parameters()] == [0.75, 1.0, -0.5]
    with pytest.raises(ValueError, match="flat_master"):
        fp16_utils.master_params_to_model_params(params, masters, not flat)


def test_small_helpers():
    assert fp16_utils.to_python_float(torch.tensor([2.0])) == fp16_utils.to_python_float([2.0]) == 2
    assert fp16_utils.clip_grad_norm is nn.utils.clip_grad_norm_


def test_scalers_for_manual_loops(real_device):
    model = Weights(real_device)
    static, dynamic = LossScaler(4), DynamicLossScaler(4, scale_window=2)
    static.backward(model(0.25))
    assert distinct([model.weight.grad]) == {1} and not dynamic.has_overflow(model.parameters())
    assert static.scale_gradient(None, (torch.ones(()), None), None) == (4, None)
    dynamic.backward(model(math.nan))
    assert dynamic.has_overflow(model.parameters()) and not static.has_overflow(model.parameters())
    scales = []
    for overflow in (False, False, True, True, True, True, False, False):
        dynamic.update_scale(overflow)
        scales.append(dynamic.loss_scale)
    assert scales == [4, 8, 4, 2, 1, 1, 1, 2]
    assert (dynamic.cur_iter, dynamic.last_overflow_iter) == (8, 5)


def test_optimizer_tracks_fp64(real_device):
    model = fp16_utils.network_to_half(network(real_device))
    optimizer = FP16_Optimizer(sgd(model.parameters()), static_loss_scale=128.0)
    exact = exact_losses(real_device, sgd, range(30))
    assert train(model, optimizer, range(30)) == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_optimizer_skips_an_overflow(real_device, dtype):
    model, optimizer = wrapped(real_device, dtype)
    optimizer.backward(model(math.inf))
    optimizer.backward(model(0.25))
    assert optimizer.overflow and optimizer.clip_master_grads(1.0) == -1
    assert optimizer.inspect_master_grad_data() is None
    optimizer.step()
    assert distinct([model.weight]) == {1} and optimizer.loss_scale < 16
    optimizer.zero_grad()
    optimizer.backward(model(0.5))
    assert distinct(optimizer.inspect_master_grad_data()[0]) == {0.5}
    assert optimizer.clip_master_grads(0.25, math.inf) == 0.5
    optimizer.step()
    assert distinct([model.weight]) == {0.75}


@pytest.mark.parametrize("updates", [(True, True, True), (False, False, True), (True, False, True)])
def test_optimizer_accumulates_correctly_while_the_scale_grows(real_device, updates):
    model, optimizer = wrapped(real_device, scale_window=1)
    for update in updates:
        optimizer.backward(model(0.25), update_master_grads=update)
    assert distinct(optimizer.inspect_master_grad_data()[0]) == {0.75}
    assert optimizer.loss_scale == 16 * 2 ** sum(updates)


def test_optimizer_repeats_a_closure_until_it_fits():
    model, optimizer = wrapped(CPU, init_scale=2**19)

    def closure(slope=0.25):
        optimizer.zero_grad()
        optimizer.backward(model(slope))
        return 7

    assert optimizer.step(closure) == 7
    assert optimizer.loss_scale == 2**17 and distinct([model.weight]) == {0.75}
    with pytest.raises(RuntimeError, match="overflow even at"):
        optimizer.step(lambda: closure(math.nan))


@pytest.mark.parametrize("model_first", [False, True])
def test_optimizer_resumes_bit_exactly(real_device, model_first):
    def build(seed):
        model = fp16_utils.network_to_half(network(real_device, seed))
        arguments = {"init_scale": 64, "scale_window": 2}
        return model, FP16_Optimizer(adam(model.parameters()), 1.0, True, arguments)

    model, optimizer = build(0)
    train(model, optimizer, range(3))
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    expected = train(model, optimizer, range(3, 6)), optimizer.fp32_from_fp16_groups
    scale = optimizer.loss_scale

    model, optimizer = parts = build(1)
    loads = list(zip(parts, torch.load(io.BytesIO(file.getvalue()))))
    for part, state in loads if model_first else reversed(loads):
        part.load_state_dict(state)
    assert_same((train(model, optimizer, range(3, 6)), optimizer.fp32_from_fp16_groups), expected)
    assert optimizer.loss_scale == scale


def test_a_scaler_loads_from_the_attributes_that_apex_pickles():
    scaler = object.__new__(amp.scaler.LossScaler)
    saved = {"dynamic": True, "_loss_scale": 8.0, "_unskipped": 1999, "_scale_seq_len": 2000}
    limits = {"_min_loss_scale": None, "_max_loss_scale": 2.0**24}
    scaler.__setstate__({**saved, **limits, "_has_overflow": False, "_overflow_buf": None})
    assert not scaler.update_scale() and scaler.loss_scale() == 16
    assert b"apex.amp.scaler" in pickle.dumps(scaler)


def test_optimizer_attributes():
    model, optimizer = wrapped(CPU)
    assert optimizer.fp16_groups == [[model.weight]]
    assert optimizer.param_groups[0]["params"] == (
        optimizer.fp32_from_fp16_groups[0] + optimizer.fp32_from_fp32_groups[0]
    )
    optimizer.loss_scale = 2
    assert optimizer.loss_scaler.loss_scale() == 2 and optimizer.state is optimizer.optimizer.state
    with pytest.raises(RuntimeError, match="state_dict"):
        pickle.dumps(optimizer)
    with pytest.raises(ValueError, match="shapes"):
        optimizer.load_state_dict({**optimizer.state_dict(), "fp32_from_fp16": [[]]})
