"""`DistributedFusedAdam` and `DistributedFusedLAMB` on several ranks, against one process."""

import contextlib
import datetime
import functools
import os
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex._core import compat
from apex._core.compat import training as collectives
from apex._core.compat.optimizers import collective_counter
from apex._optimizers.distributed.grid import Grid
from tests.parallel.ranks import assert_same_on_all_ranks
from tests.sharded import format1, training
from tests.sharded.training import BF16, F16, F32, LEAN, TINY_BUCKETS, adam, assert_same, lamb

CPU = torch.device("cpu")
MAX_NORM = 0.2
BUFFERS = {"contiguous_grad_buffer": True, "contiguous_param_buffer": True}


@pytest.fixture(
    params=[
        ("gloo_rank", "cpu", None),
        ("two_ranks", "cpu", None),
        ("two_ranks", "cpu", 1),
        ("four_ranks", "cpu", None),
        ("four_ranks", "cpu", 2),
        pytest.param(("nccl_rank", "cuda", None), marks=pytest.mark.gpu),
        pytest.param(("two_ranks", "cuda", None), marks=pytest.mark.gpu),
    ],
    ids=["1", "2", "1x2", "4", "2x2", "nccl", "2 on a GPU"],
)
def everywhere(request):
    """Calls a function with the device, and the number of ranks that split the state."""
    name, device, shards = request.param
    ranks = request.getfixturevalue(name)
    return lambda function, *args: ranks(function, torch.device(device), shards, *args)


@functools.lru_cache(maxsize=None)
def grid_options(shards):
    if shards is None:
        return {}
    grid = Grid.of_consecutive(shards)
    return {"distributed_process_group": grid.split, "redundant_process_group": grid.repeated}


def build(name, params, shards=None, **options):
    if name == "lamb":
        return lamb(params, dwu_group_size=shards or dist.get_world_size(), **options)
    return adam(params, **grid_options(shards), **TINY_BUCKETS, **options)


def _train(device, shards, name, options):
    """Each step has three micro-batches, in which the ranks use different experts."""
    warnings.filterwarnings("ignore", "GradScaler is going to stop")
    rank, size, options = dist.get_rank(), dist.get_world_size(), dict(options)
    model, exact = training.model_on(device, seed=rank), training.ExactModel(name == "lamb")
    scaler = training.scaler_on(device) if options.pop("scaler", False) else None
    quiet = options.pop("quiet", ())
    optimizer = build(name, training.groups(model), shards, **options)
    if name == "lamb":
        optimizer._lazy_init_stage1()
    for step in range(3):
        overflow = scaler is not None and step == 1
        batches = [
            [(training.batch(step, micro, at), (at + step + micro // 2) % 2) for micro in range(3)]
            for at in range(size)
        ]
        optimizer.zero_grad()
        for micro, (x, expert) in enumerate(batches[rank]):
            loss = model(x.to(device), expert) * (float("inf") if overflow and rank == 0 else 1)
            with optimizer.no_sync() if micro in quiet else contextlib.nullcontext():
                (scaler.scale(loss) if scaler else loss).backward()
        if name == "adam" and scaler:
            optimizer.unscale_grads(grad_scaler=scaler)
        norm = optimizer.clip_grad_norm(MAX_NORM) if name == "adam" else None
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        if overflow:
            assert scaler.get_scale() == 32
            continue
        each = [exact.gradients(own) for own in batches]
        if not options.get("clip_after_ar", True):
            each = [[g * min(1, MAX_NORM / training.norm_of(own)) for g in own] for own in each]
        divisor = size if options.get("average_grad_sync", True) else 1
        limit = MAX_NORM if options.get("clip_after_ar", True) else None
        exact_norm = exact.step([sum(grads) / divisor for grads in zip(*each)], limit)
        assert limit is None or exact_norm > limit
        assert norm is None or norm.item() == pytest.approx(exact_norm, rel=1e-5)
    exact.check(model.parameters(), atol=5e-6)
    assert_same_on_all_ranks(model.parameters())


CASES = {
    "overlapped": ("adam", {}),
    "no_sync first": ("adam", {"quiet": (0, 1), "scaler": True}),
    "no_sync last": ("adam", {"quiet": (2,), "pipeline_size": 1, "average_grad_sync": False}),
    "buffers": ("adam", {"quiet": (1,), "nccl_ub": True, **BUFFERS}),
    "no overlap": ("adam", {"overlap_grad_sync": False, "capturable": True, "scaler": True}),
    "lamb": ("lamb", {"max_grad_norm": MAX_NORM}),
    "lamb, scaler": ("lamb", {"max_grad_norm": MAX_NORM, "scaler": True}),
    "lamb, local clipping": ("lamb", {"max_grad_norm": MAX_NORM, "clip_after_ar": False}),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_one_process(everywhere, case):
    name, options = CASES[case]
    if options.get("scaler") and compat.TORCH_VERSION < (2, 3):
        pytest.skip("this PyTorch has no GradScaler for the CPU")
    everywhere(_train, name, options)


def _narrow_forms(device, shards):
    for dtype, options, atol in [
        (BF16, {**LEAN, **BUFFERS}, 2e-6),
        (BF16, {}, 2e-6),
        (F32, {"param_sync_dtype": F16, "grad_sync_dtype": F16}, 2e-6),
        (F32, {"dtype": F16, "with_scaled_states": True}, 6e-3),
    ]:
        params = training.make_params(device, dtype)
        params[0].requires_grad_(False)
        optimizer, frozen = build("adam", params, shards, **options), params[0].clone()
        exact = training.Exact(params[1:])
        for seed in range(2):
            training.train(optimizer, params[1:], [seed])
            exact.step(training.gradients(params[1:], seed))
        exact.check(training.masters(optimizer.state_dict())[1:], atol)
        exact.check(params[1:], max(atol, 2e-3))
        assert_same(params[0], frozen)
        assert_same_on_all_ranks([param.float() for param in params])


def test_narrow_forms(everywhere):
    everywhere(_narrow_forms)


def _held_bytes(device, shards, name):
    params = training.make_params(device, BF16, [(64, 512), (512, 64), (65536,)])
    optimizer = build(name, params, shards)
    training.train(optimizer, params, [0]) if name == "adam" else optimizer._lazy_init_stage2()
    held = [t for b in optimizer._buckets for t in vars(b).values() if torch.is_tensor(t)]
    whole = 12 * sum(param.numel() for param in params)
    assert sum(4 * t.numel() for t in held) == whole // (shards or dist.get_world_size())


@pytest.mark.parametrize("name", ["adam", "lamb"])
def test_each_rank_holds_its_share_of_the_state(everywhere, name):
    everywhere(_held_bytes, name)


def _run_from(name, saved, seeds):
    params = training.make_params(CPU, F16)
    optimizer = build(name, params)
    if saved is not None:
        optimizer.load_state_dict(saved)
    training.train(optimizer, params, seeds)
    if name == "lamb":
        optimizer.load_state_dict(optimizer.state_dict())
    saved = optimizer.state_dict(**({"gather": True} if name == "lamb" else {}))
    assert_same_on_all_ranks(training.masters(saved))
    return saved


@pytest.mark.parametrize("name", ["adam", "lamb"])
def test_a_checkpoint_from_four_ranks_resumes_on_two(four_ranks, two_ranks, name):
    saved = four_ranks(_run_from, name, None, range(2))[3]
    params = training.make_params(CPU, F16)
    exact = training.Exact(params, trust=name == "lamb")
    for seed in range(4):
        exact.step(training.gradients(params, seed))
    exact.check(training.masters(two_ranks(_run_from, name, saved, range(2, 4))[1]))


def _pool_format_1():
    saved = _run_from("adam", None, range(2))
    own = list(format1.local_dicts(saved, 2))[dist.get_rank()]
    assert_same(_run_from("adam", own, ())["state"], saved["state"])


def test_ranks_pool_a_format_1_that_was_not_gathered(two_ranks):
    two_ranks(_pool_format_1)


def _count_reductions():
    """Each layer's gradients arrive in a backward pass of their own."""
    layers = nn.ModuleList(nn.Linear(20, 20) for _ in range(4))
    optimizer, x = build("adam", layers.parameters()), torch.ones(2, 20, requires_grad=True)
    training.train(optimizer, list(layers.parameters()), [0])  # The first step overlaps nothing.
    with mock.patch.object(Grid, "start_sum", autospec=True, side_effect=Grid.start_sum) as start:
        during = []
        x.register_hook(lambda _: during.append(start.call_count))
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=True)
        x.sum().backward()
        optimizer.step()
    assert during[0] > 0, "nothing overlapped backward"
    assert start.call_count == len(optimizer.state["buckets"])


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 0), reason="inner passes cannot be told apart")
def test_reentrant_checkpointing_reduces_each_bucket_once(two_ranks):
    two_ranks(_count_reductions)


class _Summed(torch.autograd.Function):
    """Backward sums over the ranks, as a synchronised batch norm's does."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad


def _uneven_loss(params, kind):
    """Each rank has its own expert, and each parameter its own bucket."""
    first, shared, expert = params[0], params[1], params[2 + dist.get_rank()]
    if kind == "collective":
        return (_Summed.apply(first * shared) * expert).sum()
    x = first * 1
    for _ in range(2):
        x = checkpoint(lambda x: x * shared, x, use_reentrant=True)
    return (x * expert).sum()


def _reach_different_parameters(kind, shards):
    params = training.make_params(CPU, shapes=[(512,)] * 4)
    order = params if kind == "collective" else [params[0], params[2], params[1], params[3]]
    optimizer, exact = build("adam", order, shards), training.Exact(params)
    for _ in range(3):
        twins = [nn.Parameter(param.detach().clone()) for param in params]
        _uneven_loss(twins, kind).backward()
        grads = [torch.zeros(512) if twin.grad is None else twin.grad / 2 for twin in twins]
        for grad in grads:
            dist.all_reduce(grad)
        _uneven_loss(params, kind).backward()
        optimizer.step()
        exact.step(grads)
    exact.check(params, atol=1e-5)


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 0), reason="inner passes cannot be told apart")
@pytest.mark.parametrize("shards", [None, 1])
@pytest.mark.parametrize("kind", ["collective", "shared weight"])
def test_ranks_that_reach_different_parameters_pair_their_collectives(two_ranks, kind, shards):
    two_ranks(_reach_different_parameters, kind, shards)


def _begin_to_use_collectives():
    params = training.make_params(CPU, shapes=[(512,)] * 2)
    optimizer = build("adam", params)
    training.train(optimizer, params, [0])
    before = training.copies(params)
    with pytest.raises(RuntimeError, match="overlap_grad_sync=False"):
        (_Summed.apply(params[0]) * params[1]).sum().backward()
    optimizer.zero_grad()
    assert_same(params, before)


def test_a_collective_that_backward_gains_later_raises(two_ranks):
    two_ranks(_begin_to_use_collectives)


def _discard(device, shards, options):
    """Only the first rank reaches the parameter whose gradient all of them drop."""
    params = training.make_params(device)
    optimizer, exact = build("adam", params, shards, **options), training.Exact(params)
    for seed in range(2):
        grads, reached = training.gradients(params, seed), 2 + (dist.get_rank() == 0)
        training.backward(params, grads, float("inf"))
        nn.ParameterList(params).zero_grad()
        training.backward(params[:reached], grads[:reached])
        params[2].grad = None
        optimizer.step()
        exact.step([*grads[:2], grads[2] * 0])
    exact.check(params)


@pytest.mark.parametrize("options", [{}, BUFFERS, {"overlap_grad_sync": False}], ids=str)
def test_all_ranks_discard_the_same_gradients(everywhere, options):
    everywhere(_discard, options)


def _write_to_the_buffer():
    params = training.make_params(CPU)
    optimizer, exact = build("adam", params, **BUFFERS), training.Exact(params)
    for seed in range(3):
        grads = training.gradients(params, seed)
        if seed < 2:
            optimizer.zero_grad()
        if seed == 1:
            training.backward(params[:1], grads[:1])
        for param, grad in list(zip(params, grads))[seed == 1 :]:
            optimizer.grad_buffer_view(param).add_(grad)
        optimizer.step()
        exact.step(grads)
    exact.check(params)


def test_what_is_written_to_the_buffer_is_reduced(two_ranks):
    two_ranks(_write_to_the_buffer)


def _wrong_grid():
    with pytest.raises(RuntimeError, match="must multiply"):
        adam(training.make_params(CPU), redundant_process_group=dist.group.WORLD)


def test_groups_must_make_a_grid(two_ranks):
    two_ranks(_wrong_grid)


def _outlive_a_peer():
    params = training.make_params(CPU)
    training.train(build("adam", params), params, [0])  # A first step's imports may take long.
    dist.barrier()
    group, params = (
        dist.new_group(timeout=datetime.timedelta(seconds=5)),
        training.make_params(CPU),
    )
    optimizer = build("adam", params, process_group=group)
    training.train(optimizer, params, [0])
    dist.barrier()
    if dist.get_rank() == 1:
        threading.Timer(0.5, os._exit, [1]).start()
        return
    with pytest.raises(RuntimeError, match=r"(?i)peer|connection|timed out|timeout"):
        training.train(optimizer, params, [1])


def test_a_rank_that_dies_ends_the_others_with_an_error(four_ranks):
    try:
        four_ranks(_outlive_a_peer)
    finally:
        four_ranks.stop()


def _nccl_collectives():
    """One rank needs none of these, so they are called here as two ranks would call them."""
    flat = torch.arange(256.0, device="cuda")
    assert collectives.has_flat_collectives(dist.group.WORLD, flat.device)
    shard, raw = torch.empty_like(flat), flat.view(torch.uint8)
    collectives.reduce_scatter(shard, flat, group=dist.group.WORLD, async_op=True).wait()
    collectives.all_gather(raw, raw[:], group=dist.group.WORLD)
    dist.group.WORLD.broadcast(raw, 0).wait()
    count = collective_counter(dist.group.WORLD, flat.device)
    before = count()
    dist.all_reduce(flat)
    assert count() == before + 1
    assert shard.tolist() == flat.tolist() == list(range(256))


def test_nccl_takes_our_collectives(nccl_rank, cuda):
    nccl_rank(_nccl_collectives)
