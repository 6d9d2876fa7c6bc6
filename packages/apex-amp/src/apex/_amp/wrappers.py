"""Finds the data-parallel wrappers around amp's models, and asks them whether they reduce."""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any, Container

from torch import nn

from apex._amp.state import world_size

pytorch_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


def search() -> None:
    """A model's `forward` sees PyTorch's wrapper too, but not if compiled or before PyTorch 2.0."""
    if world_size() > 1:
        kind = nn.parallel.DistributedDataParallel
        pytorch_wrappers.update([each for each in gc.get_objects() if issubclass(type(each), kind)])


def leave_unreduced(params: Container[int]) -> bool:
    """Whether the backward pass that begins leaves the parameters with these ids to their rank."""
    ours = sys.modules.get("apex.parallel.distributed")
    idle = [] if ours is None else ours._not_reducing()
    # PyTorch's decides in forward, unless it is compiled whole.
    idle += [
        wrapper
        for wrapper in pytorch_wrappers
        if not getattr(wrapper, "require_forward_param_sync", True)
        or not getattr(wrapper, "require_backward_grad_sync", True)
    ]
    return any(id(param) in params for wrapper in idle for param in wrapper.parameters())
