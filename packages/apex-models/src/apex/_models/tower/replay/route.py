"""What is known of the passes whose first layer gets arguments of one form."""

from __future__ import annotations

from collections import Counter
from operator import is_not
from typing import Any, Callable

import torch
from torch import nn

from apex._core import compat
from apex._fuse.rule import Unproven
from apex._fuse.swap import fusion_of
from apex._models.proof.conduct import Conduct
from apex._models.proof.snapshot import versions
from apex._models.tower import cuda
from apex._models.tower.arguments import flatten
from apex._models.tower.packing.batch import Size
from apex._models.tower.replay.call import Call, describe, describe_result
from apex._models.tower.replay.ladder import Ladder
from apex._models.tower.replay.trial import trained_result

BUSY = "the GPU does not wait for the host, so graphs would gain nothing"
_CHANGES = "a layer changes its own attributes, or records something, from call to call"


class _Waits:
    """The GPU waits if it has done all that came before a layer by the time that is issued.

    Backward counts apart, since a forward may hide behind earlier work, such as an encoder's.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._forward, self._backward = Counter(), Counter()  # type: ignore[var-annotated]
        self._has_begun: Callable[[], bool] | None = None  # The latest layer's backward.

    def watch(self, eager: Callable[[], Any]) -> Any:
        has_begun, found = cuda.marker(self._device), eager()
        self._forward[has_begun()] += 1
        result = trained_result(found)
        if result is not None:
            result.grad_fn.register_prehook(self._look)
        return found

    def _look(self, grads: Any) -> None:
        if self._has_begun is not None:
            self._backward[self._has_begun()] += 1
        self._has_begun = cuda.marker(self._device)

    def are_usual(self) -> bool:
        forward, backward = self._forward, self._backward
        return forward[True] >= forward[False] or backward[True] > backward[False]


class Route:
    def __init__(self, key: Any, watched: int, known_code_only: bool) -> None:
        self.key, self._watched, self._known_code_only = key, watched, known_code_only
        self.calls: dict[int, Call] = {}  # By the layer's place.
        self.passes = 0
        self.refusal: str | None = None
        self.ladder = Ladder()
        self.busy_tokens = 0  # So many kept the GPU busy. At half of that, we look again.
        self._waits: dict[tuple[int, int], _Waits] = {}  # By pass and tokens.

    @property
    def is_watching(self) -> bool:
        return self.passes <= self._watched

    @property
    def is_due(self) -> bool:
        """Whether the next pass is to be replayed."""
        return self.passes >= self._watched and self.refusal is None

    def begin(self) -> None:
        self.passes += 1
        if self.passes == self._watched - 1:
            busy = [tokens for (_, tokens), waits in self._waits.items() if not waits.are_usual()]
            idle = [tokens for (_, tokens), waits in self._waits.items() if waits.are_usual()]
            if busy and max(idle, default=0) <= min(busy) and len(busy) > len(idle):
                self.refuse_as_busy(BUSY, min(busy))
            elif busy and max(idle) < min(busy):
                self.ladder.ceiling = min(busy)

    def refuse_as_busy(self, reason: str, tokens: int) -> None:
        self.refusal, self.busy_tokens = reason, tokens

    def watch(
        self,
        place: int,
        layer: nn.Module,
        forward: Any,
        eager: Callable[[], Any],
        given: Any,
        size: Size | None,
    ) -> Any:
        """Run a call eagerly, and note how it went. `given` is its `args` and `kwargs`."""
        left = self._watched - self.passes
        form, tensors = describe(flatten(*given, deep=True), size)
        x = tensors[0]
        if left > 1 or self.refusal is not None:
            if not 1 < left <= 3:
                return eager()
            key = self.passes, x.shape[:-1].numel()
            return self._waits.setdefault(key, _Waits(x.device)).watch(eager)
        outcomes = fusion_of(layer).report.outcomes  # type: ignore[union-attr]
        call, conduct, counted = self.calls.get(place), Conduct(), outcomes.copy()
        held = call is not None and call.holds()
        buffers = [(t, t.clone()) for t in call.weights.buffers()] if call and held else []
        before = versions(tensors)
        found = conduct.watch(eager, x.device)
        try:
            _check_conduct(conduct, self._known_code_only)
            after, now = describe(flatten(*given, deep=True), size)
            if versions(tensors) != before or after != form or any(map(is_not, now, tensors)):
                raise Unproven("a layer writes to its arguments")
            if left:
                self.calls[place] = Call(
                    layer, forward, form, describe_result(found, size)[0], conduct
                )
            elif call is None or call.form != form:
                self.calls.pop(place, None)
            elif not (held and call.holds()):
                raise Unproven(_CHANGES)
            elif not all(torch.allclose(*pair, 0, 0, True) for pair in buffers):
                raise Unproven("a layer writes to its buffers")
            else:
                call.autocast, call.outcomes = (
                    compat.autocast_dtype(x.device.type),
                    outcomes - counted,
                )
        except Unproven as reason:
            self.refusal = str(reason)
        return found


def _check_conduct(conduct: Conduct, known_code_only: bool) -> None:
    if conduct.objection is not None:
        raise Unproven(conduct.objection)
    if known_code_only and conduct.stranger is not None:
        raise Unproven(f"a layer runs code of {conduct.stranger}; pass graphs=True to try it")
