"""Master weights and stochastic rounding."""

import pytest
import torch

from apex._optimizers.rounding import round_stochastically
from apex.optimizers import FusedAdam, FusedSGD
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

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, BF16) for name in NAMES] + [("FusedAdam", torch.float16)], ids=str
)
def test_masters_follow_fp64_beside_fp32_parameters_and_an_idle_group(name, dtype, device):
    params, idle = make_params(device, dtype)[:3] + make_params(device)[3:], make_params(device)
    optimizer = build(name, [{"params": params}, {"params": idle}], **with_masters(name, dtype))
    oracle = Oracle(optimizer)
    for seed in range(3):
        give_grads(params, seed)
        checked_step(oracle)
    saved = optimizer.state_dict()["state"]
    assert [at for at in saved if "master_param" in saved[at]] == [0, 1, 2]


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("name", ["FusedAdam", "FusedMixedPrecisionLamb"])
def test_masters_follow_a_model_that_is_loaded_later(name, steps, device):
    params = make_params(device, BF16)
    optimizer = build(name, params, **with_masters(name, BF16))
    attribute = "param_groups_master" if name == "FusedAdam" else "param_groups_full_precision"
    train(optimizer, range(steps))
    masters = getattr(optimizer, attribute)[0]["params"]
    kept = masters[0].clone()
    params[1].data.fill_(3)
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, [5])
    assert (params[1] == 3).all() and (masters[1] == 3).all()
    assert optimizer.state[params[1]]["master_param"] is masters[1]
    assert_same(masters[0], kept)


def test_no_masters_are_listed_when_they_are_off():
    assert FusedAdam(make_params("cpu", BF16)).param_groups_master == [{"params": [None] * 4}]


def test_capturable_adam_keeps_a_second_moment_that_fp16_cannot(device):
    params = make_params(device, torch.float16)
    give_grads(params, 0, 1e-4)
    checked_step(Oracle(build("FusedAdam", params, capturable=True)))


def descend(device, start, step, steps=1, size=2**13, groups=1):
    params = [torch.full((size,), start, dtype=BF16, device=device) for _ in range(2 * groups)]
    pairs = [{"params": params[at : at + 2]} for at in range(0, len(params), 2)]
    optimizer = FusedSGD(pairs, lr=step, stochastic_rounding=True)
    for param in params:
        param.grad = torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    return torch.stack(params).double().cpu()


@pytest.mark.parametrize("start", [1.5, -1.5])
@pytest.mark.parametrize("fraction", [1 / 64, 0.3, 0.5, 0.9])
def test_rounding_picks_a_neighbour_without_bias(start, fraction, device):
    ulp = 2.0**-7
    moves = (start - descend(device, start, fraction * ulp)) / ulp
    assert set(moves.unique().tolist()) == {0, 1}
    deviation = (fraction * (1 - fraction) / moves.numel()) ** 0.5
    assert abs(moves.mean() - fraction) < 4 * deviation


def test_noise_is_independent_between_steps_tensors_and_groups(device):
    moves = (1.5 - descend(device, 1.5, 2.0**-8, steps=8, groups=2)) * 2**7
    assert moves.mean().item() == pytest.approx(4, abs=0.05)
    assert moves.var().item() == pytest.approx(2, abs=0.1)  # Binomial(8, 1/2).
    correlations = torch.cat([moves, moves[:1].roll(1)]).corrcoef() - torch.eye(5)
    assert correlations.abs().max() < 0.05


def test_replicas_round_alike_whatever_their_generators_and_devices(device):
    results = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        results.append(descend(device, 1.5, 2.0**-9))
    assert_same(results[0], results[1])
    exact = torch.full((2**13,), 1.5 - 2.0**-9)
    assert_same(results[0][1], round_stochastically(exact, 0, 1, 1, 0).double())


def test_every_bf16_value_survives_rounding(device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(BF16)
    values = values[values.isfinite() | values.isnan()]
    param = values.to(device, copy=True)
    param.grad = torch.zeros_like(param)
    FusedSGD([param], lr=0.1, stochastic_rounding=True).step()
    assert_same(param, values)


def test_small_adam_steps_add_up_only_with_rounding(device):
    means = []
    for stochastic in (False, True):
        param = torch.full((4096,), 1.5, dtype=BF16, device=device)
        param.grad = torch.ones_like(param)
        optimizer = FusedAdam([param], lr=1e-3, stochastic_rounding=stochastic)
        for _ in range(20):
            optimizer.step()
        means.append(param.double().mean().item())
    assert means == pytest.approx([1.5, 1.48], abs=1e-3)
