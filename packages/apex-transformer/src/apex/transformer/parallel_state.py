"""The process groups of tensor, pipeline and data parallelism.

With T tensor slices and D replicas, rank = (stage * D + replica) * T + slice.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from apex._core import lacking

__getattr__ = lacking.explained(__name__)

_groups: dict[str, Any] = {}
# What the setters have stored. It comes before what a group would say.
_ranks: dict[str, Any] = {}
_sizes: dict[str, Any] = {}


def initialize_model_parallel(
    tensor_model_parallel_size_: int = 1,
    pipeline_model_parallel_size_: int = 1,
    virtual_pipeline_model_parallel_size_: int | None = None,
    pipeline_model_parallel_split_rank_: int | None = None,
    use_fp8_: bool = False,
    init_mpi_proc_group: bool = False,
    *,
    default_backend: str | None = None,
    p2p_backend: str | None = None,
) -> None:
    """Make the groups. All ranks must call it. The backends default to the default group's."""
    if pipeline_model_parallel_split_rank_ is not None or use_fp8_ or init_mpi_proc_group:
        raise NotImplementedError("for a split rank, FP8 groups or MPI, use Megatron Core")
    if _groups or not dist.is_initialized():
        raise AssertionError("initialize_model_parallel must come once, after init_process_group")
    world = dist.get_world_size()
    slices = min(tensor_model_parallel_size_, world)
    stages = min(pipeline_model_parallel_size_, world)
    if min(slices, stages) < 1 or world % (slices * stages):
        raise RuntimeError(
            f"the tensor ({slices}) and pipeline ({stages}) sizes must be positive, and their "
            f"product must divide {world}, the ranks"
        )
    grid = torch.arange(world, device="cpu").view(stages, -1, slices)
    members = {
        "data": grid.transpose(1, 2).flatten(0, 1),
        "model": grid.transpose(0, 1).flatten(1),
        "tensor": grid.flatten(0, 1),
        "pipeline": grid.flatten(1).t(),
    }
    for kind, rows in members.items():
        backend = p2p_backend if kind == "pipeline" else default_backend
        for ranks in rows.tolist():
            group = dist.new_group(ranks, backend=backend)
            if dist.get_rank() in ranks:
                _groups[kind] = group
    if virtual_pipeline_model_parallel_size_ is not None:
        _ranks["virtual"], _sizes["virtual"] = 0, virtual_pipeline_model_parallel_size_


def model_parallel_is_initialized() -> bool:
    return bool(_groups)


def destroy_model_parallel() -> None:
    """Forget the groups, and whatever the setters have stored."""
    for table in (_groups, _ranks, _sizes):
        table.clear()


def _group(kind: str) -> Any:
    if not _groups:
        raise AssertionError("there are no groups yet; call initialize_model_parallel first")
    return _groups[kind]


def _rank(kind: str) -> int:
    return dist.get_rank(_group(kind)) if _ranks.get(kind) is None else _ranks[kind]


def _size(kind: str) -> int:
    return dist.get_world_size(_group(kind)) if _sizes.get(kind) is None else _sizes[kind]


def get_model_parallel_group() -> Any:
    """The ranks that together hold one replica."""
    return _group("model")


def get_tensor_model_parallel_group() -> Any:
    return _group("tensor")


def get_tensor_model_parallel_rank() -> int:
    return _rank("tensor")


def get_tensor_model_parallel_world_size() -> int:
    return _size("tensor")


def get_pipeline_model_parallel_group() -> Any:
    return _group("pipeline")


def get_pipeline_model_parallel_rank() -> int:
    return _rank("pipeline")


def get_pipeline_model_parallel_world_size() -> int:
    return _size("pipeline")


def get_data_parallel_group() -> Any:
    return _group("data")


def get_data_parallel_rank() -> int:
    return _rank("data")


def get_data_parallel_world_size() -> int:
    return _size("data")


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    return _ranks.get("virtual")


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    return _sizes.get("virtual")


def set_tensor_model_parallel_rank(rank: int | None) -> None:
    _ranks["tensor"] = rank


def set_tensor_model_parallel_world_size(world_size: int | None) -> None:
    _sizes["tensor"] = world_size


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    _ranks["pipeline"] = rank


def set_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    _sizes["pipeline"] = world_size


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    _ranks["virtual"] = rank


def set_virtual_pipeline_model_parallel_world_size(size: int | None) -> None:
    _sizes["virtual"] = size


def get_tensor_model_parallel_src_rank() -> int:
    """The global rank of the first in this rank's tensor group."""
    return dist.get_rank() // _size("tensor") * _size("tensor")


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    chunked = not ignore_virtual and _sizes.get("virtual") is not None
    return not (chunked and _ranks.get("virtual") != 0) and _rank("pipeline") == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    chunked = not ignore_virtual and _sizes.get("virtual") is not None
    if chunked and _ranks.get("virtual") != _sizes["virtual"] - 1:
        return False
    return _rank("pipeline") == _size("pipeline") - 1
