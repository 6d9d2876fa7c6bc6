"""Sharded parameters get what whole ones get."""

import contextlib
import copy
import datetime

import pytest
import torch
import torch.distributed as dist

from apex._core import compat
from apex.contrib.clip_grad import clip_grad_norm_
from tests.optimizers.oracle import NAMES, build, give_grads, make_params

if compat.TORCH_VERSION < (2, 5):
    pytest.skip("DTensor is public from PyTorch 2.5 on", allow_module_level=True)

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

# The third has an empty shard on the second rank, and the last is a plain tensor.
SHAPES = [(5,), (3, 70), (1, 4), (6,), (2,)]
PLACEMENTS = [Shard(0), Shard(1), Shard(0), Replicate(), None]
CASES = [
    *[(name, torch.float32, {}) for name in NAMES],
    ("FusedAdam", torch.bfloat16, {"master_weights": True, "max_grad_norm": 1.0, "eps": 0.1}),
    ("FusedNovoGrad", torch.float32, {"norm_type": 0}),
]


@contextlib.contextmanager
def joined(device, rank, ranks, folder):
    backend = "nccl" if device.type == "cuda" else "gloo"
    store, timeout = dist.FileStore(str(folder / "store"), ranks), datetime.timedelta(minutes=2)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    try:
        yield dist.init_device_mesh(device.type, (ranks,))
    finally:
        dist.destroy_process_group()


def split(tensors, mesh):
    return [
        t.detach().clone()
        if place is None
        else distribute_tensor(t.detach().clone(), mesh, [place])
        for t, place in zip(tensors, PLACEMENTS)
    ]


def joined_up(tensors):
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]


def share_grads(whole, shards, mesh, seed):
    give_grads(whole, seed)
    for param, grad in zip(shards, split([p.grad for p in whole], mesh)):
        param.grad = grad
    shards[3].grad = DTensor.from_local(whole[3].grad / mesh.size(), mesh, [Partial()])


def compare(rank, ranks, device, folder):
    with joined(device, rank, ranks, folder) as mesh:
        for name, dtype, options in CASES:
            whole = make_params(device, dtype, SHAPES)
            shards = split(whole, mesh)
            expected, optimizer = (build(name, params, **options) for params in (whole, shards))
            for seed in range(3):
                share_grads(whole, shards, mesh, seed)
                expected.step()
                optimizer.step()
                saved, optimizer = optimizer.state_dict(), build(name, shards, **options)
                optimizer.load_state_dict(copy.deepcopy(saved))
            torch.testing.assert_close(joined_up(shards), whole)
            with pytest.raises(ValueError, match="must be distributed"):
                optimizer.load_state_dict(expected.state_dict())
        norms = [clip_grad_norm_(params, 0.5) for params in (shards, whole)]
        torch.testing.assert_close(*norms)
        torch.testing.assert_close(joined_up([p.grad for p in shards]), [p.grad for p in whole])


def test_two_ranks_on_the_cpu(tmp_path):
    torch.multiprocessing.spawn(compare, (2, torch.device("cpu"), tmp_path), nprocs=2)


def test_one_rank_on_the_gpu(cuda, tmp_path):
    compare(0, 1, cuda, tmp_path)
