"""Writes a checkpoint in Apex's format 1, from the format's description."""

import io
import sys
from unittest import mock

import torch

MODULE = "apex.contrib.optimizers.distributed_fused_adam"


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class DistributedFusedAdam:
    class StateBucket(Plain):
        pass

    class ParameterFragment(Plain):
        pass


Bucket, Fragment = DistributedFusedAdam.StateBucket, DistributedFusedAdam.ParameterFragment
DistributedFusedAdam.__module__ = Bucket.__module__ = Fragment.__module__ = MODULE


def local_dicts(saved, ranks, shard_size=48, remainders=False):
    """A format 2 checkpoint, laid end to end in buckets that cut through parameters."""
    entries = {key: entry for key, entry in saved["state"].items() if key != "step"}
    flats = {
        name: torch.cat([_in_memory_order(entry[name]) for entry in entries.values()])
        for name in ("param", "exp_avg", "exp_avg_sq")
    }
    size = shard_size * ranks
    shards = {
        name: torch.nn.functional.pad(flat, (0, -len(flat) % size)).view(-1, ranks, shard_size)
        for name, flat in flats.items()
    }
    for rank in range(ranks):
        state, start = {"step": saved["state"]["step"], "buckets": []}, 0
        for master, m, v in zip(*(whole[:, rank].clone() for whole in shards.values())):
            held = {"params_shard": master}
            if remainders:
                low = master.view(torch.int32).short()
                held = {"params_shard": None, "param_remainders_shard": low}
            state["buckets"].append(
                Bucket(**held, exp_avg_shard=m, exp_avg_sq_shard=v, dtype=m.dtype, fragments=[])
            )
        for key, entry in entries.items():
            stop, state[key] = start + entry["param"].numel(), {"fragments": []}
            for number in range(start // size, (stop - 1) // size + 1):
                first = number * size + rank * shard_size
                low, high = max(start, first), min(stop, first + shard_size)
                own = [(low - at, high - at) if high > low else None for at in (first, start)]
                fragment = Fragment(bucket_id=number, in_local_shard=high > low)
                fragment.shard_range, fragment.shard_param_range = own
                state[key]["fragments"].append(fragment)
                state["buckets"][number].fragments.append(fragment)
            start = stop
        yield {"state": state, "param_groups": saved["param_groups"]}


def as_bytes(value):
    file = io.BytesIO()
    with mock.patch.dict(sys.modules, {MODULE: sys.modules[__name__]}):
        torch.save(value, file)
    return bytearray(file.getvalue())


def gathered(parts):
    blobs = [torch.frombuffer(as_bytes(part), dtype=torch.uint8) for part in parts]
    return {"gathered_states": blobs, "format": 1}


def _in_memory_order(tensor):
    last = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return (tensor.permute(0, 2, 3, 1) if last else tensor).flatten()
