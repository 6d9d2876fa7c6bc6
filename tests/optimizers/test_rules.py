"""Each class against its formulas in fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex import optimizers
from tests.optimizers.checking import checked_step
from tests.optimizers.oracle import (
    NAMES,
    Oracle,
    assert_same,
    build,
    give_grads,
    make_params,
    train,
)
from tests.support.numerics import LAYOUTS

VARIATIONS = [
    ("FusedAdam", {"adam_w_mode": False}),
    ("FusedAdam", {"bias_correction": False, "betas": (0.5, 0.8), "eps": 0.1}),
    ("FusedAdam", {"betas": (0.0, 0.0)}),
    ("FusedAdam", {"capturable": True}),
    ("FusedAdam", {"max_grad_norm": 0.5, "eps": 0.01}),
    ("FusedAdam", {"max_grad_norm": 1e6}),
    ("FusedLAMB", {"adam_w_mode": False, "grad_averaging": False}),
    ("FusedLAMB", {"weight_decay": 0.0}),
    ("FusedLAMB", {"weight_decay": 0.0, "use_nvlamb": True}),
    ("FusedLAMB", {"max_grad_norm": 0}),
    ("FusedLAMB", {"max_grad_norm": None}),
    ("FusedSGD", {"momentum": 0}),
    ("FusedSGD", {"nesterov": True, "dampening": 0}),
    ("FusedSGD", {"wd_after_momentum": True}),
    ("FusedNovoGrad", {"reg_inside_moment": True, "grad_averaging": False}),
    ("FusedNovoGrad", {"norm_type": 0}),
    ("FusedNovoGrad", {"init_zero": True}),
    ("FusedAdagrad", {"adagrad_w_mode": True}),
]


def follow(optimizer, params, steps=3):
    oracle = Oracle(optimizer)
    for seed in range(steps):
        give_grads(params, seed)
        before = [param.grad.clone() for param in params]
        checked_step(oracle)
        assert_same([param.grad for param in params], before)
    return oracle


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_rule_keeps_fp32_state_and_the_gradients(name, dtype, device):
    params = make_params(device, dtype)
    follow(build(name, params), params)


@pytest.mark.no_launch
@pytest.mark.parametrize("name", NAMES)
def test_fp64(name, real_device):
    params = make_params(real_device, torch.float64)
    follow(build(name, params), params)


@pytest.mark.parametrize(("name", "options"), VARIATIONS, ids=str)
def test_options(name, options, device):
    params = make_params(device)
    follow(build(name, params, **options), params)


@pytest.mark.parametrize("name", NAMES)
def test_a_group_mixes_dtypes(name, device):
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.float16]
    params = [make_params(device, dtype)[at] for at, dtype in enumerate(dtypes)]
    optimizer = build(name, params)
    oracle = Oracle(optimizer)
    for seed in range(2):
        give_grads(params, seed)
        oracle.step(from_params=True)
        optimizer.step()
        for param in params:
            tolerance = max(torch.finfo(param.dtype).eps, 1e-5)
            exact = oracle.weights[param]
            torch.testing.assert_close(param.cpu().double(), exact, rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_a_group_mixes_devices(name, cuda):
    params = make_params("cpu")[:2] + make_params(cuda)
    follow(build(name, params), params)
    follow(build(name, params[::-1]), params)


@pytest.mark.parametrize("name", NAMES)
@given(data=st.data())
def test_any_shapes_and_layouts(name, device, data):
    shape = st.lists(st.sampled_from([0, 1, 2, 3, 17, 130]), max_size=2).map(tuple)
    shapes = [(9,), *data.draw(st.lists(shape, max_size=3))]
    layout = st.sampled_from(list(LAYOUTS.values()))
    params = [torch.nn.Parameter(data.draw(layout)(p)) for p in make_params(device, shapes=shapes)]
    oracle = Oracle(build(name, params))
    for seed in range(2):
        give_grads(params, seed)
        for param in params:
            param.grad = data.draw(layout)(param.grad)
        checked_step(oracle)


@pytest.mark.parametrize("name", NAMES)
def test_state_stays_with_its_parameter_as_gradients_come_and_go(name, device):
    params = make_params(device)
    oracle = Oracle(build(name, params))
    for seed, present in enumerate([[1, 2], [2, 3], [], [0, 1], [0, 1, 2, 3], [3]]):
        oracle.optimizer.zero_grad(set_to_none=True)
        give_grads([params[at] for at in present], seed)
        checked_step(oracle)


@pytest.mark.parametrize("name", NAMES)
def test_an_added_group_is_trained_with_its_own_values(name, device):
    params = make_params(device)
    oracle = follow(build(name, params[:2]), params[:2], steps=1)
    limit = {"max_grad_norm": 3.0} if name in NAMES[:3] else {}
    oracle.optimizer.add_param_group({"params": params[2:], "lr": 0.5, **limit})
    assert oracle.optimizer.param_groups[1]["lr"] == 0.5
    for seed in range(2):
        give_grads(params, seed)
        checked_step(oracle)


def test_adam_exposes_the_norm_of_all_groups(device):
    params = make_params(device)
    optimizer = build("FusedAdam", [{"params": [p]} for p in params], max_grad_norm=1.0)
    oracle = follow(optimizer, params)
    assert (optimizer.grad_norm.shape, optimizer.grad_norm.device) == ((), device)
    assert optimizer.grad_norm.item() == pytest.approx(oracle.norm, rel=1e-6)


@pytest.mark.parametrize(("options", "spoiled"), [({}, 1), ({"max_grad_norm": 1.0}, 5)])
def test_adam_spreads_a_nan_as_pytorch_does(options, spoiled, device):
    (param,) = make_params(device, shapes=[(5,)])
    give_grads([param], 0)
    param.grad[2] = torch.nan
    build("FusedAdam", [param], **options).step()
    assert param.isnan().sum() == spoiled


def test_sgd_divides_by_the_scale_once(device):
    params = make_params(device)
    oracle = follow(build("FusedSGD", params), params, steps=1)
    oracle.optimizer.most_recent_scale, oracle.optimizer.scale_set_by_backward = 8.0, True
    checked_step(oracle)
    assert (oracle.optimizer.most_recent_scale, oracle.optimizer.scale_set_by_backward) == (
        1,
        False,
    )


def test_sgd_hands_out_its_buffers():
    params = make_params("cpu", torch.bfloat16)
    optimizer = build("FusedSGD", params)
    buffers, first_run = optimizer.get_momentums(params)
    assert first_run and all(b.dtype == torch.float32 and not b.any() for b in buffers)
    again, first_run = optimizer.get_momentums(params)
    assert not first_run and all(a is b for a, b in zip(again, buffers))


def test_novograd_starts_with_a_small_step(device):
    param = torch.zeros(1, device=device)
    param.grad = torch.ones_like(param)
    optimizers.FusedNovoGrad([param], lr=1.0).step()
    assert param.item() == pytest.approx(-(0.001**0.5), rel=1e-4)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 1e30])
def test_mixed_precision_lamb_skips_without_a_scaler(bad, device):
    params = make_params(device)
    optimizer = build("FusedMixedPrecisionLamb", [{"params": params[:1]}, {"params": params[1:]}])
    oracle = follow(optimizer, params, steps=1)
    params[1].grad[0, 0] = bad
    optimizer.step()
    assert [group["step"].item() for group in optimizer.param_groups] == [1, 1]
    give_grads(params, 5)
    checked_step(oracle)


@pytest.mark.parametrize("name", ["FusedAdam", "FusedLAMB", "FusedNovoGrad"])
def test_the_step_is_an_int_in_the_group(name):
    params = make_params("cpu")
    optimizer = build(name, [{"params": params[:2]}, {"params": []}, {"params": params[2:]}])
    train(optimizer, [0])
    optimizer.zero_grad()
    optimizer.step()
    steps = [group.get("step") for group in optimizer.param_groups]
    assert steps == [2, None, 2] and type(steps[0]) is int
    assert not any("step" in state for state in optimizer.state.values())
