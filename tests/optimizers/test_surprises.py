"""Input that could be misread: it has one defined result, or it raises."""

import copy

import pytest
import torch

from apex._optimizers import layout
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedLion, FusedSGD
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

COUNTING = ["FusedAdam", "FusedLAMB", "FusedMixedPrecisionLamb", "FusedNovoGrad"]


def _set(key, value):
    return lambda saved: saved["param_groups"][0].update({key: value})


DAMAGES = {
    "no step": lambda saved: saved["param_groups"][0].pop("step"),
    "negative step": _set("step", -1),
    "fractional step": _set("step", 1.5),
    "NaN step": _set("step", torch.tensor(float("nan"))),
    "negative step by parameter": lambda saved: saved["state"][0].update(step=-1),
    "strings as keys": lambda saved: saved.update(
        state={str(key): state for key, state in saved["state"].items()}
    ),
    "a list as state": lambda saved: saved.update(state=list(saved["state"].values())),
    "a tensor as a parameter's state": lambda saved: saved["state"].update({0: torch.ones(1)[0]}),
    "no params": lambda saved: saved["param_groups"][0].pop("params"),
    "NaN rate": _set("lr", float("nan")),
    "text as a rate": _set("lr", "fast"),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", COUNTING)
def test_a_damaged_checkpoint_changes_nothing(name, damage):
    optimizer = build(name, make_params("cpu"))
    train(optimizer, [0])
    saved = copy.deepcopy(optimizer.state_dict())
    train(optimizer, [1])
    before = copy.deepcopy(optimizer.state_dict())
    DAMAGES[damage](saved)
    with pytest.raises(ValueError, match="must"):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize("theirs", ["Adamax", "NAdam", "RMSprop", "Adadelta", "ASGD", "Rprop"])
@pytest.mark.parametrize("name", NAMES)
def test_pytorch_s_other_rules_are_refused(name, theirs):
    params = make_params("cpu")
    source = getattr(torch.optim, theirs)(params)
    train(source, [0])
    with pytest.raises(ValueError, match="another optimizer's"):
        build(name, params).load_state_dict(source.state_dict())


@pytest.mark.parametrize("options", [{"master_weights": True}, {"remainder_bits": 16}], ids=str)
@pytest.mark.parametrize("cast", [True, False])
def test_low_bits_wait_for_the_model_to_be_cast(options, cast):
    params = make_params("cpu", torch.bfloat16)
    original = FusedAdam(params, **options)
    train(original, range(2))
    again = [torch.nn.Parameter(param.detach().float()) for param in params]
    resumed = FusedAdam(again, **options)
    resumed.load_state_dict(copy.deepcopy(original.state_dict()))
    for param in again if cast else ():
        param.data = param.data.bfloat16()
    for optimizer in (original, resumed):
        train(optimizer, [2])
    if cast:
        assert_same([again, resumed.state_dict()], [params, original.state_dict()])
    else:
        assert list(resumed.state[again[0]]) == ["exp_avg", "exp_avg_sq"]


def _through_a_checkpoint(optimizer):
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {}})


@pytest.mark.parametrize("clear", [lambda it: it.state.clear(), _through_a_checkpoint])
@pytest.mark.parametrize("name", NAMES)
def test_without_state_a_run_starts_afresh(name, clear):
    if clear is _through_a_checkpoint and name == "FusedMixedPrecisionLamb":
        pytest.skip("its count is an argument, which a checkpoint from before any step keeps")
    params = make_params("cpu")
    optimizer = build(name, params)
    train(optimizer, range(5))
    clear(optimizer)
    fresh = build(name, copy.deepcopy(params))
    for some in (optimizer, fresh):
        train(some, range(2))
    assert_same(optimizer.state_dict(), fresh.state_dict())
    assert_same(params, fresh.param_groups[0]["params"])


@pytest.mark.parametrize("clear", [lambda it: it.state.clear(), _through_a_checkpoint])
@pytest.mark.parametrize("name", COUNTING)
def test_state_that_is_put_back_before_a_step_keeps_its_count(name, clear):
    plain, optimizer = (build(name, make_params("cpu")) for _ in range(2))
    train(plain, range(3)), train(optimizer, range(2))
    away = dict(optimizer.state)
    clear(optimizer)
    optimizer.state_dict(), copy.deepcopy(optimizer)
    optimizer.state.update(away)
    train(optimizer, [2])
    assert_same(optimizer.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", COUNTING)
def test_a_copy_of_a_cleared_optimizer_starts_afresh(name):
    optimizer = build(name, make_params("cpu"))
    train(optimizer, range(2))
    optimizer.state.clear()
    loaded = build(name, make_params("cpu"))
    loaded.load_state_dict(optimizer.state_dict())
    for other in (loaded, copy.deepcopy(optimizer)):
        train(other, [0])
        assert other.param_groups[0]["step"] == 1


def test_a_caller_s_own_state_is_kept():
    params = make_params("cpu")
    optimizer = FusedAdam(params)
    optimizer.state["history"] = torch.zeros(3)
    train(optimizer, range(2))
    optimizer.state[params[0]]["step_size"] = 0.5
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[params[0]]["step_size"] == 0.5 and len(optimizer.state["history"]) == 3


def model_of(params):
    return torch.nn.ParameterList(params)


@pytest.mark.parametrize("name", NAMES)
def test_a_distributed_checkpoint_before_the_first_step_changes_no_run(
    name, distributed_checkpoint
):
    api, models = distributed_checkpoint, [model_of(make_params("cpu")) for _ in range(3)]
    plain, saving, loading = optimizers = [build(name, model.parameters()) for model in models]
    saved = copy.deepcopy(api.get_optimizer_state_dict(models[1], saving))
    api.set_optimizer_state_dict(models[2], loading, saved)
    for optimizer in optimizers:
        train(optimizer, range(2))
    for model, optimizer in zip(models[1:], optimizers[1:]):
        assert_same([*model, optimizer.state_dict()], [*models[0], plain.state_dict()])


def test_momentum_that_is_loaded_in_place_is_used(distributed_checkpoint, device):
    model = model_of(make_params(device))
    optimizer = FusedSGD(model.parameters(), lr=0.1, momentum=0.5)
    saved = distributed_checkpoint.get_optimizer_state_dict(model, optimizer)
    for state in saved["state"].values():
        state["momentum_buffer"].fill_(8)
    train(optimizer, [0])
    for param in model:
        torch.testing.assert_close(optimizer.state[param]["momentum_buffer"], param.grad + 4)


@pytest.mark.parametrize("name", ["FusedAdam", "FusedSGD"])
def test_a_model_on_the_meta_device_gets_state(name, distributed_checkpoint):
    model = torch.nn.Linear(4, 4, device="meta")
    optimizer = build(name, model.parameters())
    saved = distributed_checkpoint.get_optimizer_state_dict(model, optimizer)
    distributed_checkpoint.set_optimizer_state_dict(model, optimizer, saved)
    assert len(optimizer.state) == 2


def test_a_first_step_of_zeros_has_a_norm():
    params = make_params("cpu")
    give_grads(params, 0, 0.0)
    optimizer = FusedAdam(params, lr=0.0, max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm == 0


def test_pytorch_s_distributed_checkpoint_is_loaded_through_its_own_class(
    distributed_checkpoint, tmp_path
):
    api, dcp = distributed_checkpoint, torch.distributed.checkpoint
    model = model_of(make_params("cpu"))
    source = torch.optim.AdamW(model.parameters())
    train(source, range(3))
    dcp.save(api.get_optimizer_state_dict(model, source), checkpoint_id=tmp_path)

    def load(optimizer, **options):
        state = api.get_optimizer_state_dict(model, optimizer)
        dcp.load(state, checkpoint_id=tmp_path, **options)
        api.set_optimizer_state_dict(model, optimizer, state)
        return optimizer

    model.zero_grad()
    with pytest.raises(ValueError, match="no count of steps"):
        load(FusedAdam(model.parameters()), planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    ours = FusedAdam(model.parameters())
    ours.load_state_dict(load(torch.optim.AdamW(model.parameters())).state_dict())
    assert_same(ours.torch_state_dict()["state"], source.state_dict()["state"])


@pytest.mark.parametrize("name", ["FusedAdam", "FusedMixedPrecisionLamb"])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_filling_the_caller_s_rate_takes_effect(name, shape, device):
    params, rate = make_params(device), torch.full(shape, 0.5, device=device)
    options = {"capturable": True} if name == "FusedAdam" else {}
    optimizer = build(name, [{"params": params[:2]}, {"params": params[2:]}], lr=rate, **options)
    train(optimizer, [0])
    saved, before = copy.deepcopy([optimizer.state_dict(), params])
    rate.fill_(0.25)
    optimizer.load_state_dict(saved)
    assert rate == 0.5
    rate.fill_(0)
    train(optimizer, [1])
    assert_same(params, before)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_groups_and_optimizers_made_from_one_rate_are_scheduled_apart():
    rate, schedulers = torch.tensor(1.0), torch.optim.lr_scheduler
    first, second = (
        FusedAdam([{"params": [param]} for param in make_params("cpu")[:2]], rate, capturable=True)
        for _ in range(2)
    )
    plateau = schedulers.ReduceLROnPlateau(first, factor=0.5, patience=0)
    plateau.step(1.0), plateau.step(2.0)
    schedulers.LambdaLR(second, [lambda _: 0.25, lambda _: 2.0])
    second.add_param_group({"params": make_params("cpu")})
    for optimizer in (first, second):
        train(optimizer, [0])
    groups = first.param_groups + second.param_groups
    assert [float(group["lr"]) for group in groups] == [0.5, 0.5, 0.25, 2, 1]


def test_a_rate_that_was_put_into_the_group_is_loaded():
    params, rate = make_params("cpu"), torch.tensor(1.0)
    optimizer = FusedAdam(params, rate, capturable=True)
    optimizer.param_groups[0]["lr"] = rate
    optimizer.load_state_dict(FusedAdam(params, 0.5).state_dict())
    assert optimizer.param_groups[0]["lr"] is rate and rate == 0.5


def test_a_copy_follows_its_copy_of_the_rate():
    rate = torch.tensor(1.0)
    rate, optimizer = copy.deepcopy([rate, FusedAdam(make_params("cpu"), rate, capturable=True)])
    rate.fill_(0.5)
    assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.5


def test_groups_that_shared_a_rate_load_different_ones():
    params = make_params("cpu")
    source, target = (
        FusedAdam([{"params": params[:2]}, {"params": params[2:], **own}], lr, capturable=True)
        for lr, own in ((0.5, {"lr": 0.25}), (torch.tensor(1.0), {}))
    )
    target.load_state_dict(source.state_dict())
    train(target, [0])
    assert [float(group["lr"]) for group in target.param_groups] == [0.5, 0.25]


@pytest.mark.parametrize(("shared", "own"), [(None, 1.0), (1.0, None), (2.0, 1.0)])
def test_a_group_has_its_own_clipping_limit(shared, own, device):
    params = make_params(device)
    groups = [{"params": params[:2]}, {"params": params[2:], "max_grad_norm": own}]
    optimizer = FusedAdam(groups, max_grad_norm=shared)
    train(optimizer, [0])
    norm = torch.cat([param.grad.flatten() for param in params]).norm()
    for param, limit in zip(params, (shared, shared, own, own)):
        expected = 0.1 * param.grad * (limit / norm if limit else 1)
        torch.testing.assert_close(optimizer.state[param]["exp_avg"], expected)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("FusedSGD", "max_grad_norm", 1.0),
        ("FusedAdam", "max_grad_norm", -1.0),
        ("FusedAdam", "state_bits", 4),
        ("FusedLAMB", "state_bits", 16),
        ("FusedAdam", "remainder_bits", 8),
        ("FusedAdam", "adam_w_mode", False),
        ("FusedLion", "master_weights", True),
        ("FusedLAMB", "use_nvlamb", True),
        ("FusedNovoGrad", "reg_inside_moment", True),
    ],
)
def test_an_option_that_a_group_cannot_have_is_refused_by_name(name, key, value):
    with pytest.raises(ValueError, match=key):
        build(name, [{"params": make_params("cpu"), key: value}])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("betas", (1.0, 0.999)),
        ("betas", (0.9, 1.0)),
        ("betas", (0.9, float("nan"))),
        ("lr", float("nan")),
        ("lr", torch.tensor(float("inf"))),
        ("eps", -1e-8),
        ("weight_decay", float("nan")),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", COUNTING)
def test_values_that_can_only_give_nan_raise(name, key, value):
    params = make_params("cpu")
    with pytest.raises(ValueError, match=key):
        build(name, params, **{key: value})
    optimizer = build(name, params)
    optimizer.param_groups[0][key] = value
    with pytest.raises(ValueError, match=key):
        train(optimizer, [0])
    assert not optimizer.state


def test_odd_values_that_give_numbers_work():
    params = make_params("cpu")
    give_grads(params, 0)
    options = {"lr": -0.1, "weight_decay": -0.1, "betas": (1.0, 0.9), "bias_correction": False}
    checked_step(Oracle(FusedAdam(params, **options)))
    checked_step(Oracle(FusedLion(params, betas=(1.0, 1.0))))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("name", NAMES)
def test_a_parameter_that_is_listed_twice_gets_one_update(name, device):
    params, expected = make_params(device), make_params(device)
    optimizers = [build(name, [*params, params[1]]), build(name, expected)]
    for seed in range(3):
        give_grads(params, seed), give_grads(expected, seed)
        clip_grad_norm_([*params, params[1]], 1.0), clip_grad_norm_(expected, 1.0)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(params, expected)


def test_the_norm_is_that_of_the_last_step_replayed_or_not(cuda):
    param = torch.ones(4, device=cuda)
    param.grad = torch.ones_like(param)
    optimizer = FusedAdam([param], capturable=True, max_grad_norm=1.0)
    optimizer.step()
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph in graphs:
        with torch.cuda.graph(graph):
            optimizer.step()
    for size, step in enumerate((optimizer.step, graphs[0].replay, graphs[1].replay), 2):
        param.grad.fill_(size)
        step()
        assert optimizer.grad_norm == 2 * size


@pytest.mark.parametrize("resumed_at", [None, 1, 2, 3])
def test_momentum_that_is_switched_on_later_starts_undampened(resumed_at, device):
    params, expected = make_params(device), make_params(device)
    ours = FusedSGD(params, lr=0.1, dampening=0.5)
    theirs = torch.optim.SGD(expected, lr=0.1, dampening=0.5)
    for step, momentum in enumerate((0, 0, 0.9, 0.9, 0, 0.9)):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["momentum"] = momentum
        if step == resumed_at:
            saved, ours = copy.deepcopy(ours.state_dict()), FusedSGD(params, lr=1.0)
            ours.load_state_dict(saved)
        for optimizer, some in ((ours, params), (theirs, expected)):
            give_grads(some, step)
            some[0].grad = None if step == 2 else some[0].grad
            optimizer.step()
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("same_first", [False, True])
def test_hundreds_of_groups_are_each_examined_once(same_first, monkeypatch):
    groups = [[torch.ones(1 if same_first else size), torch.ones(size)] for size in range(1, 701)]
    optimizer = FusedSGD([{"params": params} for params in groups[:: 20 if same_first else 1]], 0.1)
    train(optimizer, [0])
    monkeypatch.setattr(layout, "Layout", None)
    optimizer.step()
