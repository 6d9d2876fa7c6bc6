"""Converts the checkpoints that Apex wrote until August 2023, which hold each rank's buckets."""

from __future__ import annotations

import collections
import io
import pickle
import types
from typing import TYPE_CHECKING, Any, Mapping

import torch
from torch import Tensor

from apex._core.compat import training
from apex._optimizers.distributed import checkpoints
from apex._optimizers.distributed.buckets import ParameterFragment, Slot, StateBucket

if TYPE_CHECKING:
    from apex._optimizers.distributed.base import ShardedOptimizer

_MODULE = "apex.contrib.optimizers.distributed_fused_adam"
_CLASSES = {"StateBucket": StateBucket, "ParameterFragment": ParameterFragment}


def is_format1(saved: Mapping[str, Any]) -> bool:
    return "gathered_states" in saved or "buckets" in saved.get("state", ())


def convert(optimizer: ShardedOptimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The same state in format 2. A collective, if each rank has only its own part."""
    pooled = "gathered_states" not in saved
    parts = [saved] if pooled else list(map(_unpickled, saved["gathered_states"]))
    state = {"step": parts[0]["state"].get("step")}
    for key, slot in checkpoints.pair(optimizer, parts[0]):
        # The master, the two moments, and the number of ranks that held each element.
        rows = slot.param.new_zeros((4, slot.param.numel()), dtype=torch.float32)
        for part in parts:
            for fragment in part["state"].get(key, {}).get("fragments", ()):
                if fragment.in_local_shard:
                    _copy(slot, fragment, part["state"]["buckets"][fragment.bucket_id], rows)
        if pooled:
            optimizer._grid.sum_over_shards(rows)
        if not rows[3].any():  # Apex made state at a parameter's first gradient.
            rows[0] = slot.weights()
        elif not bool((rows[3] == 1).all()):
            raise ValueError(
                f"the ranks' states must hold each element of parameter {key} once; load a "
                "checkpoint that was not gathered on as many ranks as saved it"
            )
        state[key] = dict(zip(checkpoints.KEYS, map(slot.shaped, rows.cpu())))
    return {"state": state, "param_groups": parts[0]["param_groups"]}


def _copy(slot: Slot, fragment: Any, bucket: Any, rows: Tensor) -> None:
    there, here = slice(*fragment.shard_range), slice(*fragment.shard_param_range)
    if here.stop > rows.shape[1]:
        raise ValueError(
            f"the saved parameter {slot.param_id} of group {slot.group_id} must have "
            f"{rows.shape[1]} elements, got at least {here.stop}"
        )
    remainders = getattr(bucket, "param_remainders_shard", None)
    masters = slot.weights()[here] if bucket.params_shard is None else bucket.params_shard[there]
    rows[0, here] = masters
    if remainders is not None:
        rows[0, here].view(torch.int32).add_(remainders[there].to(rows.device))
    rows[1, here], rows[2, here] = bucket.exp_avg_shard[there], bucket.exp_avg_sq_shard[there]
    rows[3, here] += 1


class _Unpickler(pickle.Unpickler):
    """Builds tensors, plain containers and the two classes, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (_MODULE, "DistributedFusedAdam"):
            return _CLASSES
        if module == _MODULE and name.rpartition(".")[2] in _CLASSES:
            return _CLASSES[name.rpartition(".")[2]]
        if module in ("builtins", "__builtin__") and name == "getattr":
            return _nested_class
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in (("torch", "device"), training.TENSOR_REBUILDER):
            return super().find_class(module, name)
        raise ValueError(f"gathered_states must hold only tensors and buckets, got {module}.{name}")


def _nested_class(owner: Any, name: str) -> type:
    """The protocol that `torch.save` uses spells a nested class as a call of `getattr`."""
    if owner is not _CLASSES or name not in _CLASSES:
        raise ValueError(f"gathered_states must hold only tensors and buckets, got {name}")
    return _CLASSES[name]


def _unpickled(blob: Tensor | bytearray) -> dict[str, Any]:
    if isinstance(blob, Tensor):
        tensor, blob = blob, bytearray(blob.numel())
        torch.frombuffer(blob, dtype=torch.uint8).copy_(tensor)
    restricted = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)
    return torch.load(io.BytesIO(blob), "cpu", restricted)
