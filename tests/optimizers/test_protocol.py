"""The classes work wherever a `torch.optim` optimizer does."""

import copy
import importlib
import inspect
import pickle

import pytest
import torch

from apex import optimizers
from apex._core import compat
from tests.optimizers.checking import checked_step
from tests.optimizers.oracle import (
    NAMES,
    Oracle,
    assert_same,
    build,
    give_grads,
    make_params,
    train,
    with_masters,
)

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")

CAPTURABLE = [
    ("FusedAdam", {"capturable": True}),
    ("FusedAdam", {"capturable": True, "max_grad_norm": 1.0, "eps": 0.01}),
    ("FusedMixedPrecisionLamb", {"eps": 0.01}),
]
SIGNATURES = {
    "fused_adam.FusedAdam": "params lr=0.001 bias_correction=True betas=(0.9,0.999) eps=1e-08 "
    "adam_w_mode=True weight_decay=0.0 amsgrad=False set_grad_none=True capturable=False "
    "master_weights=False",
    "fused_lamb.FusedLAMB": "params lr=0.001 bias_correction=True betas=(0.9,0.999) eps=1e-06 "
    "weight_decay=0.01 amsgrad=False adam_w_mode=True grad_averaging=True set_grad_none=True "
    "max_grad_norm=1.0 use_nvlamb=False",
    "fused_sgd.FusedSGD": "params lr=<requiredparameter> momentum=0 dampening=0 weight_decay=0 "
    "nesterov=False wd_after_momentum=False materialize_master_grads=True set_grad_none=False",
    "fused_novograd.FusedNovoGrad": "params lr=0.001 bias_correction=True betas=(0.9,0.999) "
    "eps=1e-08 weight_decay=0.0 amsgrad=False reg_inside_moment=False grad_averaging=True "
    "norm_type=2 init_zero=False set_grad_none=True",
    "fused_adagrad.FusedAdagrad": "params lr=0.01 eps=1e-10 weight_decay=0.0 set_grad_none=True "
    "adagrad_w_mode=False",
    "fused_mixed_precision_lamb.FusedMixedPrecisionLamb": "params lr=0.001 step=0 "
    "bias_correction=True betas=(0.9,0.999) eps=1e-06 weight_decay=0.01 amsgrad=False "
    "adam_w_mode=True grad_averaging=True max_grad_norm=1.0 use_nvlamb=False "
    "reduced_precision_dtype=None",
}


def needs_torch(*version):
    return pytest.mark.skipif(version > compat.TORCH_VERSION, reason=f"needs PyTorch {version}")


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures_are_apex_s(path):
    module, name = path.split(".")
    kind = getattr(importlib.import_module(f"apex.optimizers.{module}"), name)
    assert kind is getattr(optimizers, name) and issubclass(kind, torch.optim.Optimizer)
    positional = [
        str(parameter.replace(annotation=parameter.empty)).replace(" ", "")
        for parameter in inspect.signature(kind).parameters.values()
        if parameter.kind is not parameter.KEYWORD_ONLY
    ]
    assert positional == SIGNATURES[path].split()


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("FusedAdam", {"amsgrad": True}, RuntimeError),
        ("FusedLAMB", {"amsgrad": True}, RuntimeError),
        ("FusedAdam", {"max_grad_norm": -1}, ValueError),
        ("FusedAdam", {"master_weights": True, "stochastic_rounding": True}, ValueError),
        ("FusedAdam", {"stochastic_rounding": True}, ValueError),
        ("FusedSGD", {"lr": -1}, ValueError),
        ("FusedSGD", {"momentum": -1}, ValueError),
        ("FusedSGD", {"nesterov": True}, ValueError),
        ("FusedNovoGrad", {"norm_type": 1}, RuntimeError),
        ("FusedMixedPrecisionLamb", {"reduced_precision_dtype": torch.int8}, ValueError),
    ],
)
def test_bad_options_are_named(name, options, error):
    with pytest.raises(error, match=next(iter(options))):
        train(build(name, make_params("cpu", torch.float16), **options), [0])


@pytest.mark.parametrize(
    ("key", "value"),
    [("lr", "1e-3"), ("lr", torch.ones(2)), ("eps", None), ("betas", 0.9), ("betas", (0.9,) * 3)],
)
def test_a_bad_value_in_a_later_group_changes_nothing(key, value):
    params = make_params("cpu")
    optimizer = build("FusedAdam", [{"params": params[:2]}, {"params": params[2:], key: value}])
    with pytest.raises(TypeError, match=f"{key} must be"):
        train(optimizer, [0])
    assert_same(params, make_params("cpu"))
    assert not optimizer.state and "step" not in optimizer.param_groups[0]


def test_adam_refuses_the_arguments_of_its_old_step():
    with pytest.raises(RuntimeError, match="grads"):
        build("FusedAdam", make_params("cpu")).step(scale=2.0)


@needs_torch(2, 0)
@pytest.mark.parametrize("scope", ["own", "global"])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_hook_that_is_added_later_runs(scope, when):
    optimizer, calls = build("FusedAdam", make_params("cpu")), []
    train(optimizer, [0])
    if scope == "own":
        register = getattr(optimizer, f"register_step_{when}_hook")
    else:
        module = importlib.import_module("torch.optim.optimizer")
        register = getattr(module, f"register_optimizer_step_{when}_hook")
    with register(lambda *_: calls.append(optimizer.param_groups[0]["step"])):
        optimizer.step()
    assert calls == [1 if when == "pre" else 2]


def test_a_profiler_sees_the_step():
    optimizer = build("FusedAdam", make_params("cpu"))
    with torch.autograd.profiler.profile() as profiler:
        optimizer.step()
    assert "Optimizer.step#FusedAdam.step" in [event.name for event in profiler.function_events]


@needs_torch(2, 1)
@pytest.mark.parametrize("name", NAMES)
def test_closures_and_hooks_run_once_and_in_order(name):
    (param,) = make_params("cpu", shapes=[(3,)])
    optimizer, calls, start = build(name, [param]), [], param.detach().clone()
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    optimizer.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))

    def closure():
        calls.append("closure")
        param.square().sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    optimizer.load_state_dict({"inner": optimizer.state_dict()})
    assert calls == ["pre", "closure", "post", "loaded"]
    assert not torch.equal(param, start)


@pytest.mark.parametrize(("name", "options"), [(name, {}) for name in NAMES] + CAPTURABLE[:1])
def test_a_scheduler_and_assignment_set_the_rate(name, options, device):
    params = make_params(device)
    optimizer = build(name, [{"params": params[:2], "lr": 0.5}, {"params": params[2:]}], **options)
    scheduler, oracle = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), Oracle(optimizer)
    for seed in range(2):
        give_grads(params, seed)
        checked_step(oracle)
        scheduler.step()
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    assert rates == pytest.approx([0.125, 0.0025])
    optimizer.param_groups[0]["lr"] = 0.25
    checked_step(oracle)


@pytest.mark.parametrize("set_grad_none", [True, False])
@pytest.mark.parametrize("set_to_none", [None, True, False])
def test_zero_grad(set_grad_none, set_to_none):
    params = make_params("cpu")
    give_grads(params, 0)
    arguments = {} if set_to_none is None else {"set_to_none": set_to_none}
    build("FusedAdam", params, set_grad_none=set_grad_none).zero_grad(**arguments)
    if arguments.get("set_to_none", set_grad_none):
        assert all(param.grad is None for param in params)
    else:
        assert not any(param.grad.any() for param in params)


def test_zero_grad_cuts_a_gradient_s_own_graph():
    (param,) = make_params("cpu", shapes=[(3,)])
    param.grad = param * 2
    build("FusedSGD", [param]).zero_grad()
    assert not param.grad.requires_grad and not param.grad.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", NAMES)
def test_a_copy_works_and_keeps_its_options(name, duplicate):
    attributes = {
        "FusedAdam": {"adam_w_mode": False, "max_grad_norm": 0.1},
        "FusedLAMB": {"adam_w_mode": False, "use_nvlamb": True},
        "FusedSGD": {"wd_after_momentum": True},
        "FusedNovoGrad": {"reg_inside_moment": True},
        "FusedAdagrad": {"adagrad_w_mode": True},
    }
    options = {**attributes.get(name, {}), **with_masters(name, torch.bfloat16)}
    original = build(name, make_params("cpu", torch.bfloat16), **options)
    torch.optim.lr_scheduler.ConstantLR(original)  # Patches `step`.
    train(original, [0])
    twin = duplicate(original)
    for optimizer in (original, twin):
        train(optimizer, [1, 2])
        optimizer.zero_grad()
    assert_same(twin.param_groups, original.param_groups)
    assert_same(twin.state_dict()["state"], original.state_dict()["state"])


@needs_torch(2, 3)
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(("name", "options"), [("FusedAdam", {}), ("FusedSGD", {}), *CAPTURABLE])
def test_grad_scaler_unscales_once_and_skips_cleanly(name, options, unscale_first, device):
    params = make_params(device)
    optimizer = build(name, [{"params": params[:2]}, {"params": params[2:]}], **options)
    scaler, oracle = torch.amp.GradScaler(device.type, init_scale=64.0), Oracle(optimizer)
    scaler.scale(torch.ones((), device=device))

    def step():
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    for seed, overflows in enumerate([True, False, True, False]):
        scale = scaler.get_scale()
        give_grads(params, seed, scale)
        if not overflows:
            unscaled = params[0].grad / scale
            checked_step(oracle, step, 1 / scale)
            assert name == "FusedMixedPrecisionLamb" or torch.equal(params[0].grad, unscaled)
            continue
        params[3].grad[0, 0, 0] = torch.inf
        before = copy.deepcopy([params, optimizer.state_dict()])
        step()
        assert scaler.get_scale() == scale / 2
        assert_same(params, before[0])
        if seed:
            assert_same(optimizer.state_dict(), before[1])
    assert [int(group.get("step", 2)) for group in optimizer.param_groups] == [2, 2]


def test_a_scaler_that_sets_attributes_is_obeyed(device):
    params = make_params(device)
    oracle = Oracle(optimizer := build("FusedAdam", params, capturable=True))
    give_grads(params, 0, 4.0)
    optimizer.grad_scale = torch.tensor(4.0, device=device)
    optimizer.found_inf = torch.ones(1, device=device)
    optimizer.step()
    optimizer.found_inf.zero_()
    checked_step(oracle, grad_scale=0.25)


def test_capturable_scalars_are_on_the_device(device):
    optimizer = build("FusedAdam", make_params(device), capturable=True)
    optimizer.param_groups[0]["lr"] = 0.5
    train(optimizer, [0])
    lr, step = (optimizer.param_groups[0][key] for key in ("lr", "step"))
    assert (lr.dtype, lr.shape, lr.device, lr.item()) == (torch.float32, (), device, 0.5)
    assert (step.dtype, step.shape, step.device, step.item()) == (torch.int32, (1,), device, 1)


@pytest.mark.parametrize(("name", "options"), [*CAPTURABLE, ("FusedSGD", {}), ("FusedLion", {})])
def test_cuda_graph(name, options, cuda):
    params = make_params(cuda)
    oracle = Oracle(optimizer := build(name, params, **options))
    give_grads(params, 0)
    checked_step(oracle)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(3):
        if optimizer.capturable:
            optimizer.param_groups[0]["lr"].mul_(2)
        for param in params:
            param.grad.normal_()
        checked_step(oracle, graph.replay)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.no_launch
@pytest.mark.parametrize(
    ("name", "options", "steps", "message"),
    [
        ("FusedAdam", {}, 1, "capturable=True"),
        ("FusedLAMB", {}, 1, "on the host"),
        ("FusedNovoGrad", {}, 1, "on the host"),
        ("FusedAdam", {"capturable": True}, 0, "one step before"),
        ("FusedSGD", {}, 0, "one step before"),
    ],
)
def test_a_capture_that_would_go_wrong_raises(name, options, steps, message, cuda):
    params = make_params(cuda)
    optimizer = build(name, params, **options)
    train(optimizer, range(steps))
    give_grads(params, 0)
    before = copy.deepcopy(optimizer.state_dict())
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_same(optimizer.state_dict(), before)


@needs_torch(2, 1)
def test_a_step_inside_torch_compile(real_device):
    params = make_params(real_device)
    oracle = Oracle(optimizer := build("FusedAdam", params, max_grad_norm=1.0))
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for seed in range(3):
        give_grads(params, seed)
        checked_step(oracle, step)


@pytest.mark.parametrize("key", ["amsgrad", "maximize"])
def test_a_group_cannot_ask_for_a_rule_that_is_missing(key):
    with pytest.raises(ValueError, match=f"{key}=True"):
        optimizers.FusedAdam([{"params": [torch.ones(3, requires_grad=True)], key: True}])


def test_a_bad_clipping_limit_is_refused_before_any_group_steps():
    first, second = (torch.ones(3, requires_grad=True) for _ in range(2))
    first.grad, second.grad = torch.ones(3), torch.ones(3)
    groups = [{"params": [first]}, {"params": [second], "max_grad_norm": "none"}]
    optimizer = optimizers.FusedLAMB(groups)
    with pytest.raises(TypeError, match="max_grad_norm"):
        optimizer.step()
    assert first.tolist() == [1, 1, 1] and not optimizer.state
