"""Recognizes a call that has run kernels before, so that it skips checks, dispatch and planning.

Those cost more host time than a small kernel takes on the GPU.
"""

from __future__ import annotations

from typing import Any, Callable, Generic, Hashable, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from apex._core import compat, modes
from apex._core.errors import KernelUnavailable

Prepared = TypeVar("Prepared")

MOST_KEYS = 4096
MOST_FOR_A_KEY = 8
# They stand for absent tensors. A guard wants each of its tensors to be another object.
_SECOND, _THIRD, _FOURTH, _FIFTH = (
    torch.empty(0, dtype=torch.bool, device="cpu") for _ in range(4)
)


def require_kernels(*tensors: Tensor | None) -> None:
    """Decline what PyTorch's operators see to and a kernel would miss."""
    if forward_ad._current_level >= 0:
        raise KernelUnavailable("kernels have no forward-mode derivatives")
    if not all(tensor is None or compat.has_storage(tensor) for tensor in tensors):
        raise KernelUnavailable("kernels cannot take batched gradients")


class Repeats(Generic[Prepared]):
    """What was prepared for a key and for tensors of given types, dtypes, devices and strides."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[tuple[Callable[..., bool], Prepared]]] = {}

    def find(self, key: Hashable, first: Tensor, b: Any, c: Any, d: Any, e: Any) -> Prepared | None:
        """All tensors but the first may be None. Not for use under torch.compile."""
        if (
            not modes.on_nvidia_gpu(first)
            or torch._C._get_tracing_state()
            or compat.in_function_transform()
            or forward_ad._current_level >= 0
        ):
            return None
        for matches, prepared in self._known.get((key, first.shape), ()):
            if matches(
                first,
                _SECOND if b is None else b,
                _THIRD if c is None else c,
                _FOURTH if d is None else d,
                _FIFTH if e is None else e,
            ):
                return prepared
        return None

    def add(self, prepared: Prepared, key: Hashable, first: Tensor, *others: Tensor | None) -> None:
        if len(self._known) >= MOST_KEYS:
            self._known.clear()
        absent = (_SECOND, _THIRD, _FOURTH, _FIFTH)
        tensors = [first, *(a if other is None else other for a, other in zip(absent, others))]
        earlier = self._known.get((key, first.shape), [])[: MOST_FOR_A_KEY - 1]
        self._known[key, first.shape] = [(compat.metadata_guard(tensors), prepared), *earlier]
