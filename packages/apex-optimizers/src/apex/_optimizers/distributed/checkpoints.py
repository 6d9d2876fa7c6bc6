"""Checkpoints that hold whole tensors, and so fit any number of ranks: Apex's format 2."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Mapping

import torch
from torch import Tensor

from apex._optimizers import notes
from apex._optimizers.counts import MISSED
from apex._optimizers.distributed import weights
from apex._optimizers.distributed.buckets import Master, Slot

if TYPE_CHECKING:
    from apex._optimizers.distributed.base import ShardedOptimizer

KEYS = ("param", "exp_avg", "exp_avg_sq")


def save(optimizer: ShardedOptimizer, step: Any) -> dict[str, Any]:
    """The same on every rank. A collective."""
    grid, entries = optimizer._grid, {}
    for bucket in optimizer._buckets:
        dtype = torch.float32 if bucket.kind.master is Master.SCALED else bucket.kind.dtype
        flats = [bucket.exp_avg_shard.new_empty(bucket.bucket_size, dtype=dtype) for _ in KEYS]
        for slot in bucket.own_slots:
            for flat, values in zip(flats, weights.read(slot)):
                grid.own(flat)[slot.in_shard] = values
        flats = list(map(grid.gather, flats))
        for slot in bucket.slots:
            whole = [slot.shaped(flat[slot.in_bucket].to("cpu", copy=True)) for flat in flats]
            entries[slot.param] = dict(zip(KEYS, whole))
    numbers = {param: number for number, param in enumerate(optimizer.parameters())}
    state: dict[Any, Any] = {"step": copy.deepcopy(step)}
    state.update((number, entries[param]) for param, number in numbers.items())
    groups = [
        {**_options(group), "params": [numbers[param] for param in group["params"]]}
        for group in optimizer.param_groups
    ]
    missed = optimizer._pauses.so_far(step)
    for group in groups:
        notes.write(group, [{MISSED: missed[number]} for number in group["params"]])
    return {"state": state, "param_groups": groups, "format": 2}


def pair(optimizer: ShardedOptimizer, saved: Mapping[str, Any]) -> list[tuple[Any, Slot]]:
    """Each parameter's key in the checkpoint, with its slot."""
    if not {"state", "param_groups"} <= set(saved):
        raise ValueError(f"state_dict must have state and param_groups, got {list(saved)}")
    ours, theirs = (
        [len(group["params"]) for group in groups]
        for groups in (optimizer.param_groups, saved["param_groups"])
    )
    if ours != theirs:
        raise ValueError(f"state_dict must have groups of {ours} parameters, got {theirs}")
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    return [(key, optimizer._slots[param]) for key, param in zip(keys, optimizer.parameters())]


def load(optimizer: ShardedOptimizer, saved: Mapping[str, Any]) -> int:
    """Check everything, then restore state, weights and options. Returns the step count."""
    pairs, state = pair(optimizer, saved), saved["state"]
    step = state.get("step")
    if step is None or not int(step) >= 0:
        raise ValueError(f"state_dict['state']['step'] must count the steps taken, got {step}")
    groups = list(map(dict, saved["param_groups"]))
    missed = [steps for group in groups for steps in notes.take(group).missed]
    for group, options in zip(optimizer.param_groups, groups):
        optimizer._check_group({**group, **_options(options)})
    for key, slot in pairs:
        slot.weights()  # Raises for a parameter that no longer fits its state.
        for name in KEYS:
            found, shape = state.get(key, {}).get(name), slot.param.shape
            if not isinstance(found, Tensor) or found.shape != shape:
                raise ValueError(
                    f"state_dict['state'][{key!r}][{name!r}] must be a tensor of shape "
                    f"{tuple(shape)}, got {getattr(found, 'shape', found)}"
                )
    for key, slot in pairs:
        kind = slot.kind
        whole = [slot.flattened(state[key][name]).float() for name in KEYS]
        if kind.master is not Master.NONE and slot.param.requires_grad and len(whole[0]):
            slot.weights().copy_(weights.to_weights(kind, whole[0]))
        if slot.fragment.in_local_shard:
            weights.write(slot, [values[slot.in_param] for values in whole])
    for group, options in zip(optimizer.param_groups, groups):
        for name, value in _options(options).items():
            if name == "lr" and isinstance(group["lr"], Tensor):  # A CUDA graph may be reading it.
                group["lr"].fill_(float(value))
            else:
                group[name] = float(value) if name == "lr" else value
    optimizer._pauses.restore(missed, step)
    return int(step)


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: copy.deepcopy(value) for name, value in group.items() if name != "params"}
