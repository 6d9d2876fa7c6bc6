"""A weight that misses steps of its group gets the bias correction of its own count."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.optimizers import FusedAdam, FusedMuon
from tests.optimizers.checking import checked_step
from tests.optimizers.oracle import Oracle, assert_same, build, give_grads, make_params
from tests.optimizers.test_checkpoints import through_a_file
from tests.optimizers.test_surprises import COUNTING, model_of

SHAPES = [(5,), (3, 7), (2,)]
# Which parameters have a gradient in each step.
PATTERN = [(), (0,), (0, 1), (0,), (), (0, 1, 2), (1, 2), (0, 1, 2)]
ADAMWS = {
    "plain": lambda params: FusedAdam(params, 0.01, weight_decay=0.01),
    "capturable": lambda params: FusedAdam(params, 0.01, weight_decay=0.01, capturable=True),
    "muon": lambda params: FusedMuon([{"params": params, "use_muon": False}], 0.01, 0.01),
}


def give_some(params, trained, seed):
    give_grads(params, seed)
    for at, param in enumerate(params):
        param.grad = param.grad if at in trained else None


def run(optimizer, pattern, start=0):
    for seed, trained in enumerate(pattern, start):
        give_some(optimizer.param_groups[0]["params"], trained, seed)
        optimizer.step()
    return optimizer.param_groups[0]["params"]


def by_pytorch(pattern):
    return run(torch.optim.AdamW(make_params("cpu", torch.float64, SHAPES), 0.01), pattern)


def assert_close(params, expected):
    found = [param.detach().cpu().double() for param in params]
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize("kind", ADAMWS)
def test_a_head_that_is_first_trained_at_step_30(kind, device):
    pattern = [(0,)] * 29 + [(0, 1)] * 5
    optimizer = ADAMWS[kind](make_params(device, shapes=SHAPES))
    assert_close(run(optimizer, pattern), by_pytorch(pattern))
    assert optimizer.param_groups[0]["step"] == 34


@pytest.mark.parametrize("name", COUNTING)
def test_every_rule_with_bias_correction(name, device):
    params = make_params(device, shapes=SHAPES)
    oracle = Oracle(build(name, params))
    for seed, trained in enumerate(PATTERN):
        give_some(params, trained, seed)
        checked_step(oracle)


@given(
    kind=st.sampled_from(list(ADAMWS)),
    pattern=st.lists(st.sets(st.integers(0, 2)), min_size=1, max_size=6),
    stop=st.integers(0, 6),
    pickled=st.booleans(),
)
def test_any_pattern_resumed_anywhere(kind, pattern, stop, pickled):
    optimizer = ADAMWS[kind](make_params("cpu", shapes=SHAPES))
    params = run(optimizer, pattern[:stop])
    if pickled:
        optimizer = pickle.loads(pickle.dumps(optimizer))
    else:
        saved, optimizer = through_a_file(optimizer.state_dict()), ADAMWS[kind](params)
        assert all(state.keys() == {"exp_avg", "exp_avg_sq"} for state in saved["state"].values())
        optimizer.load_state_dict(saved)
    assert_close(run(optimizer, pattern[stop:], stop), by_pytorch(pattern))


def test_counts_go_to_pytorch_and_come_back():
    params = make_params("cpu", shapes=SHAPES)
    theirs, ours = torch.optim.AdamW(params, 0.01), ADAMWS["plain"](params)
    run(theirs, PATTERN[:4])
    ours.load_state_dict(theirs.state_dict())
    run(ours, PATTERN[4:7], 4)
    theirs.load_state_dict(ours.torch_state_dict())
    assert_close(run(theirs, PATTERN[7:], 7), by_pytorch(PATTERN))


@pytest.mark.parametrize("flat", [False, True])
def test_counts_survive_a_distributed_checkpoint(flat, distributed_checkpoint, tmp_path):
    api, dcp = distributed_checkpoint, torch.distributed.checkpoint
    model = model_of(make_params("cpu", shapes=SHAPES))
    source, target = (ADAMWS["plain"](model.parameters()) for _ in range(2))
    run(source, PATTERN[:7])
    model.zero_grad()
    options = {"options": api.StateDictOptions(flatten_optimizer_state_dict=flat)}
    dcp.save(api.get_optimizer_state_dict(model, source, **options), checkpoint_id=tmp_path)
    state = api.get_optimizer_state_dict(model, target, **options)
    dcp.load(state, checkpoint_id=tmp_path)
    api.set_optimizer_state_dict(model, target, state, **options)
    assert_close(run(target, PATTERN[7:], 7), by_pytorch(PATTERN))


def test_a_step_that_is_skipped_on_the_device_is_not_missed(device):
    optimizer = ADAMWS["capturable"](make_params(device, shapes=SHAPES))
    for seed, trained in enumerate(PATTERN):
        optimizer.found_inf = torch.ones(1, device=device)
        run(optimizer, [(0, 2)])
        optimizer.found_inf = None
        params = run(optimizer, [trained], seed)
    assert_close(params, by_pytorch(PATTERN))


def test_a_parameter_whose_state_is_deleted_starts_afresh():
    params, expected = (make_params("cpu", shapes=SHAPES) for _ in range(2))
    for optimizer in (ADAMWS["plain"](params), torch.optim.AdamW(expected, 0.01)):
        del optimizer.state[run(optimizer, PATTERN)[1]]
        run(optimizer, PATTERN[-2:])
    torch.testing.assert_close(params, expected)


def test_a_count_that_is_set_back_holds_for_all():
    optimizer = ADAMWS["plain"](make_params("cpu", shapes=SHAPES))
    run(optimizer, PATTERN)
    optimizer.param_groups[0]["step"] = 0
    run(optimizer, PATTERN[-1:] * 2)
    assert [int(state["step"]) for state in optimizer.torch_state_dict()["state"].values()] == [
        2
    ] * 3


def test_graphs_that_train_different_parameters(cuda):
    params, expected = (make_params(cuda, shapes=SHAPES) for _ in range(2))
    optimizer, plain = ADAMWS["capturable"](params), ADAMWS["plain"](expected)
    sets, graphs, kept = [(0, 1, 2), (0,)], [], []
    for trained in sets:
        run(optimizer, [trained]), run(plain, [trained])
    for trained in sets:
        give_some(params, trained, 0)
        kept.append([param.grad for param in params])
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            optimizer.step()
    for at in (1, 1, 0, 1, 0):
        graphs[at].replay(), run(plain, [sets[at]])
    torch.testing.assert_close(params, expected)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(RuntimeError, match="before you capture"):
        run(optimizer, [(0, 1)])
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize("kind", ["plain", "capturable"])
def test_a_weight_that_moves_to_a_new_group_keeps_its_count(kind):
    params, expected = (make_params("cpu", torch.float32, SHAPES) for _ in range(2))
    ours, theirs = ADAMWS[kind](params), torch.optim.AdamW(expected, 0.01)
    for seed, trained in enumerate(PATTERN):
        for some, optimizer in ((params, ours), (expected, theirs)):
            if seed == 6:
                optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop(1)]})
            give_some(some, trained, seed)
            optimizer.step()
    torch.testing.assert_close(params, expected)
    ours.param_groups[1]["step"] += 1
    with pytest.raises(ValueError, match="must have the 'step'"):
        ours.add_param_group({"params": [ours.param_groups[0]["params"].pop()]})
