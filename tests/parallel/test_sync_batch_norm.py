import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import apex
from apex._core import compat
from apex._parallel import self_test
from apex.parallel import (
    DistributedDataParallel,
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)
from tests.amp.loops import BF16, F16, F32, need_fp16
from tests.parallel.ranks import mine
from tests.support.numerics import LAYOUTS, assert_accurate

CHANNELS = 5
OPTIONS = st.fixed_dictionaries(
    {
        "momentum": st.sampled_from([0.1, 0.7, None]),
        "affine": st.booleans(),
        "track_running_stats": st.booleans(),
        "channel_last": st.booleans(),
        "fuse_relu": st.booleans(),
    }
)
PROBLEMS = st.fixed_dictionaries(
    {
        "options": OPTIONS,
        "extent": st.lists(st.integers(1, 4), max_size=3),
        "dtypes": st.sampled_from([(F32, F32), (F16, F32), (BF16, F32), (F16, F16)]),
        "layout": st.sampled_from(sorted(LAYOUTS)),
        "residual": st.booleans(),
    }
)


def formula(layer, x, z, mean, variance):
    """On channels-last fp64 tensors."""
    y = (x - mean) / (variance + layer.eps).sqrt()
    y = y * layer.weight + layer.bias if layer.affine else y
    y = y if z is None else y + z
    return y.relu() if layer.fuse_relu else y


def check(device, sizes, options, extent, dtypes, layout, residual):
    """Two training steps and an evaluation on this rank's rows, against the joined batch."""
    torch.manual_seed(0)
    dtype, weight_dtype = dtypes
    layer = SyncBatchNorm(CHANNELS, **options).to(device, weight_dtype)
    for param in layer.parameters():
        nn.init.uniform_(param, 0.5, 1.5)
    exact = copy.deepcopy(layer).double()
    several = len(sizes) > 1
    running = [torch.zeros(CHANNELS).double().to(device), torch.ones(CHANNELS).double().to(device)]

    def ours(tensor):
        rows = mine(tensor, sizes) if several else tensor
        return rows if layer.channel_last else rows.movedim(-1, 1)

    def close(actual, expected):
        slack = 4 * torch.finfo(actual.dtype if dtype == F32 else dtype).eps + 2e-5
        scale = max([1, *expected.abs().flatten().tolist()])
        assert_accurate(actual, expected, ulps=slack * scale / torch.finfo(F32).eps)

    for step in (1, 2):
        x, z, dy = (torch.randn(3, sum(sizes), *extent, CHANNELS) * 2 + 1).to(device, dtype)
        wide = [x.double().requires_grad_(), z.double().requires_grad_() if residual else None]
        inputs = [LAYOUTS[layout](ours(t)).requires_grad_() for t in (x, z)[: 1 + residual]]
        rows = wide[0].flatten(0, -2)
        expected = formula(exact, *wide, rows.mean(0), rows.var(0, unbiased=False))
        if layer.fuse_relu:  # Rounding may put an element on either side of the kink.
            dy = dy * (expected > 0.1)
        y = layer(*inputs)
        assert y.dtype == dtype
        close(y, ours(expected))
        for net, output, grad in ((layer, y, ours(dy)), (exact, expected, dy.double())):
            net.zero_grad()
            output.backward(grad)
        for found, wanted in zip(inputs, wide):
            if found.numel():
                close(found.grad, ours(wanted.grad))
        for found, wanted in zip(layer.parameters(), exact.parameters()):
            total = found.grad.float()
            if several:
                dist.all_reduce(total)
            close(total, wanted.grad)
        momentum = layer.momentum or 1 / step
        running = [
            a.lerp(b.detach(), momentum) for a, b in zip(running, (rows.mean(0), rows.var(0)))
        ]

    if layer.track_running_stats:
        assert layer.num_batches_tracked == 2
        close(layer.running_mean, running[0])
        close(layer.running_var, running[1])
        expected = formula(exact, *wide, layer.running_mean.double(), layer.running_var.double())
    if layer.track_running_stats or not several:
        close(layer.eval()(*inputs), ours(expected))


def on_ranks(device, sizes, problem):
    check(device, sizes, **problem)


@given(problem=PROBLEMS)
def test_one_process(real_device, problem):
    need_fp16(real_device)
    check(real_device, [8], **problem)


@pytest.mark.parametrize("sizes", [[4, 4], [7, 1], [0, 8]], ids=str)
@given(problem=PROBLEMS)
def test_two_ranks_match_the_joined_batch(two_ranks, real_device, sizes, problem):
    if not compat.HAS_CPU_FP16_AUTOCAST:
        problem["dtypes"] = (F32, F32)
    two_ranks(on_ranks, real_device, sizes, problem)


def on_many_halves(device):
    """More values in a channel than fp16 can count."""
    layer = SyncBatchNorm(2, track_running_stats=False).to(device, F16)
    x = torch.randn(140000, 2, device=device).half() * 3 + 2
    expected = (x.double() - x.double().mean(0)) / x.double().std(0)
    torch.testing.assert_close(layer(mine(x)).double(), mine(expected), rtol=2e-3, atol=2e-3)


def test_fp16_with_a_large_batch(two_ranks, real_device):
    two_ranks(on_many_halves, real_device)


def convnet():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.BatchNorm2d(4, momentum=0.3), nn.Tanh())
    return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), inner, nn.Conv2d(4, 2, 1))


def on_training(device, sizes):
    exact = convnet().to(device, torch.float64)
    model = DistributedDataParallel(convert_syncbn_model(convnet().to(device)))
    for _ in range(3):
        batch = torch.randn(sum(sizes), 3, 6, 6, device=device)
        for net, x, factor in ((model, mine(batch, sizes), 2), (exact, batch.double(), 1)):
            net.zero_grad()
            (net(x).sin().sum() * factor / 100).backward()
            torch.optim.SGD(net.parameters(), lr=0.1).step()
    torch.testing.assert_close(model.module.state_dict(), exact.float().state_dict())


@pytest.mark.parametrize("sizes", [[5, 2], [3, 0]], ids=str)
def test_training_with_unequal_batches(two_ranks, real_device, sizes):
    two_ranks(on_training, real_device, sizes)


def on_groups():
    assert create_syncbn_process_group(0) is None
    with pytest.raises(AssertionError, match="divide"):
        create_syncbn_process_group(3)
    means = []
    for size in (1, 2):
        layer = SyncBatchNorm(1, momentum=1.0, process_group=create_syncbn_process_group(size))
        layer(torch.full((2, 1), 1.0 + dist.get_rank()))
        means.append(layer.running_mean.item())
    return means


def test_process_groups(two_ranks):
    assert two_ranks(on_groups) == [[1.0, 1.5], [2.0, 1.5]]


def test_bad_input():
    layer = SyncBatchNorm(4)
    for arguments, message in [
        ([torch.ones(1, 4)], "more than 1 value"),
        ([torch.ones(4)], "2 dimensions"),
        ([torch.ones(2, 3, 4)], "4 channels"),
        ([torch.ones(2, 4), torch.ones(4)], "z must"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(*arguments)
    assert layer.num_batches_tracked == 0


def test_conversion_keeps_everything():
    model = convnet().append(nn.InstanceNorm2d(2))
    old = model[1][0].requires_grad_(False).eval()
    model.again = old
    keys = list(model.state_dict())
    assert convert_syncbn_model(model, channel_last=True) is model
    new = model[1][0]
    assert type(new) is SyncBatchNorm and model.again is new and type(model[3]) is nn.InstanceNorm2d
    assert new.weight is old.weight and new.running_var is old.running_var
    assert not new.training and not new.weight.requires_grad
    assert new.momentum == 0.3 and new.channel_last and list(model.state_dict()) == keys
    assert type(convert_syncbn_model(nn.BatchNorm1d(2, affine=False))) is SyncBatchNorm
    with pytest.raises(ValueError, match="lazy"):
        convert_syncbn_model(nn.Sequential(nn.LazyBatchNorm2d()))


def test_a_subclass_keeps_its_behaviour():
    class Activated(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    class Renamed(nn.BatchNorm1d):
        pass

    model = nn.Sequential(Renamed(2), Activated(2))
    with pytest.raises(ValueError, match=r"\['Activated'\], such as 1,"):
        convert_syncbn_model(model)
    assert type(model[0]) is Renamed
    convert_syncbn_model(model, keep_local=[Activated])
    assert type(model[0]) is SyncBatchNorm and model(torch.randn(8, 2)).min() == 0


def test_apex_names(real_device):
    from apex.parallel.sync_batchnorm import SyncBatchNorm as Fallback

    assert Fallback is apex.parallel.optimized_sync_batchnorm.SyncBatchNorm is SyncBatchNorm
    assert apex.parallel.ReduceOp is dist.ReduceOp
    self_test.run(real_device)
