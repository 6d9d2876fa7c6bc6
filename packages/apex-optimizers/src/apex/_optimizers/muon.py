"""Muon's step: matrices of one shape go through the iteration together, a few at a time."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.compat.optimizers import arrived, local
from apex._optimizers import rules, shards, storage
from apex._optimizers.controls import Controls
from apex._optimizers.engine import Batch
from apex._optimizers.gather import Part
from apex._optimizers.groups import Group
from apex._optimizers.layout import memory_order, state_dtype
from apex._optimizers.newton_schulz import SCALE, orthogonalize

# The factor of the learning rate, given rows and columns, by `adjust_lr_fn`.
RATE_FACTORS = {
    None: lambda rows, cols: math.sqrt(max(1, rows / cols)),
    "original": lambda rows, cols: math.sqrt(max(1, rows / cols)),
    "match_rms_adamw": lambda rows, cols: 0.2 * math.sqrt(max(rows, cols)),
    "spectral_unclamped": lambda rows, cols: math.sqrt(rows / cols),
}
# A rank's batch has at most so many elements, or else is one matrix.
BATCH_ELEMENTS = 2**26


def step(part: Part, controls: Controls, group: Group, state_bits: storage.Bits) -> None:
    batch, momentum = part.batch, float(group["momentum"])
    ahead = 1 - momentum if group["nesterov"] else 0.0
    rule = rules.MUON_MOMENTUM_16 if rules.rounds_state(batch, state_bits) else rules.MUON_MOMENTUM
    norms = rule.norms(batch, controls, 1 - momentum, ahead)[0].unbind()
    rule_of_group = list(map(float, group["ns_coefficients"])), group["ns_steps"]
    eps, plain = float(group["eps"]), controls._replace(seed=None)
    for number, indices in enumerate(_batches(part.params)):
        grads, weights, buffers, *model = ([some[at] for at in indices] for some in batch.lists)
        param = part.params[indices[0]]
        stacked = bool(group.get("stacked")) and param.dim() > 2
        dtype = state_dtype(param) if stacked else _dtype(param)
        stack = weights[0].new_empty((len(indices), *weights[0].shape), dtype=dtype)
        order = None if stacked else _order(param)
        own_norms = torch.stack([norms[at] for at in indices])
        directions = Batch([grads, buffers, _slices(stack, order)], ("grads", "state", "work"))
        if stacked:  # The kernel knows only the norm of a whole weight, so it must not scale.
            rules.MUON_DIRECTION(directions, plain, torch.ones_like(own_norms), ahead, 0.0, 1.0)
            iterate = functools.partial(_iterate_on_stacks, eps, *rule_of_group)
        else:
            rules.MUON_DIRECTION(directions, plain, own_norms, ahead, eps, SCALE)
            iterate = functools.partial(_iterate, *rule_of_group)
        del directions
        with torch.autocast(stack.device.type, enabled=False):
            stack = _on_whole_matrices(iterate, stack, param, stacked)

        sides = param.shape[-2:] if stacked else (len(param), param.numel() // len(param))
        factor = RATE_FACTORS[group["adjust_lr_fn"]](*sides)
        # Noise goes by position in a batch, so each batch takes its own seed.
        seed = None if controls.seed is None else controls.seed + (number + 1 << 16)
        descent = Controls(
            controls.lr, controls.step, factor / SCALE, skip=controls.skip, seed=seed
        )
        lists = [_slices(stack, order), weights, buffers, *model]
        update = Batch(lists, batch.names, batch.model, batch.state)
        rules.SGD_PLAIN(update, descent, 0.0, 0.0, float(group["weight_decay"]), 0, 0, 0)
        del stack, lists, update
    if batch.given is not batch.lists:
        compat.mark_written(part.params)


def _batches(params: Sequence[Any]) -> Iterator[list[int]]:
    """Positions of parameters that are alike, in batches of even size. All ranks agree on them."""
    kinds: dict[Any, list[int]] = {}
    for at, param in enumerate(params):
        split = (param.device_mesh, param.placements) if compat.is_dtensor(param) else None
        kind = (param.shape, param.stride(), param.dtype, param.device, split)
        kinds.setdefault(kind, []).append(at)
    for (shape, *_, split), indices in kinds.items():
        if shape.numel():
            ranks = 1 if split is None else _ranks(*split)
            count = -(-len(indices) // (ranks * max(1, BATCH_ELEMENTS // shape.numel())))
            size = ranks * -(-len(indices) // (count * ranks))
            yield from (indices[start : start + size] for start in range(0, len(indices), size))


def _ranks(mesh: Any, placements: Sequence[Any]) -> int:
    return math.prod(mesh.size(at) for at, p in enumerate(placements) if not p.is_replicate())


def _dtype(param: Tensor) -> torch.dtype:
    """fp16 has three more bits than bf16, and normalised matrices do not need bf16's range."""
    if param.dtype is torch.float64:
        return torch.float64
    return torch.float16 if param.is_cuda else torch.float32


def _order(param: Tensor) -> list[int] | None:
    """The memory order of a channels-last weight. The order of columns does not matter to Muon."""
    if param.is_contiguous() or compat.is_dtensor(param):
        return None
    return [0, *[dim for dim in memory_order(param) if dim]]


def _slices(stack: Tensor, order: list[int] | None) -> Sequence[Tensor]:
    if order is not None:
        stack = stack.view(len(stack), *[stack.shape[dim + 1] for dim in order])
        stack = stack.permute(0, *[order.index(dim) + 1 for dim in range(len(order))])
    return stack.unbind()


def _iterate(coefficients: list[float], steps: int, stack: Tensor) -> Tensor:
    return orthogonalize(stack.flatten(2), coefficients, steps).view(stack.shape)


def _iterate_on_stacks(eps: float, coefficients: list[float], steps: int, stack: Tensor) -> Tensor:
    """Each matrix is scaled by its own norm, before it is narrowed."""
    matrices = stack.flatten(0, -3)
    size = max(1, BATCH_ELEMENTS // (stack.shape[-2] * stack.shape[-1]))
    for some in matrices.split(size) if len(matrices) else ():
        norms = torch.linalg.vector_norm(some, dim=(1, 2), keepdim=True).clamp_(min=eps)
        scaled = some.mul_(SCALE / norms).to(_dtype(stack))
        some.copy_(orthogonalize(scaled, coefficients, steps))
    return stack


def _on_whole_matrices(
    iterate: Callable[[Tensor], Tensor], stack: Tensor, param: Any, stacked: bool
) -> Tensor:
    """Ranks trade their shards of all the matrices for a share of whole ones, and back."""
    if not compat.is_dtensor(param):
        return iterate(stack)
    if stacked and all(getattr(place, "dim", 0) < param.dim() - 2 for place in param.placements):
        return iterate(stack)  # Each rank has whole matrices already.
    mesh, shape = param.device_mesh, (len(stack), *param.shape)
    by_element = [_shifted(place) for place in param.placements]
    by_matrix = [p if p.is_replicate() else compat.dtensor_api().Shard(0) for p in by_element]
    whole = _traded(stack, mesh, shape, by_element, by_matrix)
    return _traded(iterate(whole), mesh, shape, by_matrix, by_element)


def _shifted(place: Any) -> Any:
    """The same placement, for a tensor with one more dimension in front."""
    if place.is_replicate():
        return place
    strided = {"split_factor": place.split_factor} if hasattr(place, "split_factor") else {}
    return type(place)(place.dim + 1, **strided)


def _traded(
    shard: Tensor, mesh: Any, shape: Sequence[int], old: list[Any], new: list[Any]
) -> Tensor:
    tensor = storage.distributed(shards.on_mesh(shard, mesh), mesh, old, shape)
    return local(arrived(tensor.redistribute(mesh, new))).to(shard.device).contiguous()
