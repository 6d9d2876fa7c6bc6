"""Each `on_...` function runs on every rank, and compares it with one process in fp64."""

import contextlib
import copy
import io
import math
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex._core import compat
from apex.parallel import DistributedDataParallel, Reducer
from apex.parallel.distributed import flat_dist_call, flatten, unflatten
from tests.amp.loops import BF16, F16, F32, Weights, backward, distinct, need_fp16
from tests.parallel.ranks import assert_same_on_all_ranks, mine

CPU = torch.device("cpu")
both_modes = pytest.mark.parametrize("delay", [False, True], ids=["overlapped", "delayed"])


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.spare = (nn.Linear(6, 6) for _ in range(3))
        self.register_buffer("origin", torch.tensor(float(seed)))

    def forward(self, x, spare=False, checkpoints=0):
        x = self.first(x).tanh()
        for _ in range(checkpoints):
            x = checkpoint(self.second, x, use_reentrant=True)
        x = x if checkpoints else self.second(x)
        return self.spare(x) if spare else x


def setting(device, **options):
    """Our wrapper around this rank's own weights, and rank 0's in fp64."""
    options.setdefault("message_size", 30)  # Several buckets.
    model = DistributedDataParallel(Net(dist.get_rank()).to(device), **options)
    return model, Net(0).to(device, torch.float64)


def compare(model, exact, run, factor=1):
    """`run(model, rows)` does backward of a mean over rows. Then both take a step."""
    for net in (model, exact):
        net.zero_grad(set_to_none=True)
    batch = torch.randn(8, 6).to(exact.origin.device)
    run(model, mine(batch))
    run(exact, batch.double())
    for ours, theirs in zip(model.parameters(), exact.parameters()):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            torch.testing.assert_close(ours.grad, theirs.grad.float() * factor)
            ours.data -= 0.1 * ours.grad / factor
            theirs.data -= 0.1 * theirs.grad


def plain(model, x, **options):
    model(x, **options).square().mean().backward()


def on_training(device, options, factor):
    model, exact = setting(device, **options)
    assert model.module.origin == dist.get_rank()
    assert list(model.state_dict()) == [f"module.{key}" for key in exact.state_dict()]
    for _ in range(4):
        compare(model, exact, plain, factor)
    assert_same_on_all_ranks(model.parameters())
    return model._gradients._engine is not None


@both_modes
@pytest.mark.parametrize(
    "options, factor",
    [
        ({}, 1),
        ({"gradient_predivide_factor": 4.0, "allreduce_always_fp32": True}, 1),
        ({"gradient_average": False}, 2),
        ({"gradient_average": False, "gradient_predivide_factor": 8.0}, 1 / 4),
    ],
)
def test_two_ranks_match_one_process(two_ranks, real_device, delay, options, factor):
    overlapped = two_ranks(on_training, real_device, {"delay_allreduce": delay, **options}, factor)
    assert overlapped == [not delay] * 2


@both_modes
def test_one_nccl_rank(nccl_rank, cuda, delay):
    options = {"delay_allreduce": delay, "gradient_predivide_factor": 2.0}
    assert nccl_rank(on_training, cuda, options, 1) == [not delay]


def on_nccl_with_a_cpu_model():
    with pytest.raises(AssertionError, match="must be on CUDA"):
        DistributedDataParallel(Net(0))


def test_nccl_refuses_a_cpu_model(nccl_rank, cuda):
    nccl_rank(on_nccl_with_a_cpu_model)


def two_backwards(model, x):
    y = model(x)
    y.square().mean().backward(retain_graph=True)
    y.sin().mean().backward()


def two_forwards(model, x):
    first, second = model(x), model(-2 * x)
    first.square().mean().backward()
    second.sin().mean().backward()


def past_the_wrapper(model, x):
    plain(getattr(model, "module", model), x)


def gradient_penalty(model, x):
    loss = model(x.requires_grad_()).square().sum()
    torch.autograd.grad(loss, next(model.parameters()), retain_graph=True)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    slope.square().mean().backward()


def checkpointed(model, x):
    plain(model, x, checkpoints=1)


def checkpointed_twice(model, x):
    plain(model, x, checkpoints=2)


def on_loop(device, delay, run):
    # A sum, unlike an average, shows a gradient that was reduced twice.
    average = run in (two_backwards, two_forwards)
    model, exact = setting(device, delay_allreduce=delay, gradient_average=average)
    with torch.no_grad():
        if dist.get_rank() == 0:
            model(torch.ones(1, 6, device=device))
    for _ in range(3):
        compare(model, exact, run, 1 if average else 2)


@both_modes
@pytest.mark.parametrize(
    "run",
    [
        two_backwards,
        two_forwards,
        past_the_wrapper,
        gradient_penalty,
        checkpointed,
        checkpointed_twice,
    ],
)
def test_every_backward_is_reduced_once(two_ranks, real_device, delay, run):
    two_ranks(on_loop, real_device, delay, run)


def on_accumulation(device, delay):
    def accumulate(model, x):
        getattr(model, "disable_allreduce", int)()
        plain(model, x)
        getattr(model, "enable_allreduce", int)()
        plain(model, 2 * x)

    model, exact = setting(device, delay_allreduce=delay, gradient_average=False)
    for _ in range(3):
        compare(model, exact, accumulate, 2)


@both_modes
def test_disable_allreduce(two_ranks, real_device, delay):
    two_ranks(on_accumulation, real_device, delay)


def on_changing_use(device):
    model, exact = setting(device, delay_allreduce=True)
    for spare in (False, True, False):
        compare(model, exact, lambda net, x, spare=spare: plain(net, x, spare=spare))
    x = torch.ones(1, 6, device=device)
    model(x, spare=dist.get_rank() == 0).sum().backward()
    assert distinct([model.module.spare.bias.grad]) == {0.5}

    for spare, error in ((False, KeyError), (True, RuntimeError)):
        model, exact = setting(device)
        plain(model, x, spare=spare)
        with pytest.raises(error, match=r"spare.weight.*delay_allreduce"):
            plain(model, x, spare=not spare)
        for _ in range(2):
            compare(model, exact, plain)


def test_a_change_in_the_parameters_used_needs_delay_allreduce(two_ranks, real_device):
    two_ranks(on_changing_use, real_device)


def on_freezing_and_failing(device, delay):
    model, exact = setting(device, delay_allreduce=delay)
    for trainable in (False, False, True, True, False):
        for net in (model.module, exact):
            net.first.requires_grad_(trainable)
        compare(model, exact, plain)
    x = torch.ones(1, 6, device=device, requires_grad=True)
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        plain(model, x)
    for _ in range(2):
        compare(model, exact, plain)


@both_modes
def test_freezing_and_a_failed_backward_are_survived(two_ranks, real_device, delay):
    two_ranks(on_freezing_and_failing, real_device, delay)


def on_16_bits(device, dtype, options):
    """Each rank's gradient is so large that the sum does not fit fp16."""
    model = DistributedDataParallel(Weights(device).to(dtype), **options)
    found = []
    for _ in range(2):
        model.zero_grad()
        model(2.0**15 + 2.0**14 * dist.get_rank()).backward()
        found.append(distinct(param.grad for param in model.parameters()))
    return found


@both_modes
@pytest.mark.parametrize(
    "dtype, options, expected",
    [
        (F16, {}, math.inf),
        (F16, {"allreduce_always_fp32": True}, 40960),
        (F16, {"gradient_predivide_factor": 2.0}, 40960),
        (BF16, {"allreduce_always_fp32": True}, 40960),
        (BF16, {}, 40960),
    ],
)
def test_16_bit_gradients(two_ranks, real_device, delay, dtype, options, expected):
    if dtype == BF16 and compat.TORCH_VERSION < (2, 2):
        pytest.skip("this PyTorch's gloo has no bf16")
    found = two_ranks(on_16_bits, real_device, dtype, {"delay_allreduce": delay, **options})
    assert found == [[{expected}] * 2] * 2


def on_retained_buffers(device):
    model, exact = setting(device, retain_allreduce_buffers=True)
    for _ in range(2):
        compare(model, exact, plain)
    (flat,) = model.allreduce_buffers
    flat.fill_(3)
    assert distinct(param.grad for param in model.module.first.parameters()) == {3}


def test_retain_allreduce_buffers(two_ranks, real_device):
    two_ranks(on_retained_buffers, real_device)


def on_buffers():
    model, _ = setting(CPU, broadcast_buffers=True)
    assert model.module.origin == 0
    model.module.origin.fill_(5 + dist.get_rank())
    model(torch.ones(1, 6))
    assert model.module.origin == 5


def test_broadcast_buffers(two_ranks):
    two_ranks(on_buffers)


def on_sparse(device, options):
    """Ranks have different numbers of rows. The backend must see no sparse tensor, as NCCL must."""
    rank, size, all_reduce = dist.get_rank(), dist.get_world_size(), dist.all_reduce

    def dense_only(tensor, *args, **kwargs):
        assert not tensor.is_sparse
        return all_reduce(tensor, *args, **kwargs)

    table = nn.Embedding(4, 2, sparse=True).to(device)
    model = DistributedDataParallel(table, **options)
    with mock.patch.object(dist, "all_reduce", dense_only):
        for _ in range(2):
            model.zero_grad()
            model(torch.tensor([0, 2, 2][rank:], device=device)).sum().backward()
            assert table.weight.grad.is_sparse
            assert table.weight.grad.to_dense().tolist() == [[v] * 2 for v in (1 / size, 0, 2, 0)]
        tensor = torch.tensor([0.0, 4.0 * rank, 2.0], device=device).to_sparse()
        Reducer([tensor]).reduce()
    assert tensor.to_dense().tolist() == [0, 2 * (size - 1), 2]


SPARSE_OPTIONS = [{}, {"delay_allreduce": True, "gradient_predivide_factor": 2.0}]


@pytest.mark.parametrize("options", SPARSE_OPTIONS, ids=["overlapped", "delayed"])
def test_sparse_gradients(two_ranks, real_device, options):
    two_ranks(on_sparse, real_device, options)


@pytest.mark.parametrize("options", SPARSE_OPTIONS, ids=["overlapped", "delayed"])
def test_sparse_gradients_on_nccl(nccl_rank, cuda, options):
    nccl_rank(on_sparse, cuda, options)


def on_sparse_unused():
    net = nn.ModuleList([nn.Embedding(3, 1, sparse=True), nn.Embedding(3, 1)])
    model, index = DistributedDataParallel(net, delay_allreduce=True), torch.tensor([1])
    sum(table(index).sum() for table in model.module[dist.get_rank() :]).backward()
    assert net[0].weight.grad.is_sparse
    assert net[0].weight.grad.to_dense().flatten().tolist() == [0, 0.5, 0]
    assert net[1].weight.grad.flatten().tolist() == [0, 1, 0]


def test_a_sparse_gradient_may_be_missing_on_one_rank(two_ranks):
    two_ranks(on_sparse_unused)


def on_thawed(delay, alone):
    net, x = nn.Linear(1, 1), torch.tensor([dist.get_rank() + 1.0])
    net.weight.requires_grad_(False)
    model = DistributedDataParallel(net, delay_allreduce=delay)
    for _ in range(2):
        model(x).backward()
    net.weight.requires_grad_(True)
    net.bias.requires_grad_(not alone)
    for call in (net, net, model, model):
        net.zero_grad(set_to_none=True)
        call(x).backward()
        assert net.weight.grad == 1.5
        assert net.bias.grad is None if alone else net.bias.grad == 1


@both_modes
@pytest.mark.parametrize("alone", [False, True], ids=["beside the others", "in their place"])
def test_a_weight_is_unfrozen_and_the_module_called_directly(two_ranks, delay, alone):
    two_ranks(on_thawed, delay, alone)


def on_copies(delay):
    model, exact = setting(CPU, delay_allreduce=delay)
    for duplicate in (copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))):
        for _ in range(2):
            compare(model, exact, plain)
        model = duplicate(model)
    compare(model, exact, plain)


@both_modes
def test_copies_go_on_reducing(two_ranks, delay):
    two_ranks(on_copies, delay)


def on_compiled(device):
    model, exact = setting(device)
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(3):
        compare(compiled, exact, plain)


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 5), reason="needs a recent torch.compile")
def test_compiled(two_ranks, real_device):
    two_ranks(on_compiled, real_device)


def wrap(kind, model):
    if kind == "apex":
        return DistributedDataParallel(model)
    if kind == "pytorch":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    flat_dist_call([param.data for param in model.parameters()], dist.broadcast, (0,))
    return model


def on_amp(device, level, kind):
    """The ranks start from weights that differ only in bits which fp16 lacks."""
    rank = dist.get_rank()
    model = Weights(device, 1 + 2**-20 * (rank + 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=64, verbosity=0)
    model = wrap(kind, model)
    if kind == "apex":
        with pytest.raises(RuntimeError, match="DistributedDataParallel"):
            amp.initialize(model)
    for slope in (0.125, math.inf if rank else 0.125, 0.125):
        optimizer.zero_grad()
        for _ in range(2):
            backward(model(slope * rank if kind != "by hand" else 0.0625), optimizer)
        optimizer.step()
    assert_same_on_all_ranks(amp.master_params(optimizer))
    torch.save(model.state_dict(), io.BytesIO())
    return next(amp.master_params(optimizer))[0].item(), amp.state_dict()["loss_scaler0"]


@pytest.mark.parametrize("kind", ["apex", "pytorch"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_with_amp_ranks_skip_together_and_share_masters(two_ranks, real_device, level, kind):
    if level == "O1":
        need_fp16(real_device)
    if (level, kind) == ("O2", "pytorch") and compat.TORCH_VERSION < (2, 0):
        pytest.skip("amp cannot tell that this PyTorch's DDP is running, and rounds the masters")
    expected = 0.75 + 2**-20, {"loss_scale": 16, "unskipped": 2}
    assert two_ranks(on_amp, real_device, level, kind) == [expected] * 2


def test_amp_masters_agree_after_a_broadcast_by_hand(two_ranks):
    assert [weight for weight, _ in two_ranks(on_amp, CPU, "O2", "by hand")] == [0.625] * 2


@contextlib.contextmanager
def no_sync(model):
    if isinstance(model, DistributedDataParallel):
        model.disable_allreduce()
        yield
        model.enable_allreduce()
    else:
        with model.no_sync():
            yield


def on_amp_accumulation(device, level, kind):
    """The second step overflows on rank 1 alone, in a pass that is not reduced."""
    rank, net = dist.get_rank(), Weights(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
    amp.initialize(net, optimizer, opt_level=level, max_loss_scale=64, verbosity=0)
    if kind == "compiled":
        model = nn.parallel.DistributedDataParallel(torch.compile(net, backend="eager"))
    else:
        model = wrap(kind, net)
    for first in (1.0, math.inf if rank else 1.0, 1.0):
        optimizer.zero_grad()
        for slope, delay in ((first * (rank + 1), False), (0.5 * rank, True), (rank, False)):
            with no_sync(model):
                loss = model(torch.tensor(slope, device=device))
                backward(loss, optimizer, delay_unscale=delay)
        backward(model(torch.tensor(0.5 * rank, device=device)), optimizer)
        optimizer.step()
    return distinct([net.weight, net.norm.weight]), amp.state_dict()["loss_scaler0"]["loss_scale"]


@pytest.mark.parametrize("kind", ["apex", "pytorch", "compiled"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp_reduces_what_was_accumulated_without_a_delay(two_ranks, real_device, level, kind):
    need_fp16(real_device)
    if kind == "compiled" and compat.TORCH_VERSION < (2, 6):
        pytest.skip("needs a recent torch.compile")
    assert two_ranks(on_amp_accumulation, real_device, level, kind) == [({-4.0}, 32)] * 2


def on_amp_without_reducing(kind):
    net = Weights(CPU)
    optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
    amp.initialize(net, optimizer, opt_level="O2", max_loss_scale=64, verbosity=0)
    model = wrap(kind, net)
    with no_sync(model):
        backward(model(math.inf if dist.get_rank() else 0.25), optimizer)
    skips = optimizer._amp_stash.already_patched
    optimizer.step()
    return skips, net.weight[0].item(), amp.state_dict()["loss_scaler0"]["loss_scale"]


@pytest.mark.parametrize("kind", ["apex", "pytorch"])
def test_amp_checks_gradients_that_are_never_reduced(two_ranks, kind):
    assert two_ranks(on_amp_without_reducing, kind) == [(False, 0.75, 64), (True, 1.0, 32)]


def on_amp_with_fsdp():
    """The scale is due to double after the pass whose gradients FSDP keeps to itself."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(1, 2, bias=False), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    amp.initialize(model, optimizer, half_dtype=BF16, verbosity=0)
    amp._amp_state.loss_scalers[0]._scale_seq_len = 1
    for last in (False, True):
        model.set_requires_gradient_sync(last)
        backward(model(torch.ones(1, 1)).sum(), optimizer)
    return distinct([model.weight.grad.full_tensor()])


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 6), reason="needs FSDP2")
def test_amp_keeps_its_scale_while_fsdp_accumulates(two_ranks):
    assert two_ranks(on_amp_with_fsdp) == [{2.0}] * 2


def on_reducer(device):
    model, exact = Net(dist.get_rank()).to(device), Net(0).to(device, torch.float64)
    reducer = Reducer(model)
    assert reducer.module is model

    def run(net, x):
        plain(net, x)
        if net is model:
            reducer.reduce()

    compare(model, exact, run)
    tensors = [torch.full((2, 3), dist.get_rank(), device=device, dtype=t) for t in (F32, F16, F32)]
    Reducer([tensors[0].t(), (tensors[1], [tensors[2]])]).reduce()
    assert distinct(tensors) == {0.5}
    with pytest.raises(TypeError, match="tensors"):
        Reducer(["grads"])


def test_reducer(two_ranks, real_device):
    two_ranks(on_reducer, real_device)


def test_flatten_and_unflatten():
    tensors = [torch.randn(2, 3).t(), torch.randn(()), torch.randn(0, 2)]
    flat = flatten(tensors)
    views = unflatten(flat, tensors)
    torch.testing.assert_close(views, tensors, rtol=0, atol=0)
    flat.zero_()
    assert not views[0].any()


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"shared_param": False}, ValueError, "shared_param"),
        ({"delay_allreduce": True, "num_allreduce_streams": 2}, ValueError, "streams"),
        ({"delay_allreduce": True, "allreduce_trigger_params": []}, ValueError, "trigger"),
        ({"gradient_predivide_factor": 0}, ValueError, "predivide"),
        ({}, RuntimeError, "init_process_group"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        DistributedDataParallel(Net(0), **options)


def on_round_trip_cast(delay):
    model, exact = setting(CPU, delay_allreduce=delay)
    for cast, called in [(model, model), (model.module, model), (model, model.module)]:
        for _ in range(3):
            compare(model, exact, plain)
        cast.double().float()
        compare(called, exact, plain)


@both_modes
def test_reduction_survives_a_cast_there_and_back(two_ranks, delay):
    two_ranks(on_round_trip_cast, delay)
