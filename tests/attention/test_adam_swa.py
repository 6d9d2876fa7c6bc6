"""FusedAdamSWA against PyTorch's Adam in fp64."""

import copy

import pytest
import torch

from apex.contrib.openfold_triton.fused_adam_swa import AdamMathType, FusedAdamSWA
from tests.support.numerics import LAYOUTS, assert_accurate, misaligned

SHAPES = [(3,), (0,), (33, 65), (), (1024,), (7, 4)]
SETTINGS = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}


def make(device, dtype=torch.bfloat16, wide=torch.float32, layout=torch.clone, **options):
    params = [layout(torch.randn(shape).to(device, wide)) for shape in SHAPES]
    copies = [layout(p.to(dtype)) for p in params]
    averages = [torch.full_like(p, float("nan")) for p in params]
    return FusedAdamSWA(params, copies, averages, 0.75, **SETTINGS, **options)


def lists(optimizer):
    groups = optimizer.param_groups, optimizer.compute_param_groups, optimizer.swa_param_groups
    return [group[0]["params"] for group in groups]


def step(optimizer, seed, layout=torch.clone, scale=None):
    torch.manual_seed(seed)
    for p in lists(optimizer)[1]:
        p.grad = layout(torch.randn(p.shape).to(p))
    optimizer.step(grad_clip_scale=scale)


def check(optimizer, layout=torch.clone):
    params, copies, averages = lists(optimizer)
    exact, means = [p.to(torch.float64, copy=True) for p in params], None
    decoupled = optimizer.adam_math_mode is AdamMathType.ApexAdamW
    peer = (torch.optim.AdamW if decoupled else torch.optim.Adam)(exact, **SETTINGS)
    for seed, scale in enumerate([None, 0.5, params[0].new_tensor([0.25]), torch.tensor(2.0)]):
        step(optimizer, seed, layout, scale)
        for p, rounded in zip(exact, copies):
            p.grad = rounded.grad.double() * float(1 if scale is None else scale)
        peer.step()
        means = [0.75 * mean + 0.25 * p for mean, p in zip(means or exact, exact)]
    for found, expected in zip([*params, *averages], [*exact, *means]):
        assert_accurate(found, expected, ulps=64)
    assert all(torch.equal(rounded, p.to(rounded)) for p, rounded in zip(params, copies))
    assert optimizer.param_groups[0]["step"] == optimizer.swa_param_groups[0]["n_averaged"] == 4


@pytest.mark.parametrize("mode", AdamMathType)
def test_each_kind_of_decay(device, mode):
    check(make(device, adam_math_mode=mode))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(device, layout):
    check(make(device, layout=layout))
    check(make(device), layout)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_copies(device, dtype):
    check(make(device, dtype))


@pytest.mark.no_launch
def test_fp64(real_device):
    check(make(real_device, wide=torch.float64))


def test_without_bias_correction(device):
    p, rounded, average = (torch.zeros(5, device=device) for _ in range(3))
    rounded.grad = torch.ones_like(p)
    FusedAdamSWA([p], [rounded], [average], 0.9, 1.0, False, (0.5, 0.9375), 0.0).step()
    assert p.tolist() == [-2] * 5


def test_resuming_even_after_a_step(device):
    optimizer, resumed = make(device), make(device)
    step(optimizer, 0), step(optimizer, 1), step(resumed, 2)
    twin = copy.deepcopy(optimizer)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for ours, theirs in zip(lists(resumed), lists(optimizer)):
        for p, saved in zip(ours, theirs):
            p.data = misaligned(saved)
    for each in (optimizer, resumed, twin):
        step(each, 3)
        torch.testing.assert_close(lists(each), lists(optimizer))
    resumed.load_state_dict({key: optimizer.state_dict()[key] for key in ("state", "param_groups")})
    assert resumed.swa_param_groups[0]["n_averaged"] == 0


def test_missing_gradients_are_skipped_and_all_are_cleared(device):
    optimizer = make(device)
    step(optimizer, 0)
    twin, (params, copies, _) = copy.deepcopy(optimizer), lists(optimizer)
    before = params[0].clone()
    copies[0].grad = None
    optimizer.step(), step(twin, 0)
    torch.testing.assert_close(params, [before, *lists(twin)[0][1:]])
    optimizer.zero_grad(set_to_none=False)
    assert not copies[2].grad.any()
    optimizer.zero_grad()
    assert all(p.grad is None for p in copies)


@pytest.mark.parametrize("handed_over", [False, True])
def test_a_tensor_that_misses_steps_keeps_its_own_count(device, handed_over):
    params, copies, exact = ([torch.ones(5, device=device) for _ in range(3)] for _ in range(3))
    averages = [torch.full_like(p, float("nan")) for p in params]
    optimizer = FusedAdamSWA(params, copies, averages, 0.5, lr=0.1)
    peer = torch.optim.Adam(exact, lr=0.1)
    for at, trained in enumerate([(0, 1), (0,), (0,), (0, 1), (0, 1, 2), (1, 2), (0, 1, 2)]):
        if handed_over and at == 3:
            optimizer = FusedAdamSWA.from_optim(copy.deepcopy(peer), params, copies, averages, 0.5)
        for index, (rounded, p) in enumerate(zip(copies, exact)):
            rounded.grad = p.grad = torch.randn_like(p) if index in trained else None
        optimizer.step(), peer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(params, exact)
    assert all(average.isfinite().all() for average in averages)


def test_two_tensors_in_one_memory_are_updated_in_turn(device):
    memory, exact = (torch.ones(3000, device=device) for _ in range(2))
    params, others = ([whole[:], whole[:], torch.ones_like(whole)] for whole in (memory, exact))
    copies, averages = ([p.clone() for p in params] for _ in range(2))
    for rounded, p in zip(copies, others):
        rounded.grad = p.grad = torch.randn_like(p)
    optimizer = FusedAdamSWA(params, copies, averages, 0.5, lr=0.1)
    optimizer.step(), torch.optim.Adam(others, lr=0.1, foreach=False).step()
    torch.testing.assert_close(params, others)
    launched = [b.copies for b in optimizer._steps[0].buckets.values() if b.suits_kernel]
    assert list(map(len, launched)) == [1]


def test_zeroing_gradients_that_are_views():
    """`DistributedDataParallel` can make them views of its buckets."""
    optimizer, bucket = make("cpu"), torch.ones(6, dtype=torch.bfloat16)
    lists(optimizer)[1][0].grad = bucket[:3]
    optimizer.zero_grad(set_to_none=False)
    assert bucket.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_taking_over_from_adam(device, kind, steps):
    p = torch.randn(9, device=device)
    adam, p.grad = kind([p], **SETTINGS), torch.randn_like(p).bfloat16().float()
    for _ in range(steps):
        adam.step()
    ours, rounded = p.clone(), p.bfloat16()
    rounded.grad = p.grad.bfloat16()
    optimizer = FusedAdamSWA.from_optim(copy.deepcopy(adam), [ours], [rounded], [p.clone()], 0.9)
    optimizer.step(), adam.step()
    torch.testing.assert_close(ours, p)


def test_bad_arguments():
    p = torch.zeros(3)
    for copies, averages in (([], [p]), ([p[:2]], [p]), ([p], [p.double()])):
        with pytest.raises(ValueError, match="must have"):
            FusedAdamSWA([p], copies, averages, 0.9)
    for option in ("amsgrad", "capturable", "master_weights"):
        with pytest.raises(NotImplementedError):
            FusedAdamSWA([p], [p], [p], 0.9, **{option: True})
    for name, bad in (("swa_decay_rate", 999), ("betas", (0.9, 1.0)), ("eps", -1.0)):
        with pytest.raises(ValueError, match=f"{name} must"):
            FusedAdamSWA([p], [p], [p], **{"swa_decay_rate": 0.9, name: bad})
