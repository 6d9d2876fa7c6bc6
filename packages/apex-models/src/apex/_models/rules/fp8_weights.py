"""The FP8 weights of one model, and the rounded copies of those that are frozen.

A copy spares most of the rounding, which is a fixed cost of each step. It changes no result.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._fuse.options import Options
from apex._fuse.parts.linear import FP8
from apex._fuse.rule import public
from apex._fuse.swap import count, fusion_of
from apex._models.tower import cuda

FP8_WEIGHT = "apex.fused_dense:Fp8Weight"
_MOST_TOKENS = 8192  # Beyond, the rounding is under 3% of a step, and activations need the room.
_MOST_SHARE = 0.25  # Of the free memory.


@functools.lru_cache(maxsize=None)
def _counted() -> Any:
    class Counted(public(FP8_WEIGHT)):  # type: ignore[misc]
        def suits(self, x: Tensor) -> bool:
            objection = self.objection(x)
            count(self.layer, FP8, objection)
            if objection is None:
                self.copy = self.weights.copy_for(self.layer, self, x)
            return objection is None

    return Counted


class Weights:
    made = 0  # The bytes of all copies so far, which no later step needs again.

    def __init__(self, options: Options) -> None:
        self.always = options.fp8 == "always"
        # By layer: the weight's shape and device and its copy, or None.
        self.copies: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._bytes = 0
        # Settled once, since a recomputed layer must save what it saved before.
        self._keeps: bool | None = None if options.memory is None else False

    def add(self, layer: nn.Module, weight: Tensor) -> None:
        if not weight.requires_grad:
            self.copies[layer] = None
            self._bytes += 2 * weight.numel()

    def formatted(self, layer: nn.Module, stored: Any) -> Any:
        weight = _counted()(stored, self.always)
        weight.layer, weight.weights = layer, self
        return weight

    def _has_room(self, x: Tensor) -> bool:
        """Under checkpointing, the memory plan makes do with what is left."""
        if not (modes.is_checkpointing() and cuda.has_memory(x.device)):
            return False
        state = cuda.memory(x.device)
        free = min(state.free + state.reserved, state.allowed) - state.allocated
        return x.shape[:-1].numel() <= _MOST_TOKENS and self._bytes <= _MOST_SHARE * free

    def copy_for(self, layer: nn.Module, weight: Any, x: Tensor) -> Tensor | None:
        """That of an `Fp8Weight`, for a call that is to run in FP8."""
        if self._keeps is None and torch.is_grad_enabled():
            self._keeps = self._has_room(x)
        if not self._keeps or layer not in self.copies or weight.stored.requires_grad:
            return None
        form, known = (weight.stored.shape, weight.stored.device), self.copies[layer]
        if known is None or known[0] != form:
            if cuda.is_capturing() or torch.is_inference_mode_enabled():
                return None
            known = self.copies[layer] = form, weight.blank_copy()
            Weights.made += known[1].numel()
        return known[1]  # type: ignore[no-any-return]


def copies_in(layer: nn.Module) -> Iterator[Tensor]:
    for module in layer.modules():
        offer = getattr(fusion_of(module), "offers", {}).get(FP8)
        known = offer and offer.part.__self__.copies.get(module)
        if known:
            yield known[1]
