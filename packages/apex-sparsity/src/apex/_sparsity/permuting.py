"""Reorders a model's channels in place, together with all that is kept for each weight."""

from __future__ import annotations

import json
import warnings
from numbers import Number
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex._sparsity import channels, search, tracing

# Pruning that costs less than this share of the magnitude leaves too little to gain.
_NEGLIGIBLE = 1e-3


@torch.no_grad()
def permute(
    model: nn.Module,
    pruned: Mapping[Tensor, Sequence[Tensor]],
    optimizer: Any,
    seed: int,
    graph_file: str | Path | None,
) -> list[tuple[Tensor, int]] | None:
    """Returns each (tensor, dimension) that was reordered, or None if the model has no trace.

    `pruned` has the weights whose order matters, each with its masks and stored values.
    """
    # Any other owner of a `module` is traced whole, since it may use more than that one's result.
    while type(model).__name__.endswith("DataParallel"):
        model = model.get_submodule("module")
    try:
        graphs = tracing.graphs(model)
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        message = (
            f"Channels are not permuted, since torch.fx cannot trace all of the model: {error!r}"
        )
        warnings.warn(message, stacklevel=3)
        return None
    if graph_file is not None:
        nodes = [[node.format_node() for node in graph.nodes] for graph in graphs]
        Path(graph_file).write_text(json.dumps(nodes, indent=1), "utf-8")
    state, fixed = _optimizer_state(model, optimizer)
    if fixed:
        message = (
            f"{len(fixed)} parameters are not permuted, since {type(optimizer).__name__} keeps "
            "state that cannot follow them. Compute the masks before you make the optimizer."
        )
        warnings.warn(message, stacklevel=3)
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            was_pruned = hasattr(module, f"__{name}_mma_mask") and param not in pruned
            if was_pruned or (param.grad is not None and param.grad.is_sparse):
                fixed.append(param)
    orders = []
    for block, slots in channels.spaces(model, graphs, fixed):
        readers = [tensor for tensor, dim in slots if dim == 1 and tensor in pruned]
        if readers and block >= 8 and block % 4 == 0:
            order = _agreed_order(readers, block, seed)
            if order.tolist() != list(range(block)):
                orders += [(tensor, dim, order) for tensor, dim in slots]
    for tensor, dim, order in orders:
        starts = torch.arange(0, tensor.shape[dim], len(order), device=order.device)
        index = (starts[:, None] + order).flatten()
        followers = [tensor, tensor.grad, *pruned.get(tensor, ()), *state.get(tensor, ())]
        # An fp32 weight may be its own master, and must move only once.
        for follower in {f.data_ptr(): f for f in followers if f is not None}.values():
            if follower.shape[dim] > 1:
                follower.copy_(follower.index_select(dim, index.to(follower.device)))
    return [(tensor, dim) for tensor, dim, _ in orders]


def _agreed_order(readers: list[Tensor], block: int, seed: int) -> Tensor:
    """The first rank searches, since rounding could lead the others to different orders."""
    shared = dist.is_available() and dist.is_initialized()
    order = torch.arange(block, device=readers[0].device)
    if not shared or dist.get_rank() == 0:
        matrix = torch.cat([w.movedim(1, -1).reshape(-1, block).to(order.device) for w in readers])
        if search.kept(matrix) < (1 - _NEGLIGIBLE) * matrix.abs().sum(dtype=torch.float64):
            order = search.best_order(matrix, seed)
    if shared:
        order = order.cuda() if dist.get_backend() == "nccl" and not order.is_cuda else order
        dist.broadcast(order, 0)
    return order


def _optimizer_state(
    model: nn.Module, optimizer: Any
) -> tuple[dict[Tensor, list[Tensor]], list[Tensor]]:
    """Each parameter's state, and the parameters whose state could not follow a new order."""
    if optimizer is None:
        return {}, []
    if _hides_state(optimizer):
        return {}, list(model.parameters())
    held = [param for group in optimizer.param_groups for param in group["params"]]
    state = {
        param: [v for v in optimizer.state.get(param, {}).values() if torch.is_tensor(v)]
        for param in held
    }
    master_groups = getattr(optimizer, "param_groups_master", None) or ()
    for ours, masters in zip(optimizer.param_groups, master_groups):
        for param, master in zip(ours["params"], masters["params"]):
            state[param] += [] if master is None else [master]
    state = {param: [v for v in values if v.numel() > 1] for param, values in state.items()}
    fixed = [param for param in held if not all(_is_indexed_as(param, v) for v in state[param])]
    if not set(held) <= set(model.parameters()):
        # The strangers may be master weights, which would bring the old order back.
        fixed += [param for param in model.parameters() if param not in state]
    return state, fixed


def _hides_state(optimizer: Any) -> bool:
    """Sharded optimizers do, in an inner optimizer or in records that describe their shards."""
    inner = [v for v in vars(optimizer).values() if isinstance(v, torch.optim.Optimizer)]
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    plain = (Tensor, Number, type(None))
    return any(other.state is not optimizer.state for other in inner) or not all(
        isinstance(value, plain) for state in states for value in state.values()
    )


def _is_indexed_as(param: Tensor, value: Tensor) -> bool:
    fits = all(size in (1, whole) for size, whole in zip(value.shape, param.shape))
    return fits and value.dim() == param.dim() and not value.is_sparse
