"""Finds out, by timing both, whether replayed passes are faster than the watched ones were.

A replayed layer's arguments, results and gradients are copied. Where the GPU seldom waits for the
host, that costs more than the graphs save.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._models.tower import cuda

TIMED_REPLAYS = 3
# Graphs hold memory of their own, so they must do better than a tie.
_MOST_OF_EAGER = 0.99


def trained_result(found: Any) -> Any:
    """The first tensor that a layer has returned, if it has a backward."""
    result = found[0] if isinstance(found, (tuple, list)) and found else found
    return result if isinstance(result, Tensor) and result.grad_fn is not None else None


class Trial:
    """Times passes of one `route`, from the first layer's result until its gradient arrives.

    That leaves out loading data, the optimizer, and whatever else a loop does in only some steps.
    """

    def __init__(self, route: Any) -> None:
        self.route = route
        self._tokens: dict[int, int] = {}  # By the layer's place.
        self._eager: list[cuda.Stopwatch] = []
        self._replayed: list[cuda.Stopwatch] = []

    def fits(self, place: int, tokens: int) -> bool:
        """Whether a layer has as many tokens as before. A later one's may change alone."""
        return self._tokens.setdefault(place, tokens) == tokens

    def time(self, found: Any, replayed: bool) -> None:
        """`found` is what the first layer has just returned."""
        result = trained_result(found)
        if result is not None:
            watch = cuda.Stopwatch(result.device)
            result.grad_fn.register_prehook(lambda grads: watch.stop())
            (self._replayed if replayed else self._eager).append(watch)

    def is_over(self) -> bool:
        return len(self._replayed) == TIMED_REPLAYS

    def is_lost(self) -> bool:
        """Waits for the GPU. A disturbance only ever adds time, so the best passes count."""
        eager, replayed = (
            [watch.milliseconds() for watch in watches if watch.has_stopped]
            for watches in (self._eager, self._replayed)
        )
        return bool(eager and replayed) and min(replayed) > _MOST_OF_EAGER * min(eager)
