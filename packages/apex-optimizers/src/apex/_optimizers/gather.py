"""Collects the tensors of an optimizer's step into checked batches, and changes nothing."""

from __future__ import annotations

from itertools import compress
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from torch import Tensor

from apex._optimizers import shards
from apex._optimizers.checkpoints import MASTER
from apex._optimizers.engine import Batch
from apex._optimizers.layout import HALF_DTYPES

if TYPE_CHECKING:
    from apex._optimizers.base import FusedOptimizer


class Part(NamedTuple):
    """Parameters of one group that one call of a rule updates."""

    params: Sequence[Tensor]
    batch: Batch
    # Whether this is the first step of these parameters.
    fresh: bool


class Gatherer:
    """Serves one step. Missing state is made, but only listed in `created`."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.optimizer = optimizer
        self.created: list[tuple[Tensor, dict[str, Tensor]]] = []
        self._owners, self._states = list(optimizer.state), list(optimizer.state.values())
        self._next = 0

    def parts(self, params: Sequence[Tensor]) -> list[Part]:
        """The parts of one group."""
        grads: list[Any] = [param.grad for param in params]
        if list(map(type, grads)).count(Tensor) < len(grads):
            present = [grad is not None for grad in grads]
            params = list(compress(params, present))
            grads = list(compress(grads, present))
            if shards.has_dtensor(grads):
                grads = list(map(shards.placed_like, grads, params))
        parts = []
        for _, some in _partition(self.optimizer._split(params), params, grads):
            parts += self._with_state(*some)
        return parts

    def _with_state(self, params: list[Tensor], grads: list[Tensor]) -> list[Part]:
        optimizer = self.optimizer
        mastered = optimizer.master_weights and params[0].dtype in HALF_DTYPES
        keys = (MASTER, *optimizer._STATE) if mastered else optimizer._STATE
        states = self._look_up(params)
        try:
            return [_part(keys, False, params, grads, states)]
        except (KeyError, TypeError):  # Some state is missing, or None.
            pass
        Batch([grads, params], ("grads", "params"))  # Refuses what no state can be made for.
        fresh = []
        for at, param in enumerate(params):
            known = {key: value for key, value in (states[at] or {}).items() if value is not None}
            new = {key: optimizer._new_state(param, key) for key in keys if key not in known}
            if new:
                self.created.append((param, new))
            states[at] = {**known, **new}
            fresh.append(optimizer._STATE[0] in new)
        return [_part(keys, new, *some) for new, some in _partition(fresh, params, grads, states)]

    def _look_up(self, params: list[Tensor]) -> list[Any]:
        """Hashing a tensor is slow, and state mostly lies in the order that it is asked for in."""
        span = slice(self._next, self._next + len(params))
        self._next = span.stop
        if span.stop <= len(self._owners) and all(map(is_, params, self._owners[span])):
            return self._states[span]
        return list(map(self.optimizer.state.get, params))


def _partition(marks: list[bool] | None, *lists: Sequence[Any]) -> list[tuple[bool, Any]]:
    """The marked entries of parallel lists, and the unmarked ones, where there are any."""
    if not lists[0]:
        return []
    if marks is None or len(set(marks)) == 1:
        return [(marks is not None and marks[0], lists)]
    return [
        (wanted, [[x for x, mark in zip(some, marks) if mark == wanted] for some in lists])
        for wanted in (True, False)
    ]


def _part(keys: Sequence[str], fresh: bool, *lists: list[Any]) -> Part:
    params, grads, states = lists
    columns = [[state[key] for state in states] for key in keys]
    if keys[0] == MASTER:
        names, owned = ("grads", *keys, "params"), range(1, 1 + len(keys))
        batch = Batch([grads, *columns, params], names, "u", owned)
    else:
        names, owned = ("grads", "params", *keys), range(2, 2 + len(keys))
        batch = Batch([grads, params, *columns], names, "", owned)
    batch.require_writable("ruuuu")
    return Part(params, batch, fresh)
