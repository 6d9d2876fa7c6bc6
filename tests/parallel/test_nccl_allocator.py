"""`apex.contrib.nccl_allocator`: on one NCCL rank, and against a mock of PyTorch's backend."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from apex._core.compat import training

nccl_allocator = pytest.importorskip("apex.contrib.nccl_allocator")


def _allocate():
    dist.all_reduce(torch.ones(1, device="cuda"))
    pool = nccl_allocator.create_nccl_mem_pool(symmetric=False)
    for arguments in [(pool,), (pool, True, torch.device("cuda", 0)), (), (None, True, "cuda")]:
        with nccl_allocator.nccl_mem(*arguments):
            values = torch.full((2**20,), 3.0, device="cuda")
        dist.all_reduce(values)
        assert values.unique().tolist() == [3.0]
        inside = [0 <= values.data_ptr() - s["address"] < s["total_size"] for s in pool.snapshot()]
        assert any(inside) == (pool in arguments)


def test_tensors_come_from_the_pool(nccl_rank, cuda):
    nccl_rank(_allocate)


def _without_nccl():
    with pytest.raises(RuntimeError, match="needs an NCCL group"):
        nccl_allocator.create_nccl_mem_pool()


def test_needs_an_nccl_group(gloo_rank):
    gloo_rank(_without_nccl)
    with pytest.raises(RuntimeError, match="init_process_group"):
        nccl_allocator.create_nccl_mem_pool()
    with nccl_allocator.nccl_mem(enabled=False):
        pass


def test_registration(monkeypatch):
    backend = mock.Mock()
    backend.deregister_mem_pool.side_effect = RuntimeError("not registered")
    monkeypatch.setattr(nccl_allocator.nccl_allocator, "_backend", lambda *_: backend)
    monkeypatch.setattr(torch.cuda, "MemPool", mock.Mock())
    monkeypatch.setattr(torch.cuda, "use_mem_pool", lambda *_: contextlib.nullcontext())
    pool = nccl_allocator.create_nccl_mem_pool(symmetric=True)
    with nccl_allocator.nccl_mem(pool, device=0):
        backend.register_mem_pool.assert_not_called()
    options = {"symm": True} if training.HAS_SYMMETRIC_POOLS else {}
    backend.register_mem_pool.assert_called_once_with(pool, **options)
    backend.register_mem_pool.side_effect = RuntimeError("refused")
    with pytest.warns(UserWarning, match="refused"), nccl_allocator.nccl_mem(pool, device="cuda:0"):
        pass
    type(backend).mem_allocator = mock.PropertyMock(side_effect=RuntimeError("no multicast"))
    with pytest.warns(UserWarning, match="ordinary memory"):
        nccl_allocator.create_nccl_mem_pool()


def test_init_sets_the_environment():
    with mock.patch.dict(os.environ):
        nccl_allocator.init()
        assert os.environ["NCCL_NVLS_ENABLE"] == "1"
        assert os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] == "0"
