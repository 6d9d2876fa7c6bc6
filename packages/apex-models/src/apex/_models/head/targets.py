"""Tells which of a loss's targets are ignored, without making the GPU wait for the host.

The labels are copied to the host when the model's forward begins, so they have long arrived when
the loss needs them. That serves only if the targets are those labels, moved about and padded.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import compat
from apex._core.compat import subclasses
from apex._core.compat.tensors import version_of
from apex._models.tower import cuda
from apex._models.tower.packing.layout import spare_tokens
from apex._models.tower.packing.padded import Padded

IGNORED = -100
_MOVES = (Tensor.contiguous, Tensor.flatten, Tensor.reshape, Tensor.to, Tensor.view)


def copy_to_host(labels: Tensor) -> Callable[[], Tensor]:
    copy = labels.to("cpu", non_blocking=True, copy=True)
    arrived = torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None

    def on_host() -> Tensor:
        if arrived is not None:
            arrived.synchronize()
        return copy

    return on_host


class Marked(Tensor):
    """A tensor with its own values, of which more is known. Other subclasses are asked first."""

    _call: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, Marked) or kind is Tensor for kind in types):
            return NotImplemented
        return compat.outside_compiler(cls._call)(func, args, kwargs or {})


class _Counted(Marked):
    """Labels whose values are `on_host` too, unless they have changed since `version`."""

    on_host: Callable[[], Tensor]
    version: int

    @classmethod
    def _call(cls, func: Any, args: Any, kwargs: Any) -> Any:
        with subclasses.functions_disabled():
            result = func(*args, **kwargs)
            if args and is_counted(args[0]) and _only_moves(func, args, kwargs):
                if result.dtype is not torch.int64:
                    return result
                source, rest, shape = args[0].on_host, args[1:], result.shape
                if func in _MOVES:
                    return _marked(result, lambda: source().reshape(shape))
                return _marked(result, lambda: func(source(), *rest, **kwargs))
        return result


def is_counted(labels: Any) -> bool:
    return isinstance(labels, _Counted) and version_of(labels) == labels.version


def _only_moves(func: Any, args: Any, kwargs: Any) -> bool:
    if func is functional.pad:
        return kwargs.get("mode", "constant") == "constant" and kwargs.get("value") == IGNORED
    if func is Tensor.__getitem__:
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        return all(part is Ellipsis or isinstance(part, slice) for part in index)
    return func in _MOVES


def _marked(labels: Tensor, on_host: Callable[[], Tensor]) -> Tensor:
    marked = labels.as_subclass(_Counted)
    marked.on_host, marked.version = on_host, version_of(labels)
    return marked


def counted(labels: Any) -> Any:
    """`labels`, which are now being copied if they can be. A CUDA graph must serve any labels."""
    if type(labels) is not Tensor or labels.dtype is not torch.int64 or labels.is_inference():
        return labels
    if torch.cuda.is_current_stream_capturing() if labels.is_cuda else labels.device.type != "cpu":
        return labels
    return _marked(labels, copy_to_host(labels))


def plain_and_copy(target: Any) -> tuple[Tensor, Tensor | None]:
    """`target` as a plain tensor, and its copy on the host, if there is one."""
    plain = target.as_subclass(Tensor) if isinstance(target, _Counted) else target
    return plain, target.on_host() if is_counted(target) else None


def labelled(x: Tensor, target: Tensor, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens that have a target, those targets, and their places. `target` is on the host.

    Ignored copies of a token fill the last tile, so that the products have few shapes.
    """
    places = (target != ignored).nonzero().flatten()
    spare = spare_tokens(len(places)) if len(places) else 8
    is_padded = isinstance(x, Padded)
    kept = (x.held.index >= 0).nonzero().flatten() if is_padded else places  # type: ignore[attr-defined]
    kept = kept if is_padded or len(kept) else places.new_zeros(1)
    fillers = kept[torch.arange(spare, device="cpu") % len(kept)] if len(kept) else places[:0]
    targets = functional.pad(target[places], (0, len(fillers)), value=ignored)
    chosen = torch.cat((places, fillers))
    rows = x.tokens_at(chosen) if is_padded else x.index_select(0, cuda.upload(chosen, x.device))  # type: ignore[attr-defined]
    return rows, cuda.upload(targets, x.device), places
