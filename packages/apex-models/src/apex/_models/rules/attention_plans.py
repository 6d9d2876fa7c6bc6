"""Keeps attention whose lengths change from batch to batch away from cuDNN.

cuDNN plans each new shape for longer than a step takes. Flash attention needs no plan, and serves
a call without a mask. The choice for a shape never changes, so a recomputed layer makes it again.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch
from torch import nn

from apex._core import compat
from apex._fuse.rule import is_plain
from apex._models.tower import cuda

MOST_SHAPES = 3  # Those of a first trial, of a usual batch and of an epoch's last.
_planned: weakref.WeakKeyDictionary[nn.Module, set[Any]] = weakref.WeakKeyDictionary()


def _is_one_too_many(module: nn.Module, q: Any, k: Any) -> bool:
    if not (module.training and is_plain(q) and is_plain(k)) or q.shape[-2] >= cuda.LONG:
        return False
    shapes, shape = _planned.setdefault(module, set()), (q.shape, k.shape)
    if len(shapes) < MOST_SHAPES:
        shapes.add(shape)
    return shape not in shapes


def without_new_plans(call: Callable[[], Any], module: nn.Module, q: Any, k: Any) -> Any:
    """`call()`, which is PyTorch's attention without a mask."""
    switches = torch.backends.cuda
    if compat.TORCH_VERSION < (2, 5) or not _is_one_too_many(module, q, k):
        return call()
    if not (switches.cudnn_sdp_enabled() and switches.flash_sdp_enabled()):
        return call()
    switches.enable_cudnn_sdp(False)
    try:
        return call()
    finally:
        switches.enable_cudnn_sdp(True)
