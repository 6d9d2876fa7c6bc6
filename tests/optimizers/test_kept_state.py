"""State is lost only where a call asks for it, and stays with the weight that it belongs to."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.optimizers import FusedAdam, FusedMuon, FusedNovoGrad
from tests.optimizers.oracle import (
    NAMES,
    assert_same,
    build,
    give_grads,
    make_params,
    train,
    with_masters,
)
from tests.optimizers.test_lean import weight_of
from tests.optimizers.test_surprises import model_of

BF16 = torch.bfloat16
EXACT = [{"master_weights": True}, {"remainder_bits": 16}]


def trained(name="FusedAdam", **options):
    params = make_params("cpu", BF16)
    optimizer = build(name, params, **options)
    train(optimizer, range(2))
    return params, optimizer


@pytest.mark.parametrize(
    ("name", "options"),
    [*[(name, with_masters(name, BF16)) for name in NAMES], ("FusedAdam", {"remainder_bits": 8})],
    ids=str,
)
def test_an_optimizer_without_masters_takes_those_of_a_checkpoint(name, options):
    params, source = trained(name, **options)
    target = build(name, copy.deepcopy(params))
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    train(source, [2, 3]), train(target, [2, 3])
    assert_same(
        [target.state_dict(), target.param_groups[0]["params"]], [source.state_dict(), params]
    )


@pytest.mark.parametrize("options", EXACT, ids=str)
def test_masters_are_dropped_on_request_and_not_taken_from_a_misfit(options):
    params, source = trained(**options)
    target, saved = FusedAdam(params), source.state_dict()
    with pytest.raises(ValueError, match="amsgrad"):
        target.load_state_dict(
            {**saved, "param_groups": [{**saved["param_groups"][0], "amsgrad": 1}]}
        )
    target.load_state_dict(saved, drop_masters=True)
    assert not (target.master_weights or target.remainder_bits)
    assert list(target.state[params[0]]) == ["exp_avg", "exp_avg_sq"]


@pytest.mark.parametrize("options", EXACT, ids=str)
def test_pytorch_gets_the_masters_as_fp32_weights_or_not_at_all(options):
    params, optimizer = trained(**options)
    exact = [weight_of(optimizer, param).clone() for param in params]
    with pytest.raises(ValueError, match="drop_masters=True"):
        optimizer.torch_state_dict()
    dropped = optimizer.torch_state_dict(drop_masters=True)
    assert list(dropped["state"][0]) == ["exp_avg", "exp_avg_sq", "step"]
    model_of(params).float()
    assert_same(optimizer.torch_state_dict(), dropped)
    assert_same(params, exact)


@pytest.mark.parametrize("options", EXACT, ids=str)
def test_a_model_that_is_resumed_in_fp32_gets_the_masters(options):
    params, source = trained(**options)
    wide = [param.detach().float() for param in params]
    target = FusedAdam(wide)
    target.load_state_dict(source.state_dict())
    target.step()
    assert_same(wide, [weight_of(source, param) for param in params])


@pytest.mark.parametrize(
    ("kind", "saved", "loaded"),
    [
        (FusedAdam, {"master_weights": True}, {}),
        (FusedAdam, {"remainder_bits": 8}, {"master_weights": True}),
        (FusedAdam, {"state_bits": 8}, {}),
        (FusedAdam, {}, {"state_bits": 8}),
        (FusedMuon, {"master_weights": True}, {}),
    ],
    ids=str,
)
def test_a_folder_that_is_read_in_part_raises(
    kind, saved, loaded, distributed_checkpoint, tmp_path
):
    api, dcp = distributed_checkpoint, torch.distributed.checkpoint
    model = model_of(make_params("cpu", BF16, [(64, 64), (3, 3)]))
    source, target = (kind(model.parameters(), **options) for options in (saved, loaded))
    train(source, range(2))
    model.zero_grad()
    dcp.save(api.get_optimizer_state_dict(model, source), checkpoint_id=tmp_path)
    state = api.get_optimizer_state_dict(model, target)
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    with pytest.raises(ValueError, match="must be whole"):
        api.set_optimizer_state_dict(model, target, state)


def test_a_program_may_set_a_checkpoint_s_count_back_to_0():
    """As the second phase of BERT's pretraining does."""
    params, source = trained()
    saved, target = source.state_dict(), FusedAdam(params)
    saved["param_groups"][0]["step"] = 0
    target.load_state_dict(saved)
    assert_same(target.state_dict(), saved)


@given(data=st.data())
def test_novograd_s_norms_follow_their_weights(data):
    params, expected = make_params("cpu"), make_params("cpu")
    ours, plain = (
        FusedNovoGrad([{"params": some[:2]}, {"params": some[2:]}], 0.1, betas=(0.9, 0.5))
        for some in (params, expected)
    )
    for seed in range(3):
        for some, optimizer in ((params, ours), (expected, plain)):
            give_grads(some, seed)
            optimizer.step()
        order, cut = data.draw(st.permutations(params)), data.draw(st.integers(1, 3))
        if data.draw(st.booleans()):
            ours.param_groups = [dict(group) for group in reversed(ours.param_groups)]
        ours.param_groups[0]["params"], ours.param_groups[1]["params"] = order[:cut], order[cut:]
        way = data.draw(st.sampled_from(["on", "loaded", "pickled"]))
        if way == "loaded":
            ours.load_state_dict(ours.state_dict())
        elif way == "pickled":
            params, ours = pickle.loads(pickle.dumps((params, ours)))
    assert_same(params, expected)


def test_novograd_s_norms_follow_weights_that_are_cast():
    params = [torch.ones(1, dtype=dtype) for dtype in (BF16, torch.float32, torch.float32)]
    optimizer = FusedNovoGrad(params)
    for size, param in enumerate(params, 1):
        param.grad = torch.full_like(param, size)
    optimizer.step()
    for param, dtype in zip(params, (torch.float32, torch.float32, BF16)):
        param.grad, param.data = None, param.data.to(dtype)
    optimizer.step()
    assert [norms.tolist() for norms in optimizer.param_groups[0]["exp_avg_sq"]] == [[3], [1, 2]]
