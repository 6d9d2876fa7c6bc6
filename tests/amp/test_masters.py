import io
import itertools
import math

import pytest
import torch
from torch import nn

from apex import amp
from tests.amp.loops import (
    BF16,
    F16,
    F32,
    Weights,
    adam,
    assert_same,
    backward,
    distinct,
    loss_of,
    need_fp16,
    network,
    prepared,
    train,
    weights,
)

CPU = torch.device("cpu")
FINE = 1 + 2**-20  # No 16-bit type can hold it.


def stored(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def step(model, optimizer, slope):
    optimizer.zero_grad()
    backward(model(slope), optimizer)
    optimizer.step()


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_masters_start_from_full_precision_and_gather_small_updates(real_device, half):
    model, optimizer = weights(real_device, "O2", FINE, half_dtype=half)
    master = next(amp.master_params(optimizer))
    assert master.dtype == F32 and distinct([master]) == {FINE}
    step(model, optimizer, 2**-13)
    assert distinct([model.weight]) == {1.0} and master.grad is None
    for _ in range(31):
        step(model, optimizer, 2**-13)
    assert distinct([master]) == {FINE - 2**-8} and distinct([model.weight]) == {1 - 2**-8}


def test_the_stash_lists_what_clients_look_for():
    model, optimizer = weights(CPU, "O2")
    stash = optimizer._amp_stash
    assert not stash.lazy_init_called and optimizer.param_groups[0]["params"][0] is model.weight
    optimizer.step()
    optimizer._amp_lazy_init()
    master, *plain = optimizer.param_groups[0]["params"]
    assert stash.lazy_init_called and not stash.params_have_scaled_gradients
    assert stash.fp16_groups == [stash.all_fp16_params] == [[model.weight]]
    assert stash.fp32_from_fp16_groups == [stash.all_fp32_from_fp16_params] == [[master]]
    assert stash.fp32_from_fp32_groups == [stash.all_fp32_from_fp32_params] == [plain]
    master.data.fill_(3)
    optimizer._master_params_to_model_params()
    assert distinct([model.weight]) == {3}

    model, optimizer = weights(CPU, "O1")
    assert optimizer._amp_stash.all_fp32_params == list(model.parameters())
    assert not hasattr(optimizer._amp_stash, "fp16_groups")


def test_zero_grad_zeroes_the_model_and_drops_the_masters():
    model, optimizer = weights(CPU, "O2")
    backward(model(0.25), optimizer)
    optimizer.zero_grad()
    assert distinct(param.grad for param in model.parameters()) == {0}
    assert next(amp.master_params(optimizer)).grad is None
    optimizer.zero_grad(set_to_none=True)
    assert all(param.grad is None for param in model.parameters())


def test_clipping_the_masters_clips_the_step(real_device):
    model, optimizer = weights(real_device, "O2")
    backward(model(0.5), optimizer)
    norm = nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.25 * math.sqrt(8))
    optimizer.step()
    assert norm.item() == pytest.approx(0.5 * math.sqrt(8)) and distinct([model.weight]) == {0.75}


@pytest.mark.parametrize("steps_before", [0, 1])
def test_weights_loaded_into_the_model_survive_in_full_precision(real_device, steps_before):
    model, optimizer = weights(real_device, "O2")
    for _ in range(steps_before):
        step(model, optimizer, 0.25)
    model.load_state_dict(Weights(real_device, 2 * FINE).state_dict())
    step(model, optimizer, 0.25)
    assert distinct([next(amp.master_params(optimizer))]) == {2 * FINE - 0.25}


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_master_follows_only_the_elements_that_were_edited(steps_before):
    model, optimizer = weights(CPU, "O2", FINE)
    for _ in range(steps_before):
        step(model, optimizer, 0.0)
    with torch.no_grad():
        model.weight[0] = 5
    step(model, optimizer, 0.25)
    assert next(amp.master_params(optimizer)).tolist() == [4.75] + [FINE - 0.25] * 3


def fused_adam(params):
    return pytest.importorskip("apex.optimizers").FusedAdam(params, lr=0.01)


@pytest.mark.parametrize("make", [adam, fused_adam])
@pytest.mark.parametrize(
    "order", list(itertools.permutations(["initialize", "model", "optimizer"])), ids="-".join
)
def test_resuming_is_bit_exact_in_any_order(real_device, order, make):
    half = BF16 if make is fused_adam else F16
    model, optimizer = prepared(real_device, "O2", make, half_dtype=half)
    train(model, optimizer, range(3))
    saved = stored([model.state_dict(), optimizer.state_dict(), amp.state_dict()])
    expected = train(model, optimizer, range(3, 6)), list(amp.master_params(optimizer))

    model = network(real_device, seed=1)
    optimizer = make(model.parameters())
    actions = {
        "initialize": lambda: amp.initialize(model, optimizer, opt_level="O2", half_dtype=half),
        "model": lambda: model.load_state_dict(saved[0]),
        "optimizer": lambda: optimizer.load_state_dict(saved[1]),
    }
    for name in order:
        actions[name]()
    amp.load_state_dict(saved[2])
    assert_same(
        (train(model, optimizer, range(3, 6)), list(amp.master_params(optimizer))), expected
    )
    assert "amp_master_weights" in saved[1]["param_groups"][0]
    assert "amp_master_weights" not in optimizer.param_groups[0]


def test_a_checkpoint_without_masters_loads_its_state_in_fp32():
    plain = network(CPU)
    source = adam(plain.parameters())
    (loss_of(plain) * 1e-4).backward()
    source.step()
    _, optimizer = prepared(CPU, "O2", adam)
    optimizer.load_state_dict(stored(source.state_dict()))
    assert_same(optimizer.state_dict()["state"], source.state_dict()["state"])


def test_loading_only_the_optimizer_leaves_the_weights_alone():
    _, source = weights(CPU, "O2", 7.0)
    model, optimizer = weights(CPU, "O2")
    optimizer.load_state_dict(source.state_dict())
    step(model, optimizer, 0.25)
    assert distinct([model.weight]) == {0.75}


def test_masters_of_another_shape_are_refused():
    _, optimizer = weights(CPU, "O2")
    state = optimizer.state_dict()
    state["param_groups"][0].update(lr=9.0)
    state["param_groups"][0]["amp_master_weights"][0] = torch.ones(1)
    with pytest.raises(ValueError, match="shape"):
        optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == 1.0


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_state_from_before_initialize_carries_on(level):
    model = Weights(CPU)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    model(0.25).backward()
    optimizer.step()
    amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    step(model, optimizer, 0.25)
    param = next(amp.master_params(optimizer))
    assert optimizer.state[param]["momentum_buffer"].dtype == param.dtype
    assert distinct([model.weight]) == {1 - 0.25 - 0.375}


def test_added_and_thawed_parameters_get_masters():
    model = nn.ModuleList(Weights(CPU) for _ in range(3))
    model[1].requires_grad_(False)
    optimizer = torch.optim.SGD(model[:2].parameters(), lr=1.0)
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)

    def everything(slope):
        return sum(part(slope) for part in model)

    step(everything, optimizer, 0.25)
    model[1].requires_grad_(True)
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 2.0})
    with pytest.raises(ValueError, match="already"):
        optimizer.add_param_group({"params": model[0].weight})
    step(everything, optimizer, 0.25)
    assert [part.weight[0].item() for part in model] == [0.5, 0.75, 0.5]
    assert {param.dtype for param in amp.master_params(optimizer)} == {F32}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_closure_that_overflows_skips_its_step(level):
    model, optimizer = weights(CPU, level)
    for slope, expected in ((math.inf, 1.0), (0.25, 0.75)):
        losses = []

        def closure(slope=slope, losses=losses):
            optimizer.zero_grad()
            losses.append(model(slope))
            backward(losses[-1], optimizer)
            return losses[-1]

        assert [optimizer.step(closure=closure)] == losses
        assert distinct([model.weight]) == {expected}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_lbfgs_evaluates_at_its_trial_points_and_survives_an_overflow(real_device, level):
    need_fp16(real_device)
    model, calls = Weights(real_device), itertools.count()
    optimizer = torch.optim.LBFGS([model.weight])
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=256, verbosity=0)

    def closure():
        optimizer.zero_grad()
        loss = (model.weight.float() - 3).square().sum() * (math.inf if next(calls) == 1 else 1)
        backward(loss, optimizer)
        return loss

    optimizer.step(closure)
    assert distinct([model.weight.round(decimals=2)]) == {3.0}
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 128


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("slopes", [(1.0,), ()], ids=["then backward", "then step"])
def test_gradients_that_the_model_discards_stay_discarded(real_device, set_to_none, slopes):
    model, optimizer = weights(real_device, "O2", 8.0, loss_scale=4)
    backward(model(2.0), optimizer)
    backward(model.norm.weight.sum(), optimizer)  # This pass does not reach the 16-bit weight.
    model.zero_grad(set_to_none=set_to_none)
    for slope in slopes:
        backward(model(slope), optimizer)
    optimizer.step()
    assert distinct([model.weight]) == {8.0 - sum(slopes)}


@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_other_writes_to_the_models_gradients_discard_nothing(real_device, factor):
    model, optimizer = weights(real_device, "O2", 8.0, loss_scale=4)
    backward(model(2.0), optimizer)
    model.weight.grad.mul_(factor)
    backward(model(1.0), optimizer)
    if factor != 1:
        with pytest.raises(RuntimeError, match="master_params"):
            optimizer.step()
        assert distinct([model.weight]) == {8.0}
        model.zero_grad()
        backward(model(3.0), optimizer)
    optimizer.step()
    assert distinct([model.weight]) == {5.0}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_first_step_that_overflows_does_not_upset_an_older_scheduler(level):
    need_fp16(CPU)
    model = Weights(CPU)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    backward(model(math.inf), optimizer)
    optimizer.step()
    scheduler.step()
    assert distinct([model.weight]) == {1.0}
