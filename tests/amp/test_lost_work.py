"""Gradients and writes that amp could hide are heeded as they are without it, or refused."""

import collections
import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex import amp
from apex._amp import multi_tensor
from apex._core import compat
from apex.fp16_utils import FP16_Optimizer, FP16Model
from tests.amp.loops import BF16, F16, F32, Weights, backward, distinct, need_fp16, weights
from tests.amp.test_scale_loss import both_levels, two_models

CPU = torch.device("cpu")
FINE = 1 + 2**-20
both_ways = pytest.mark.parametrize("set_to_none", [False, True])


def all_weights(model):
    return distinct([model.weight, model.norm.weight])


@both_ways
@both_levels
@pytest.mark.parametrize("when", ["before backward", "after backward", "after a delayed block"])
def test_the_models_zero_grad_reaches_earlier_gradients(real_device, level, set_to_none, when):
    model, optimizer = weights(real_device, level, loss_scale=4)
    backward(model(2.0), optimizer)
    if when == "after a delayed block":
        backward(model.norm.bias.sum(), optimizer, delay_unscale=True)
        model.zero_grad(set_to_none=set_to_none)
    with amp.scale_loss(model(1.0), optimizer) as scaled:
        if when == "after backward":
            scaled.backward(retain_graph=True)
        if when != "after a delayed block":
            model.zero_grad(set_to_none=set_to_none)
        scaled.backward()
    optimizer.step()
    assert all_weights(model) == {0.0}


EVENTS = st.one_of(
    st.tuples(st.sampled_from(["block", "delayed"]), st.booleans()),
    st.tuples(st.sampled_from(["model", "norm", "optimizer"]), st.booleans()),
)


@given(
    events=st.lists(st.tuples(EVENTS, st.sampled_from([0, 1, 2])), max_size=6),
    level=st.sampled_from(["O1", "O2"]),
)
def test_any_order_of_passes_and_clearing_gives_the_plain_result(real_device, events, level):
    """A clearing comes before the last block, or in it: before its backward, or after."""

    def run(model, optimizer, block):
        owners, inside = {"model": model, "norm": model.norm, "optimizer": optimizer}, ([], [])
        for (kind, flag), place in events:
            if kind not in owners:
                with block(model(0.5) if flag else model.weight.sum(), kind == "delayed") as loss:
                    loss.backward()
            elif place:
                inside[place - 1].append((owners[kind], flag))
            else:
                owners[kind].zero_grad(set_to_none=flag)
        with block(model(0.25), False) as loss:
            for owner, flag in inside[0]:
                owner.zero_grad(set_to_none=flag)
            loss.backward()
            for owner, flag in inside[1]:
                owner.zero_grad(set_to_none=flag)
        optimizer.step()
        return [param.tolist() for param in model.parameters()]

    model, optimizer = weights(real_device, level, loss_scale=4)
    found = run(
        model, optimizer, lambda x, delay: amp.scale_loss(x, optimizer, delay_unscale=delay)
    )
    plain = Weights(CPU)
    optimizer = torch.optim.SGD(plain.parameters(), lr=1.0)
    assert found == run(plain, optimizer, lambda loss, delay: contextlib.nullcontext(loss))


@both_levels
def test_scaling_a_gradient_of_zero_discards_nothing(level):
    model, optimizer = weights(CPU, level, loss_scale=4)
    other = nn.Parameter(torch.ones(1, dtype=model.weight.dtype))
    optimizer.add_param_group({"params": [other]})
    backward(model(2.0), optimizer)
    with amp.scale_loss(model(0.0) + other.sum(), optimizer) as scaled:
        scaled.backward()
        for param in (*model.parameters(), other):
            param.grad.mul_(1)
    for param in (*model.parameters(), other):
        param.grad.mul_(1)
    optimizer.step()
    assert all_weights(model) == {-1.0}


def outside(model, optimizer):
    model(0.25).backward()


def outside_after_a_block(model, optimizer):
    backward(model(0.125), optimizer)
    model(0.125).backward()


def outside_before_a_block(model, optimizer):
    model(0.125).backward()
    backward(model(0.125), optimizer)


def between_delayed_blocks(model, optimizer):
    backward(model(0.0625), optimizer, delay_unscale=True)
    model(0.125).backward()
    backward(model(0.0625), optimizer)


def of_the_unscaled_loss(model, optimizer):
    loss = model(0.25)
    with amp.scale_loss(loss, optimizer):
        loss.backward()


@both_levels
@pytest.mark.parametrize(
    "run",
    [
        outside,
        outside_after_a_block,
        outside_before_a_block,
        between_delayed_blocks,
        of_the_unscaled_loss,
    ],
)
def test_a_backward_that_is_not_scaled_is_right_or_refused(real_device, level, run):
    model, optimizer = weights(real_device, level)
    run(model, optimizer)
    if level == "O2" or not run.__name__.startswith("outside"):
        with pytest.raises(RuntimeError, match="scale_loss"):
            optimizer.step()
        assert all_weights(model) == {1.0}
        model.zero_grad()
        backward(model(0.25), optimizer)
    optimizer.step()
    assert all_weights(model) == {0.75}


@both_levels
def test_the_scaled_loss_is_refused_after_its_block(level):
    model, optimizer = weights(CPU, level)
    with amp.scale_loss(model(0.25), optimizer) as scaled:
        pass
    with pytest.raises(RuntimeError, match="inside"):
        scaled.backward()
    assert model.weight.grad is None


@both_ways
@both_levels
def test_gradients_from_another_optimizers_block_must_be_cleared(real_device, level, set_to_none):
    (first, second), optimizers = two_models(real_device, level)
    backward(first(0.25) + second(0.25), optimizers[0])
    backward(second(0.25), optimizers[1])
    optimizers[0].step()
    with pytest.raises(RuntimeError, match="each optimizer that it reaches"):
        optimizers[1].step()
    second.zero_grad(set_to_none=set_to_none)
    backward(second(0.25), optimizers[1])
    optimizers[1].step()
    assert all_weights(first) == all_weights(second) == {0.75}


@both_levels
def test_what_needs_no_scaled_loss_still_works(level):
    model, optimizer = weights(CPU, level, loss_scale=4)
    torch.autograd.grad(model(1.0), model.weight)
    for _ in range(2):
        with amp.scale_loss(torch.zeros(()), optimizer):  # As a stage of a pipeline does.
            model(0.125).backward(torch.tensor(4.0))
    blocks = [amp.scale_loss(model(0.125), optimizer) for _ in range(2)]
    with blocks[0] as first, blocks[1] as second:
        (first + second).backward()
    optimizer.step()
    assert all_weights(model) == {0.5}


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("written", ["weight", "master"])
def test_a_write_through_data_is_kept(real_device, monkeypatch, half, steps_before, written):
    """Two optimizers, since on a GPU only the first has a wait in which to read flags."""
    monkeypatch.setattr(multi_tensor, "CHUNK", 4)
    models = [Weights(real_device, FINE) for _ in range(2)]
    for model in models:
        model.extra = nn.Parameter(torch.full((2, 3), FINE, device=real_device).t())
    optimizers = [torch.optim.SGD(model.parameters(), lr=1.0) for model in models]
    amp.initialize(models, optimizers, opt_level="O2", half_dtype=half, verbosity=0)
    masters = [list(amp.master_params(optimizer))[:2] for optimizer in optimizers]

    def step(slope):
        for optimizer in optimizers:
            optimizer.zero_grad()
        backward(models[0](slope) + models[1](slope), optimizers)
        for optimizer in optimizers:
            optimizer.step()

    for _ in range(steps_before):
        step(0.0)
    for model, own in zip(models, masters):
        for tensor in own if written == "master" else (model.weight, model.extra):
            tensor.data[0] = 7
    step(float("inf"))
    step(0.25)
    for weight, extra in masters:
        assert weight.tolist() == [6.75] + [FINE - 0.25] * 3
        assert extra.tolist() == [[6.75] * 2] + [[FINE - 0.25] * 2] * 2


def test_fp16_optimizer_keeps_a_write_through_data(real_device):
    model = Weights(real_device).half()
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), lr=1.0), verbose=False)
    model.weight.data.fill_(7)
    optimizer.backward(model(0.25))
    optimizer.step()
    assert distinct([model.weight]) == {6.75}


def test_fp16_optimizer_refuses_a_backward_that_is_not_its_own(real_device):
    model = Weights(real_device).half()
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), lr=1.0), 4.0, verbose=False)
    model(0.25).backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.backward"):
        optimizer.step()
    model.zero_grad(set_to_none=False)
    optimizer.backward(model(0.25))
    optimizer.step()
    optimizer.zero_grad()
    (model(0.25) * optimizer.loss_scale).backward()
    optimizer.update_master_grads()
    optimizer.step()
    assert all_weights(model) == {0.5}


class Writer(nn.Module):
    def forward(self, batch, log):
        batch["y"] = batch["x"] + 1
        batch["renamed"] = batch.pop("old")
        batch["inner"]["seen"] = True
        log.append(batch["x"].dtype)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
@pytest.mark.parametrize("cast_by", ["amp", "FP16Model"])
def test_a_write_to_a_container_that_was_cast_is_kept(kind, cast_by):
    need_fp16(CPU)
    x, old = torch.full((2,), FINE), torch.ones(1)
    inner, log = {"z": x}, collections.deque([x])
    batch = kind(x=x, old=old, inner=inner)
    model = amp.initialize(Writer(), opt_level="O2") if cast_by == "amp" else FP16Model(Writer())
    model(batch, log)
    assert list(batch) == ["x", "inner", "y", "renamed"] and distinct([batch["y"]]) == {2}
    assert batch["x"] is x and batch["renamed"] is old and batch["inner"] is inner
    assert inner["seen"] and inner["z"] is x and log[0] is x and log[1] == F16


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 6), reason="needs a recent torch.compile")
def test_a_compiled_model_keeps_such_a_write_too():
    model, x = amp.initialize(Writer(), opt_level="O2", verbosity=0), torch.ones(2)
    batch, log = {"x": x, "old": torch.ones(1), "inner": {}}, [torch.ones(1)]
    torch.compile(model, backend="eager", fullgraph=True)(batch, log)
    assert list(batch) == ["x", "inner", "y", "renamed"] and batch["x"] is x and log[1] == F16


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_to_a_tensor_that_was_cast_is_kept(mode):
    class Filler(nn.Module):
        def forward(self, memory):
            memory[0] = 7

    model = amp.initialize(Filler(), opt_level="O2", verbosity=0)
    with mode():
        memory = torch.full((2,), FINE)
        model(memory)
    assert memory.dtype == F32 and memory.tolist() == [7, FINE]


EDITS = {
    "clipped": lambda weight: nn.utils.clip_grad_norm_([weight], 0.01),
    "divided through data": lambda weight: weight.grad.data.div_(2),
    "replaced": lambda weight: setattr(weight, "grad", weight.grad * 3),
}


@pytest.mark.parametrize("edit", [*EDITS, "zeroed through data", "set without a block"])
def test_an_edit_that_the_masters_would_miss_is_refused(real_device, edit):
    if edit == "clipped" and real_device.type == "cpu" and compat.TORCH_VERSION < (2, 1):
        pytest.skip("this PyTorch cannot clip fp16 on the CPU")
    model, optimizer = weights(real_device, "O2", loss_scale=4)
    before = all_weights(model)
    if edit == "set without a block":
        model.weight.grad = torch.ones_like(model.weight)
    else:
        backward(model(1.0), optimizer)
        EDITS.get(edit, lambda weight: weight.grad.data.zero_())(model.weight)
    with pytest.raises(RuntimeError, match="master_params"):
        optimizer.step()
    assert all_weights(model) == before
    optimizer.zero_grad()
    backward(model(1.0), optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1e9)  # It changes nothing.
    optimizer.step()
    assert all_weights(model) != before


@pytest.mark.parametrize("edit", EDITS)
def test_fp16_optimizer_refuses_such_an_edit_until_the_masters_have_it(edit):
    weight = nn.Parameter(torch.zeros(4, dtype=BF16))
    optimizer = FP16_Optimizer(torch.optim.SGD([weight], lr=1.0), verbose=False)
    optimizer.backward(weight.sum())
    EDITS[edit](weight)
    with pytest.raises(RuntimeError, match="update_master_grads"):
        optimizer.step()
    optimizer.update_master_grads()
    optimizer.step()
    assert torch.equal(weight, -weight.grad)
