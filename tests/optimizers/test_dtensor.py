"""Sharded parameters get what whole ones get."""

import contextlib
import copy
import datetime

import pytest
import torch
import torch.distributed as dist

from apex._core import compat
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedMuon
from tests.optimizers.oracle import NAMES, assert_same, build, give_grads, make_params
from tests.optimizers.test_lean import error

if compat.TORCH_VERSION < (2, 5):
    pytest.skip("DTensor is public from PyTorch 2.5 on", allow_module_level=True)

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from tests.support.processes import spawn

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
        compare_muon(mesh, device, False), compare_muon(mesh, device, True)
        if compat.TORCH_VERSION >= (2, 6):
            compare_fsdp(mesh, device, folder)
            gather_remainders(mesh, device)


def compare_muon(mesh, device, stacked):
    """Batches that do not divide among the ranks, of matrices that do not either."""
    kinds = [((5, 12), Shard(0))] * 3 + [((1, 8), Shard(0)), ((20, 7), Shard(1))]
    kinds += [((4, 4), Replicate()), ((3, 2, 2, 2), Shard(0))]
    kinds += [((3, 5, 4), Shard(dim)) for dim in range(3)] + [((1, 4, 6), Shard(0))]
    whole = make_params(device, shapes=[shape for shape, _ in kinds])

    def split(tensors):
        pairs = zip(tensors, kinds)
        return [distribute_tensor(t.detach().clone(), mesh, [place]) for t, (_, place) in pairs]

    shards = split(whole)
    optimizers = [
        FusedMuon([{"params": params, "stacked": stacked}], lr=0.1, max_grad_norm=1.0)
        for params in (whole, shards)
    ]
    for seed in range(2):
        give_grads(whole, seed)
        for param, grad in zip(shards, split([p.grad for p in whole])):
            param.grad = grad
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(
        joined_up(shards), whole, rtol=0, atol=1e-3 if whole[0].is_cuda else 1e-5
    )


LEAN = {"lr": 0.01, "state_bits": 8, "remainder_bits": 8, "max_grad_norm": 1.0}


def lean_adam(model):
    return FusedAdam(model.parameters(), **LEAN)


def lean_muon(model):
    first, *others = model.parameters()
    return FusedMuon([{"params": [first]}, {"params": others, "use_muon": False}], **LEAN)


def compare_fsdp(mesh, device, folder):
    """Train under FSDP2, and take the checkpoint to one process and back."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as api
    from torch.distributed.fsdp import fully_shard

    def started(make, sharded):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(96, 64), torch.nn.Linear(64, 65)]
        model = torch.nn.Sequential(*layers).to(device, torch.bfloat16)
        return (fully_shard(model, mesh=mesh) if sharded else model), make(model)

    def step(model, optimizer, seed):
        x = torch.randn(128, 96, generator=torch.Generator().manual_seed(seed))
        model(x.to(device, torch.bfloat16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def state(pair):
        return dict(zip(("model", "optimizer"), api.get_state_dict(*pair)))

    def moved(source, target, name):
        dcp.save(state(source), checkpoint_id=folder / name)
        loaded = state(target)
        dcp.load(loaded, checkpoint_id=folder / name)
        api.set_state_dict(
            *target, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        return target

    def weights(pair):
        return torch.cat([t.flatten() for t in joined_up(pair[0].parameters())]).detach().float()

    for make in (lean_adam, lean_muon):
        sharded, whole = started(make, True), started(make, False)
        start = weights(whole)
        for seed in range(2):
            step(*sharded, seed), step(*whole, seed)
        assert error(weights(sharded) - start, weights(whole) - start) < 0.05
        assert "scales_8bit_v1" in sharded[1].state[sharded[0][1].weight]

        single = moved(sharded, started(make, False), f"{make.__name__}-sharded")
        again = moved(single, started(make, True), f"{make.__name__}-whole")
        gathered = api.get_optimizer_state_dict(
            *sharded, options=api.StateDictOptions(full_state_dict=True)
        )
        assert_same(gathered, state(single)["optimizer"])
        step(*sharded, 2), step(*again, 2)
        assert_same(weights(again), weights(sharded))

        wide = FusedAdam(again[0].parameters(), master_weights=True)
        if make is lean_adam:  # Widths convert shard by shard.
            wide.load_state_dict(copy.deepcopy(again[1].state_dict()))
            again[1].load_state_dict(wide.state_dict())
            step(*sharded, 3), step(*again, 3)
            assert error(weights(again) - start, weights(sharded) - start) < 0.02


def gather_remainders(mesh, device):
    """Every 16-bit pattern, in uneven shards, goes to a full state dict and back."""
    from torch.distributed.checkpoint import state_dict as api
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(2**16, 3).to(device, torch.bfloat16), mesh=mesh)
    source, target = (FusedAdam(model.parameters(), remainder_bits=16) for _ in range(2))
    api.get_optimizer_state_dict(model, source)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device)
    expected = source.state[model.weight]["remainder_16bit_v1"].to_local().copy_(every)
    options = api.StateDictOptions(full_state_dict=True)
    whole = api.get_optimizer_state_dict(model, source, options=options)
    api.set_optimizer_state_dict(model, target, whole, options=options)
    assert_same(target.state[model.weight]["remainder_16bit_v1"].to_local(), expected)


def test_two_ranks_on_the_cpu(tmp_path):
    spawn(compare, (2, torch.device("cpu"), tmp_path), nprocs=2)


def test_one_rank_on_the_gpu(cuda, tmp_path):
    compare(0, 1, cuda, tmp_path)
