"""Remembers the launch that served a call, so that a call like it skips checks and planning.

Those cost more host time than a small kernel takes on the GPU.
"""

from __future__ import annotations

from operator import itemgetter
from typing import Any, Callable, Hashable, Sequence

import torch

from apex._core import compat, modes
from apex._core.compat.state import dispatch_mode_count, in_forward_ad
from apex._core.options import is_fixed

MOST_KEYS = 4096
# Layers of different widths that take one input share a key, and planning one costs up to 1 ms.
MOST_FOR_A_KEY = 64

_known: dict[Hashable, list[tuple[Callable[..., bool], Callable[..., Any], Launch]]] = {}
_is_grad_enabled = torch.is_grad_enabled


class Launch:
    """An operator's `Forward` or `Backward`, with what it was made for."""

    def __init__(self, options: Any, needs: Sequence[Any], run: Callable[..., Any]) -> None:
        self.options = options
        self.needs = needs
        self.recorded = any(needs)
        self.run = run
        # The shape, dtype and device of each tensor that forward saved.
        self.saved: Any = None
        # The results after the first, if all are None. Autograd would spend 1 us on each.
        self.absent: tuple[None, ...] = ()


def find(owner: Hashable, options: Hashable, tensors: Sequence[Any]) -> Launch | None:
    """The launch for tensors like these, of which the first is not None. For eager calls only."""
    try:
        key = (owner, options, tensors[0].shape, _is_grad_enabled(), *map(type, tensors))
        candidates = _known.get(key)
    except (AttributeError, TypeError, RuntimeError):  # Such arguments have never launched.
        return None
    if candidates is not None and not (in_forward_ad() or dispatch_mode_count()):
        for matches, given, launch in candidates:
            if matches(*given(tensors)):
                return launch
    return None


def add(owner: Hashable, options: Hashable, tensors: Sequence[Any], launch: Launch) -> None:
    if tensors[0] is None or not is_fixed(options):
        return
    if len(_known) >= MOST_KEYS:
        forget()
    key = (owner, options, tensors[0].shape, _is_grad_enabled(), *map(type, tensors))
    # The key fixes which tensors are None. For a single place, only a slice gives a sequence.
    places = [place for place, tensor in enumerate(tensors) if tensor is not None]
    given = itemgetter(*places) if places[1:] else itemgetter(slice(1))
    guard = modes.call_guard(given(tensors))
    _known[key] = [(guard, given, launch), *_known.get(key, ())[: MOST_FOR_A_KEY - 1]]


def forget() -> None:
    _known.clear()


def aligning(run: Callable[..., Any], start: int, tensors: Sequence[Any]) -> Callable[..., Any]:
    """`run`, for tensors like these, of which those from `start` on begin on a 16-byte boundary.

    Forward made them so, but a hook on saved tensors may hand them back anywhere.
    """
    places = [at for at in range(start, len(tensors)) if tensors[at] is not None]

    def run_aligned(*given: Any) -> Any:
        for at in places:
            if given[at].data_ptr() & 15:
                given = (*given[:at], _moved(given[at]), *given[at + 1 :])
        return run(*given)

    return run_aligned if places else run


def _moved(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, which a launch has been planned for."""
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    memory = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return memory.clone().as_strided(shape, strides)


def without_autocast(run: Callable[..., Any], tensor: torch.Tensor) -> Callable[..., Any]:
    """`run`, for calls in the present mode, with autocast off on the device of `tensor`."""
    if modes.autocast_dtype(tensor) is None:
        return run
    device = tensor.device.type

    def run_without_autocast(*tensors: Any) -> Any:
        dtype = compat.autocast_dtype(device)
        compat.set_autocast(device, None)
        try:
            return run(*tensors)
        finally:
            compat.set_autocast(device, dtype)

    return run_without_autocast
