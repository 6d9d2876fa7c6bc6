"""What we know of the libraries that shard a model: PyTorch's FSDP, and DeepSpeed."""

from __future__ import annotations

import sys
from typing import Any

from apex._fuse.proof import source

_FSDP = "torch.distributed.fsdp"


def is_sharded(module: Any) -> bool:
    """Whether FSDP2 gathers weights around the module's calls."""
    return isinstance(module, getattr(sys.modules.get(_FSDP), "FSDPModule", ()))


def is_hook(hook: Any) -> bool:
    """FSDP's hooks gather and free weights, and take any shape of input."""
    owner = type(getattr(hook, "__self__", None)).__module__
    return owner.startswith(_FSDP) or source.home(hook).startswith(_FSDP)


def only_waits(hook: Any) -> bool:
    """Whether a tensor's hook only waits for backward to begin, and so needs no gradient."""
    return is_hook(hook) or source.home(hook).startswith("deepspeed.")


def is_partitioned(weight: Any) -> bool:
    """Whether DeepSpeed's ZeRO-3 holds the weight's values, and lends them only to its module."""
    return hasattr(weight, "ds_status")
