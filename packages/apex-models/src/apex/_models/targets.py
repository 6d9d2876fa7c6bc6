"""Bounds how many of a loss's targets are not ignored, without making the GPU wait for the host.

The labels are counted when the model's forward begins, so the count has long arrived when the loss
needs it. It holds for the targets only if they are those labels, moved about and padded.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import compat
from apex._core.compat import subclasses
from apex._core.compat.tensors import version_of

IGNORED = -100
_MOVES = (Tensor.contiguous, Tensor.flatten, Tensor.reshape, Tensor.to, Tensor.view)


class _Count:
    def __init__(self, labels: Tensor) -> None:
        self._count, self._arrived = (labels != IGNORED).sum().to("cpu", non_blocking=True), None
        if labels.is_cuda:
            self._arrived = torch.cuda.current_stream(labels.device).record_event()

    def __int__(self) -> int:
        if self._arrived is not None:
            self._arrived.synchronize()
        return int(self._count)


class _Counted(Tensor):
    """Labels of which at most `bound` are not ignored, unless they have changed since `version`."""

    bound: _Count
    version: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return compat.outside_compiler(cls._call)(func, types, args, kwargs or {})

    @classmethod
    def _call(cls, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        with subclasses.functions_disabled():
            result = func(*args, **kwargs)
            if args and _is_counted(args[0]) and _adds_no_target(func, args, kwargs):
                return _marked(result, args[0].bound) if result.dtype is torch.int64 else result
        return result


def _is_counted(labels: Any) -> bool:
    return isinstance(labels, _Counted) and version_of(labels) == labels.version


def _adds_no_target(func: Any, args: Any, kwargs: Any) -> bool:
    if func is functional.pad:
        return kwargs.get("mode", "constant") == "constant" and kwargs.get("value") == IGNORED
    if func is Tensor.__getitem__:
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        return all(part is Ellipsis or isinstance(part, slice) for part in index)
    return func in _MOVES


def _marked(labels: Tensor, bound: _Count) -> Tensor:
    marked = labels.as_subclass(_Counted)
    marked.bound, marked.version = bound, version_of(labels)
    return marked


def counted(labels: Any) -> Any:
    """`labels`, which are now being counted if they can be. A CUDA graph must serve any count."""
    if type(labels) is not Tensor or labels.dtype is not torch.int64 or labels.is_inference():
        return labels
    if torch.cuda.is_current_stream_capturing() if labels.is_cuda else labels.device.type != "cpu":
        return labels
    return _marked(labels, _Count(labels))


def with_bound(target: Any, ignore_index: int) -> tuple[Tensor, int | None]:
    """`target` as a plain tensor, and the most of it that is not ignored, if that is known."""
    known = _is_counted(target) and ignore_index == IGNORED
    plain = target.as_subclass(Tensor) if isinstance(target, _Counted) else target
    return plain, int(target.bound) if known else None
