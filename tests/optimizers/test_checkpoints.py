"""Saving, resuming, and exchanging checkpoints with `torch.optim`."""

import copy
import io

import pytest
import torch

from apex import optimizers
from apex._core import compat
from apex.optimizers import FusedAdam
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

RESUMED = [
    *[(name, torch.float32, {}) for name in NAMES],
    *[(name, torch.bfloat16, {}) for name in NAMES],
    ("FusedAdam", torch.float16, {"master_weights": True, "capturable": True}),
    ("FusedAdam", torch.bfloat16, {"master_weights": True}),
    ("FusedAdam", torch.bfloat16, {"stochastic_rounding": True}),
    ("FusedSGD", torch.bfloat16, {"stochastic_rounding": True}),
    ("FusedMixedPrecisionLamb", torch.bfloat16, {"reduced_precision_dtype": torch.bfloat16}),
]


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    plain = {"weights_only": True} if compat.TORCH_VERSION >= (2, 0) else {}
    return torch.load(file, map_location="cpu", **plain)


def grouped(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.05}]


@pytest.mark.parametrize("saved_after", [0, 2])
@pytest.mark.parametrize(("name", "dtype", "options"), RESUMED, ids=str)
def test_resume_is_bit_exact(name, dtype, options, saved_after, device):
    params = make_params(device, dtype)
    original = build(name, grouped(params), **options)
    train(original, range(saved_after))
    weights, checkpoint = through_a_file([params, original.state_dict()])

    again = [torch.zeros_like(param) for param in params]
    resumed = build(name, grouped(again), lr=1.0, **options)
    resumed.load_state_dict(checkpoint)
    for param, weight in zip(again, weights):
        param.copy_(weight.detach())
    for optimizer in (original, resumed):
        train(optimizer, [2, 3])
    assert_same(again, params)
    assert_same(resumed.state_dict()["state"], original.state_dict()["state"])
    for key in ("lr", "step"):
        value = resumed.param_groups[0].get(key)
        assert not torch.is_tensor(value) or value.device == device


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_continues_pytorch_s_run_and_hands_it_back(kind, capturable, device):
    expected, params = make_params(device), make_params(device)
    train(kind(grouped(expected), lr=0.01, weight_decay=0.1), range(6))

    first = kind(grouped(params), lr=0.01, weight_decay=0.1)
    train(first, range(2))
    ours = FusedAdam(grouped(params), adam_w_mode=kind is torch.optim.AdamW, capturable=capturable)
    ours.load_state_dict(through_a_file(first.state_dict()))
    train(ours, range(2, 4))
    assert ours.state[params[0]].keys() == {"exp_avg", "exp_avg_sq"}
    assert ours.param_groups[0].keys() == {*ours.defaults, "params", "step"} - {"differentiable"}
    last = kind(grouped(params))
    last.load_state_dict(through_a_file(ours.torch_state_dict()))
    train(last, range(4, 6))
    torch.testing.assert_close(params, expected)


def test_sgd_continues_pytorch_s_run(device):
    expected, params = make_params(device), make_params(device)
    train(torch.optim.SGD(expected, lr=0.1, momentum=0.9, dampening=0.5), range(4))
    first = torch.optim.SGD(params, lr=0.1, momentum=0.9, dampening=0.5)
    train(first, range(2))
    ours = build("FusedSGD", params)
    ours.load_state_dict(first.state_dict())
    train(ours, range(2, 4))
    torch.testing.assert_close(params, expected)


def test_no_bias_correction_cannot_be_handed_to_pytorch():
    with pytest.raises(ValueError, match="bias_correction"):
        FusedAdam(make_params("cpu"), bias_correction=False).torch_state_dict()


@pytest.mark.parametrize(("saved", "loaded"), [(True, False), (False, True)])
def test_the_step_takes_the_form_of_its_optimizer(saved, loaded):
    params = make_params("cpu")
    source, target = (FusedAdam(params, capturable=mode) for mode in (saved, loaded))
    train(source, [0])
    target.load_state_dict(source.state_dict())
    step = target.param_groups[0]["step"]
    assert step == 1 and type(step) is (torch.Tensor if loaded else int)


def test_state_is_laid_out_as_its_parameter():
    (param,) = make_params("cpu", shapes=[(2, 3, 4, 5)])
    optimizer = FusedAdam([param])
    train(optimizer, [0])
    saved = copy.deepcopy(optimizer.state_dict())
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    optimizer.load_state_dict(saved)
    assert optimizer.state[param]["exp_avg"].stride() == param.stride()
    assert_same(optimizer.state_dict()["state"], saved["state"])


def test_lamb_obeys_a_restored_limit(device):
    params = make_params(device)
    optimizer = build("FusedLAMB", params)
    optimizer.load_state_dict(build("FusedLAMB", params, max_grad_norm=20.0).state_dict())
    assert optimizer.param_groups[0]["max_grad_norm"] == 20
    give_grads(params, 0)
    checked_step(Oracle(optimizer))


def test_mixed_precision_lamb_shares_nothing_with_a_checkpoint():
    name, params = "FusedMixedPrecisionLamb", make_params("cpu", torch.bfloat16)
    source, target = (build(name, params, **with_masters(name, torch.bfloat16)) for _ in range(2))
    train(source, [0])
    before = copy.deepcopy(source.state_dict())
    target.load_state_dict(source.state_dict())
    train(target, [1])
    assert_same(source.state_dict(), before)


MISFITS = {
    "'state' and 'param_groups'": lambda saved: saved.pop("state"),
    r"groups of \[2, 2\] parameters": lambda saved: saved["param_groups"].pop(),
    r"got \[2, 1\]": lambda saved: saved["param_groups"][1]["params"].pop(),
    r"state\[3\]\['exp_avg'\].*shape": lambda saved: saved["state"][3]["exp_avg"].transpose_(0, 1),
    "floating-point tensor": lambda saved: saved["state"][3].update(exp_avg=0.0),
    "another optimizer's": lambda saved: saved["state"][3].pop("exp_avg_sq"),
    "amsgrad=True": lambda saved: saved["param_groups"][1].update(amsgrad=True),
    "maximize=True": lambda saved: saved["param_groups"][1].update(maximize=True),
    "adam_w_mode=False": lambda saved: saved["param_groups"][1].update(
        decoupled_weight_decay=False
    ),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_checkpoint_that_does_not_fit_changes_nothing(message):
    optimizer = build("FusedAdam", grouped(make_params("cpu")))
    train(optimizer, [0])
    saved = copy.deepcopy(optimizer.state_dict())
    train(optimizer, [1])
    before = copy.deepcopy(optimizer.state_dict())
    MISFITS[message](saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize("source", NAMES)
@pytest.mark.parametrize("target", NAMES)
def test_another_rule_s_checkpoint_is_refused(source, target):
    params = make_params("cpu")
    theirs, ours = build(source, params), build(target, params)
    train(theirs, [0])
    if source == target or {source, target} <= set(NAMES[:3]):  # These keep the same moments.
        ours.load_state_dict(theirs.state_dict())
        assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])
    else:
        with pytest.raises(ValueError, match="must"):
            ours.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(
    ("theirs", "ours"), [(torch.optim.SGD, "FusedAdam"), (torch.optim.Adam, "FusedSGD")]
)
def test_another_rule_is_refused_even_without_state(theirs, ours):
    params = [torch.ones(3, requires_grad=True)]
    optimizer = getattr(optimizers, ours)(params, lr=0.001)
    with pytest.raises(ValueError, match="another optimizer's"):
        optimizer.load_state_dict(theirs(params, lr=0.5).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.001


@pytest.mark.parametrize("order", [1, -1])
def test_novograd_resumes_on_a_model_that_was_cast(order):
    def stepped(dtype, checkpoint=None):
        params = [torch.ones(4, dtype=dtype, requires_grad=True) for _ in range(2)]
        optimizer = optimizers.FusedNovoGrad(params, betas=(0.9, 0.5))
        if checkpoint:
            optimizer.load_state_dict(checkpoint)
        for size, param in enumerate(params, 1):
            param.grad = torch.full_like(param, size * (7 if checkpoint else 1))
        optimizer.step()
        return optimizer

    before, after = [torch.float32, torch.bfloat16][::order]
    norms = stepped(after, stepped(before).state_dict()).param_groups[0]["exp_avg_sq"]
    assert norms[after is torch.float32].tolist() == pytest.approx([10, 20])
