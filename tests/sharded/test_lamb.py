"""`DistributedFusedLAMB` in one process, which has no process group."""

import pytest
import torch
from torch import nn

from tests.sharded.training import (
    BF16,
    F16,
    Exact,
    assert_same,
    backward,
    copies,
    gradients,
    lamb,
    make_params,
    masters,
    norm_of,
    scaler_on,
    train,
)

CPU = torch.device("cpu")


def test_mlperf_loop_on_mixed_dtypes(device):
    params = [*make_params(device, F16), *make_params(device)[:1], *make_params(device, BF16)[:1]]
    optimizer, exact = lamb(params, max_grad_norm=0.5), Exact(params, trust=True)
    optimizer._lazy_init_stage1()
    for seed, overflow in enumerate([False, True, False]):
        grads, before = gradients(params, seed), copies(params)
        grads[0][0] = float("inf") if overflow else 1.0
        for accumulating in (True, False):
            optimizer.set_is_accumulation_step(accumulating)
            backward(params, grads, 32.0)
        optimizer._lazy_init_stage2()
        optimizer.set_global_scale(torch.tensor([64.0], device=device))
        optimizer.complete_reductions()
        assert optimizer.L2_grad_norm.item() == pytest.approx(64 * norm_of(grads))
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        assert optimizer._overflow_buf.tolist() == [overflow]
        assert_same(params, before) if overflow else exact.step(grads, max_norm=0.5)
    assert optimizer._step.tolist() == [2]
    exact.check(params)
    exact.check(masters(optimizer.state_dict(gather=True)))


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("calls", ["reduce", "reduce unscale", "unscale reduce", "set unscale"])
def test_a_scale_is_removed_once(calls, after):
    params, scaler = make_params(CPU), scaler_on(CPU)
    optimizer, exact = lamb(params, max_grad_norm=5.0, clip_after_ar=after), Exact(params, True)
    grads = [grad / 2 for grad in gradients(params, 0)]
    backward(params, grads, scaler.scale(torch.ones(())))
    actions = {
        "set": lambda: optimizer.set_global_scale(scaler.get_scale()),
        "reduce": optimizer.complete_reductions,
        "unscale": lambda: scaler.unscale_(optimizer),
    }
    for call in calls.split():
        actions[call]()
    scaler.step(optimizer)
    exact.step(grads, max_norm=5.0)
    exact.check(params)


def test_the_rate_is_whichever_was_written_last():
    params = make_params(CPU)
    optimizer, exact = lamb(params), Exact(params, trust=True)
    group = optimizer.param_groups[0]
    for rate, write in [
        (0.02, lambda: None),
        (0.5, lambda: setattr(optimizer, "_lr", torch.tensor([0.5]))),
        (0.5, lambda: None),
        (0.125, lambda: group.update(lr=0.125)),
        (0.5, lambda: optimizer._lr.fill_(0.5)),
    ]:
        write()
        train(optimizer, params, [0])
        for options in exact.options:
            options["lr"] = rate
        exact.step(gradients(params, 0))
        assert optimizer._lr.item() == pytest.approx(rate)
    exact.check(params)


def test_group_options_take_effect():
    params = make_params(CPU)
    optimizer = lamb(params, grad_averaging=False)
    optimizer.param_groups[0].update(weight_decay=0.0, betas=(0.5, 0.999))
    train(optimizer, params, [0, 0])
    first = optimizer.state_dict(gather=True)["state"][1]["exp_avg"]
    assert_same(first, 1.5 * gradients(params, 0)[1])


@pytest.mark.parametrize("limit", [0.0, 0.5])
def test_clipping_before_the_average(limit):
    params = make_params(CPU)
    optimizer, exact = lamb(params, max_grad_norm=limit, clip_after_ar=False), Exact(params, True)
    frozen = torch.zeros(1)
    optimizer.add_param_group({"params": [frozen]})
    frozen.grad = torch.full((1,), 100.0)
    backward(params, gradients(params, 0))
    optimizer.step()
    exact.step(gradients(params, 0), max_norm=limit)
    exact.check(params)


@pytest.mark.skipif(not hasattr(torch, "float8_e5m2"), reason="needs PyTorch 2.1")
def test_weights_pass_through_e5m2():
    params = make_params(CPU, F16)
    optimizer, exact = lamb(params, e5m2_allgather=True), Exact(params, trust=True)
    for seed in range(2):
        train(optimizer, params, [seed])
        exact.step(gradients(params, seed))
    kept = masters(optimizer.state_dict(gather=True))
    exact.check(kept)
    assert_same(copies(params), [master.to(torch.float8_e5m2).half() for master in kept])


@pytest.mark.parametrize("gather", [False, True])
def test_loads_before_its_first_stage(gather):
    params = make_params(CPU, BF16)
    optimizer, others = lamb(params), [nn.Parameter(torch.zeros_like(p)) for p in params]
    train(optimizer, params, range(2))
    resumed = lamb(others)
    resumed.load_state_dict(optimizer.state_dict(gather=gather))
    train(optimizer, params, [2])
    train(resumed, others, [2])
    assert_same(others, params)


def test_a_shard_in_another_order_is_refused():
    mixed, params = make_params(CPU), make_params(CPU)
    mixed[1].data = mixed[1].data.half()
    source, optimizer = lamb(mixed), lamb(params)
    with pytest.raises(ValueError, match="mix of dtypes"):
        optimizer.load_state_dict(source.state_dict())
    assert_same(params, make_params(CPU))
    optimizer.load_state_dict(source.state_dict(gather=True))
    assert_same(params, [param.float() for param in mixed])


def test_bad_input():
    optimizer = lamb(make_params(CPU))
    with pytest.raises(ValueError, match="must be shard 1 of 1"):
        optimizer.load_state_dict({**optimizer.state_dict(), "shard": "1 of 2"})
    with pytest.raises(ValueError, match="dwu_group_size"):
        lamb(make_params(CPU), dwu_group_size=2)
