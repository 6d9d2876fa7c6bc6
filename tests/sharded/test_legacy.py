"""The optimizers of 2019, their two wrappers, and `fused_adam_cuda`."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn

import apex
from apex.contrib import optimizers as legacy
from apex.contrib.optimizers.fused_sgd import FusedSGD
from tests.amp.loops import need_fp16
from tests.sharded.training import (
    BF16,
    F16,
    F32,
    F64,
    RULE,
    Exact,
    assert_same,
    copies,
    gradients,
    make_params,
    norm_of,
)

CPU = torch.device("cpu")
both_wrappers = pytest.mark.parametrize(
    "wrap", [legacy.FP16_Optimizer, apex.optimizers.FP16_Optimizer], ids=["listed", "flat"]
)
both_adams = pytest.mark.parametrize(
    "inner", [legacy.FusedAdam, apex.optimizers.FusedAdam], ids=["old", "today"]
)


class OldAdam(Exact):
    def __init__(self, params, inside=False):
        super().__init__(params)
        self.inside, self.counts = inside, [0] * len(self.weights)

    def step(self, grads, max_norm=None):
        norm = norm_of([grad for grad in grads if grad is not None])
        divisor = max(1, (norm + 1e-6) / max_norm) if max_norm else 1
        for at, (g, p, m, v) in enumerate(zip(grads, self.weights, self.m, self.v)):
            if g is not None:
                self.counts[at] = t = self.counts[at] + 1
                g = g.cpu().double() / divisor
                m.copy_(0.9 * m + 0.1 * g)
                v.copy_(0.999 * v + 0.001 * g * g)
                below = (v + RULE["eps"]).sqrt() if self.inside else v.sqrt() + RULE["eps"]
                rate = RULE["lr"] * math.sqrt(1 - 0.999**t) / (1 - 0.9**t)
                p -= rate * (m / below + RULE["weight_decay"] * p)


def loss_with(params, grads):
    return sum((p.float() * g.float()).sum() for p, g in zip(params, grads) if g is not None)


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("norms_given", [False, True])
def test_old_adam(device, dtype, norms_given):
    params, outputs = make_params(device), copies(make_params(device, dtype))
    optimizer = legacy.FusedAdam(params, max_grad_norm=2.0, use_mt=True, **RULE)
    exact = OldAdam(params)
    for seed in range(2):
        grads = gradients(outputs, seed)
        scaled = [grad * 8 for grad in grads]
        if seed == 0:  # The last parameter falls one step behind.
            grads[2] = scaled[2] = None
        norms = [norm_of(grad for grad in scaled if grad is not None)] if norms_given else None
        optimizer.step(grads=scaled, output_params=iter(outputs), scale=8.0, grad_norms=norms)
        exact.step(grads, max_norm=2.0)
    exact.check(params)
    assert_same(outputs, [param.detach().to(dtype) for param in params])
    assert [optimizer.state[param]["step"] for param in params] == [2, 2, 1]


@pytest.mark.parametrize("dtype", [F32, F64])
def test_eps_inside_the_root_survives_a_copy(dtype):
    optimizer = legacy.FusedAdam(make_params(CPU, dtype), eps_inside_sqrt=True, **RULE)
    optimizer = copy.deepcopy(optimizer)
    params = optimizer.param_groups[0]["params"]
    optimizer.param_groups[0]["max_grad_norm"], exact = 1.0, OldAdam(params, inside=True)
    loss_with(params, gradients(params, 0)).backward()
    optimizer.step()
    exact.step(gradients(params, 0), max_norm=1.0)
    exact.check(params)


def test_state_of_16_bit_parameters_loads_whole():
    params = make_params(CPU, BF16)
    optimizer, resumed = legacy.FusedAdam(params), legacy.FusedAdam(params)
    optimizer.step(grads=gradients(params, 0))
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])


DAMAGE = {
    "must be a tensor of shape": lambda saved: saved["state"][2].update(exp_avg=torch.ones(3)),
    "exp_avg_sq": lambda saved: saved["state"][2].pop("exp_avg_sq"),
    "keys that its groups list": lambda saved: saved["state"].update({"0": saved["state"].pop(0)}),
    "must have groups of": lambda saved: saved["param_groups"][0]["params"].pop(),
    "amsgrad": lambda saved: saved["param_groups"][0].update(amsgrad=True),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_changes_nothing(message):
    params = make_params(CPU)
    source, optimizer = legacy.FusedAdam(params, lr=0.5), legacy.FusedAdam(params, lr=0.25)
    source.step(grads=gradients(params, 0))
    saved = source.state_dict()
    DAMAGE[message](saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.25


def test_options_that_a_checkpoint_lacks_stay():
    params = make_params(CPU)
    optimizer, exact = legacy.FusedAdam(params, max_grad_norm=1.0), OldAdam(params)
    optimizer.load_state_dict(torch.optim.AdamW(params, **RULE).state_dict())
    optimizer.step(grads=gradients(params, 0))
    exact.step(gradients(params, 0), max_norm=1.0)
    exact.check(params)


@both_adams
def test_a_group_can_turn_clipping_off(inner):
    params = make_params(CPU)
    adam = inner([{"params": params, "max_grad_norm": 0}], max_grad_norm=1.0, **RULE)
    optimizer, exact = legacy.FP16_Optimizer(adam), OldAdam(params)
    optimizer.backward(loss_with(params, gradients(params, 0)))
    optimizer.step()
    exact.step(gradients(params, 0))
    exact.check(params)


@both_wrappers
def test_state_from_before_wrapping_is_dropped_only_on_request(wrap):
    params = make_params(CPU)
    adam = legacy.FusedAdam(params)
    adam.step(grads=gradients(params, 0))
    with pytest.raises(ValueError, match="must have no state"):
        wrap(adam)
    assert adam.param_groups[0]["params"][0] is params[0] and len(adam.state) == 3
    adam.state.clear()
    assert wrap(adam).state_dict()["optimizer_state_dict"]["state"] == {}


@both_wrappers
def test_weights_that_are_loaded_after_wrapping_stay(wrap):
    params = make_params(CPU, torch.bfloat16)
    optimizer = wrap(legacy.FusedAdam(params, lr=0.0))
    with torch.no_grad():
        params[1].fill_(7)
    optimizer.backward(loss_with(params, gradients(params, 0)))
    optimizer.step()
    assert (params[1] == 7).all()
    params[1].data.fill_(5)
    optimizer.step()
    assert (params[1] == 5).all()
    for master in optimizer.param_groups[0]["params"]:
        master.data.fill_(3)
    optimizer.step()
    assert (params[1] == 3).all()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_gets_one_update():
    params = make_params(CPU)
    exact, grads = OldAdam(params), gradients(params, 0)
    legacy.FusedAdam([*params, params[0]], **RULE).step(grads=[*grads, grads[0]])
    exact.step(grads)
    exact.check(params)


def test_momentum_that_is_switched_on_later_starts_undampened():
    params, expected = make_params(CPU), make_params(CPU)
    ours, theirs = FusedSGD(params, 0.1, dampening=0.5), torch.optim.SGD(expected, 0.1, 0, 0.5)
    for seed, momentum in enumerate((0, 0, 0.9, 0.9, 0, 0.9)):
        ours.param_groups[0]["momentum"] = theirs.param_groups[0]["momentum"] = momentum
        for param, grad in zip(expected, gradients(params, seed)):
            param.grad = grad
        ours.step(grads=gradients(params, seed), output_params=copies(params)), theirs.step()
    torch.testing.assert_close(params, expected)


def test_lists_that_do_not_fit_change_nothing():
    params = make_params(CPU)
    optimizer, grads = legacy.FusedAdam([{"params": [p]} for p in params]), gradients(params, 0)
    with pytest.raises(ValueError, match="a list for each group"):
        optimizer.step(grads=grads)
    with pytest.raises(RuntimeError, match="elements"):
        optimizer.step(grads=[[grads[0]], [grads[1]], [grads[0]]])
    assert not optimizer.state
    assert_same(params, make_params(CPU))


@both_wrappers
@both_adams
def test_wrapper_on_mixed_dtypes_and_absent_gradients(real_device, wrap, inner, capsys):
    params = [*make_params(real_device, F16), *make_params(real_device)[:1]]
    alone = make_params(real_device, BF16)[:1]
    groups = [{"params": params}, {"params": []}, {"params": alone}]
    exact, exact_alone = OldAdam(params), OldAdam(alone)
    optimizer = wrap(inner(groups, max_grad_norm=2.0, **RULE), static_loss_scale=8.0)
    for seed in range(3):
        grads, own = gradients(params, seed), gradients(alone, seed)
        optimizer.zero_grad()
        optimizer.backward(loss_with(params[1:] + alone, grads[1:] + own))
        assert optimizer.step() is None
        absent = None if wrap is legacy.FP16_Optimizer else grads[0] * 0
        exact.step([absent, *grads[1:]], max_norm=2.0)
        exact_alone.step(own, max_norm=2.0)
    exact.check(params)
    exact_alone.check(alone)
    assert capsys.readouterr().out == ""


@both_wrappers
def test_dynamic_scale(wrap, capsys):
    params = make_params(CPU, BF16)
    arguments = {"init_scale": 16, "scale_factor": 4, "scale_window": 2}
    optimizer, scales = wrap(legacy.FusedAdam(params), 1.0, True, arguments), []
    for slope in (1.0, 1.0, math.inf, math.nan, math.inf, math.inf, 1.0, 1.0):
        before = copies(params)
        optimizer.zero_grad(set_grads_to_None=False)
        optimizer.backward(params[1].float().sum() * slope)
        optimizer.step()
        scales.append(optimizer.cur_scale)
        assert torch.equal(params[1], before[1]) != math.isfinite(slope)
    assert scales == [16, 64, 16, 4, 1, 1, 1, 4]
    assert (optimizer.cur_iter, optimizer.last_overflow_iter) == (8, 5)
    assert capsys.readouterr().out.count("Gradient overflow") == 4
    assert not hasattr(optimizer, "update_master_grads")


@both_wrappers
@both_adams
def test_wrapper_resumes(wrap, inner):
    def run(params, seeds, saved=None):
        adam = inner(params, max_grad_norm=1.0, **RULE)
        scheduler = torch.optim.lr_scheduler.ConstantLR(adam, 1.0)
        optimizer = wrap(adam, dynamic_loss_scale=True, dynamic_loss_args={"scale_window": 3})
        if saved is not None:
            optimizer.load_state_dict(saved)
        for seed in seeds:
            optimizer.zero_grad()
            optimizer.backward(loss_with(params, gradients(params, seed)))
            optimizer.step()
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                scheduler.step()
        return optimizer

    whole, halves = make_params(CPU, BF16), make_params(CPU, BF16)
    saved = run(halves, range(2)).state_dict()
    assert run(halves, range(2, 4), saved).cur_scale == run(whole, range(4)).cur_scale == 2**17
    assert_same(halves, whole)
    assert ("fp32_groups" if wrap is legacy.FP16_Optimizer else "fp32_groups_flat") in saved
    with pytest.raises(ValueError, match="must have the shapes"):
        run(halves[1:], (), saved)


def test_flat_wrapper_makes_parameters_views():
    params = make_params(CPU, F16)
    optimizer = apex.optimizers.FP16_Optimizer(apex.optimizers.FusedAdam(params))
    optimizer.fp16_groups_flat[0].fill_(3.0)
    assert all(param.float().unique().tolist() == [3.0] for param in params)
    assert optimizer.param_groups[0]["params"][0] is optimizer.fp32_groups_flat[0]


def test_wrapper_calls_a_foreign_step_with_four_keywords():
    class Own(torch.optim.SGD):
        def step(self, **keywords):
            self.got = keywords

    class Usual(torch.optim.SGD):
        def step(self, closure=None):
            pass

    params = make_params(CPU)[2:]
    optimizer = legacy.FP16_Optimizer(Own(params, lr=1.0), static_loss_scale=4.0)
    optimizer.backward(params[0].sum())
    optimizer.step()
    expected = {"grads": [[params[0].grad]], "output_params": [params], "grad_norms": [4.0]}
    assert optimizer.optimizer.got == {**expected, "scale": 4.0}
    with pytest.raises(TypeError, match="fp16_utils"):
        legacy.FP16_Optimizer(Usual(params, lr=1.0))


def test_old_sgd(device):
    params, options = make_params(device, F16), {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}
    exact = Exact(params)
    peer = torch.optim.SGD(exact.weights, **options)
    optimizer = legacy.FP16_Optimizer(FusedSGD(params, **options), static_loss_scale=8.0)
    for seed in range(2):
        for param, weight, grad in zip(params, exact.weights, gradients(params, seed)):
            param.grad, weight.grad = grad * 8, grad.cpu().double()
        optimizer.step()
        peer.step()
    exact.check(params)
    with pytest.raises(RuntimeError, match="needs grads"):
        optimizer.optimizer.step()


def test_old_lamb():
    params = make_params(CPU)
    optimizer, exact = legacy.FusedLAMB(params, **RULE), Exact(params, trust=True)
    loss_with(params, gradients(params, 0)).backward()
    optimizer.step()
    exact.step(gradients(params, 0), max_norm=1.0)
    exact.check(params)


@pytest.mark.parametrize("form", ["no copy", "copy", "itself", "lists"])
def test_fused_adam_cuda(device, form):
    module = pytest.importorskip("fused_adam_cuda")
    (p,) = copies(make_params(device)[1:2])
    m, v, exact = torch.zeros_like(p), torch.zeros_like(p), OldAdam([p])
    out = {"no copy": torch.empty(0), "itself": p}.get(form, p.half())
    for step in (1, 2):
        (g,) = gradients([p], step)
        numbers = (RULE["lr"], 0.9, 0.999, RULE["eps"], 4.0, step, 1, 1, RULE["weight_decay"])
        if form == "lists":
            module.adam_mt(2048, None, [[p], [m], [v], [g * 4], [out]], *numbers)
        else:
            module.adam(p, out, m, v, g.half() * 4, *numbers)
        exact.step([g])
    exact.check([p])
    exact.check([out] if out.numel() else [])
    with pytest.raises(RuntimeError, match="elements"):
        module.adam(p, out, m[:1], v, g, *numbers)


@both_wrappers
def test_a_bert_loop_of_2019_converges_in_fp16(real_device, wrap):
    """Learns to fill in a masked token of a counting sequence, after a run of overflows."""
    need_fp16(real_device)
    model = nn.ModuleDict(
        {
            "tokens": nn.Embedding(9, 16),
            "positions": nn.Embedding(4, 16),
            "encoder": nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True),
            "head": nn.Linear(16, 8),
        }
    ).to(real_device, F16)
    decayed = [{"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.01}]
    groups = [*decayed, {"params": [p for p in model.parameters() if p.dim() == 1]}]
    optimizer = apex.optimizers.FusedAdam(groups, bias_correction=False, max_grad_norm=1.0)
    optimizer = wrap(optimizer, dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 2**22})
    labels = (torch.arange(8)[:, None] + torch.arange(4)).to(real_device) % 8
    losses = []
    for step in range(150):
        masked = labels.index_fill(1, labels.new_tensor([step % 4]), 8)
        hidden = model["encoder"](model["tokens"](masked) + model["positions"].weight)
        logits = model["head"](hidden[:, step % 4]).float()
        losses.append(nn.functional.cross_entropy(logits, labels[:, step % 4]))
        optimizer.backward(losses[-1])
        for group in optimizer.param_groups:
            group["lr"] = 4e-3 * min(step / 15, (150 - step) / 135)
        optimizer.step()
        optimizer.zero_grad()
    assert losses[0] > 1.5 and max(losses[-4:]) < 0.1
    assert optimizer.cur_scale < 2**22
