"""PyTorch's memory pools, drawing on NCCL's allocator."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist

from apex._core.compat import training
from apex._parallel.collectives import require_process_group

__all__ = ["create_nccl_mem_pool", "init", "nccl_mem"]

if not training.HAS_MEM_POOLS:
    raise ModuleNotFoundError("apex.contrib.nccl_allocator needs PyTorch 2.7 or newer")

_symmetric: weakref.WeakSet[Any] = weakref.WeakSet()


def init() -> None:
    """Set the environment up for registered buffers. Call it before NCCL starts."""
    os.environ.update(NCCL_NVLS_ENABLE="1", TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="0")


def create_nccl_mem_pool(symmetric: bool | None = None) -> Any:
    """A `torch.cuda.MemPool`. If `symmetric`, it is registered as such, where PyTorch can."""
    backend = _backend(None, None)
    try:
        allocator = backend.mem_allocator
    except RuntimeError as error:  # PyTorch offers it only on GPUs that can multicast.
        warnings.warn(f"the pool has ordinary memory, which may be slower: {error}", stacklevel=2)
        return torch.cuda.MemPool()
    pool = torch.cuda.MemPool(allocator)
    if symmetric:
        _symmetric.add(pool)
    return pool


class nccl_mem:
    """Tensors that are made within come from `pool`, and are then registered with `group`.

    Without a pool, one is used that lasts as long as the process.
    """

    def __init__(
        self, pool: Any = None, enabled: bool = True, device: Any = None, group: Any = None
    ) -> None:
        self.pool, self.enabled, self.device, self.group = pool, enabled, device, group
        self._leave = contextlib.ExitStack()

    def __enter__(self) -> None:
        if not self.enabled:
            return
        backend, device = _backend(self.group, self.device), _device(self.device)
        pool = _shared_pool(device) if self.pool is None else self.pool
        # A pool is registered whole, so it must be registered anew once it has grown.
        with contextlib.suppress(RuntimeError):
            backend.deregister_mem_pool(pool)
        self._leave.callback(_register, backend, pool)
        self._leave.enter_context(torch.cuda.use_mem_pool(pool, device))

    def __exit__(self, *exception: Any) -> None:
        self._leave.close()


def _register(backend: Any, pool: Any) -> None:
    options = {"symm": True} if pool in _symmetric and training.HAS_SYMMETRIC_POOLS else {}
    try:
        backend.register_mem_pool(pool, **options)
    except RuntimeError as error:
        warnings.warn(
            f"NCCL will copy from this memory, as it is not registered: {error}", stacklevel=2
        )


@functools.lru_cache(maxsize=None)
def _shared_pool(device: torch.device) -> Any:
    with torch.cuda.device(device):
        return create_nccl_mem_pool()


def _device(device: Any) -> torch.device:
    named = (
        torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    )
    if named.type != "cuda":
        raise ValueError(f"device must be a GPU, got {named}")
    return torch.device("cuda", torch.cuda.current_device()) if named.index is None else named


def _backend(group: Any, device: Any) -> Any:
    require_process_group("nccl_allocator")
    group = dist.group.WORLD if group is None else group
    if not training.uses_nccl(group):
        raise RuntimeError(f"nccl_allocator needs an NCCL group, got {dist.get_backend(group)}")
    return training.backend_of(group, _device(device))
