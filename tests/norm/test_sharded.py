"""DTensors: two ranks on the CPU, and one on a GPU."""

import copy

import pytest
import torch
import torch.distributed as dist

from apex.normalization import FusedLayerNorm, FusedRMSNorm
from tests.norm.oracle import randomized
from tests.support.processes import spawn

api = pytest.importorskip("torch.distributed.tensor", reason="needs DTensor")
pytestmark = pytest.mark.skipif(not hasattr(api, "DTensor"), reason="needs DTensor")


def compare(mesh, kind, placement, distribute_parameters):
    torch.manual_seed(0)
    plain = randomized(kind(24, device=mesh.device_type))
    sharded = copy.deepcopy(plain)
    if distribute_parameters:
        api.distribute_module(sharded, mesh)
    # Five positions do not divide evenly.
    tensors = torch.randn(4, 2, 5, 24, device=mesh.device_type).unbind()

    def results(module, x, residual, *grads):
        leaves = [x.requires_grad_(), residual.requires_grad_(), *module.parameters()]
        outputs = module(module(x), residual)
        return *outputs, *torch.autograd.grad(outputs, leaves, grads)

    found = results(sharded, *(api.distribute_tensor(t, mesh, [placement]) for t in tensors))
    assert found[0].placements == (api.Replicate() if placement.is_shard(2) else placement,)
    whole = [t.full_tensor() if isinstance(t, api.DTensor) else t for t in found]
    torch.testing.assert_close(whole, list(results(plain, *tensors)), rtol=1e-4, atol=1e-4)


def run_rank(rank, ranks, path, device_type):
    backend = "nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(path, ranks), rank=rank, world_size=ranks)
    try:
        mesh = dist.device_mesh.init_device_mesh(device_type, (ranks,))
        for placement in (api.Shard(1), api.Shard(2), api.Replicate()):
            for kind, distribute_parameters in ((FusedLayerNorm, True), (FusedRMSNorm, False)):
                compare(mesh, kind, placement, distribute_parameters)
    finally:
        dist.destroy_process_group()


def test_two_ranks_match_one(tmp_path):
    spawn(run_rank, (2, str(tmp_path / "store"), "cpu"), nprocs=2)


def test_local_rows_run_kernels(cuda, tmp_path):
    run_rank(0, 1, str(tmp_path / "store"), "cuda")
