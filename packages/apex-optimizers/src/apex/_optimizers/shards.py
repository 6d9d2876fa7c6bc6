"""DTensors: rules run on the local shards, and norms are combined over the ranks."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apex._core import compat
from apex._core.compat.optimizers import arrived, local


def has_dtensor(tensors: Sequence[Any]) -> bool:
    return any(map(compat.is_dtensor, dict(zip(map(type, tensors), tensors)).values()))


def local_lists(lists: Sequence[Sequence[Any]], names: Sequence[str]) -> list[list[Tensor]]:
    """This rank's shards, once the tensors at each position are known to be split alike."""
    for index, row in enumerate(zip(*lists)):
        splits = [_split(tensor) for tensor in row]
        for name, split in zip(names, splits):
            if split != splits[0]:
                raise RuntimeError(
                    f"{name}[{index}] must be distributed as {names[0]}[{index}] is, "
                    f"{splits[0] or 'not at all'}, got {split or 'a plain tensor'}"
                )
            if split and any(placement.is_partial() for placement in split[1]):
                raise RuntimeError(
                    f"{name}[{index}] must be sharded or replicated, got the pending sum "
                    f"{split[1]}; redistribute it first"
                )
    return [list(map(local, tensors)) for tensors in lists]


def placed_like(grad: Any, param: Any) -> Tensor:
    """Finish a pending reduction, such as tensor parallelism leaves in a replicated weight."""
    if compat.is_dtensor(grad) and compat.is_dtensor(param) and grad.placements != param.placements:
        mesh, device = param.device_mesh, grad.device
        grad = arrived(on_mesh(grad, mesh).redistribute(mesh, param.placements))
        grad = grad if grad.device == device else grad.to(device)
    return grad


def reduced_gradients(params: Sequence[Any]) -> list[Tensor]:
    """The gradients that exist, to be changed in place. One with a pending sum is replaced."""
    grads = [grad for grad in map(attrgetter("grad"), params) if grad is not None]
    if not has_dtensor(grads):
        return grads
    for param in params:
        if param.grad is not None:
            param.grad = placed_like(param.grad, param)
    return [param.grad for param in params if param.grad is not None]


def combine_norms(norms: Tensor, tensors: Sequence[Any], max_norm: bool) -> Tensor:
    """Turn the shards' norms, a column for each tensor, into the whole tensors'. A collective."""
    by_split: dict[tuple[Any, tuple[int, ...]], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if compat.is_dtensor(tensor):
            dims = tuple(
                at for at, place in enumerate(tensor.placements) if not place.is_replicate()
            )
            if dims:
                by_split.setdefault((tensor.device_mesh, dims), []).append(index)
    for (mesh, dims), indices in by_split.items():
        columns = index_tensor(indices, norms.device)
        parts = on_mesh(norms.index_select(1, columns), mesh)
        parts = parts if max_norm else parts.square_()
        for dim in dims:
            operation = dist.ReduceOp.MAX if max_norm else dist.ReduceOp.SUM
            dist.all_reduce(parts, operation, mesh.get_group(dim))
        norms.index_copy_(1, columns, (parts if max_norm else parts.sqrt_()).to(norms.device))
    return norms


def on_mesh(tensor: Any, mesh: Any) -> Any:
    """`tensor` where the mesh can send it. NCCL cannot reach shards that FSDP2 offloads."""
    return (
        tensor if tensor.device.type in (mesh.device_type, "meta") else tensor.to(mesh.device_type)
    )


def index_tensor(indices: Sequence[int], device: torch.device) -> Tensor:
    """Put `indices` on the device without waiting for it."""
    if indices and list(indices) == list(range(indices[0], indices[-1] + 1)):
        return torch.arange(indices[0], indices[-1] + 1, device=device)
    return torch.tensor(indices, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def _split(tensor: Any) -> tuple[Any, Any] | None:
    return (tensor.device_mesh, tensor.placements) if compat.is_dtensor(tensor) else None
