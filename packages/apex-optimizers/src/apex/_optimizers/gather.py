"""Collects the tensors of an optimizer's step into checked batches, and changes nothing."""

from __future__ import annotations

from itertools import compress
from operator import is_, itemgetter
from typing import TYPE_CHECKING, Any, Hashable, NamedTuple, Sequence

from torch import Tensor

from apex._optimizers import counts, shards
from apex._optimizers.controls import Controls
from apex._optimizers.engine import Batch
from apex._optimizers.narrow import REMAINDERS, SCALES
from apex._optimizers.storage import MASTER

if TYPE_CHECKING:
    from apex._optimizers.base import FusedOptimizer, Group


class Part(NamedTuple):
    """Parameters of one group that one call of a rule updates."""

    params: Sequence[Tensor]
    batch: Batch
    # Whether this is the first step of these parameters.
    fresh: bool
    # How many of their group's steps they have missed, if any.
    missed: Any

    def counted(self, controls: Controls) -> Controls:
        """The group's `controls`, with the step count of these parameters."""
        if self.missed is None:
            return controls
        return controls._replace(step=counts.own(controls.step, self.missed))


class Gatherer:
    """Serves one step. Missing state is made, but only listed in `created`."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.optimizer = optimizer
        self.created: list[tuple[Tensor, dict[str, Any]]] = []
        self._owners = list(optimizer.state)
        self._states: list[Any] = list(optimizer.state.values())
        self._next, self._in_order = 0, True
        # Whether some parameter's count differs from its group's, and whether this step adds one.
        self.uneven, self._late = optimizer._uneven, optimizer._had_state or optimizer._idled
        self.joined: list[Group] = []

    def absentees(self, group: Group, parts: Sequence[Part]) -> tuple[list[Any], list[Any]]:
        """The states of the group's parameters that are in none of its `parts`, and of the rest."""
        size = sum([len(part.params) for part in parts])
        if size == len(group["params"]) or not self.optimizer._debiases(group):
            return [], []
        present = {id(param) for part in parts for param in part.params}
        known = dict(zip(map(id, self._owners), self._states))
        absent = {key for key in map(id, group["params"]) if key not in present and known.get(key)}
        return [known[key] for key in absent], [known[key] for key in present if key in known]

    def is_complete(self) -> bool:
        """Whether the parts so far hold every parameter that has state. It saves looking."""
        return self._in_order and self._next == len(self._owners) and not self.joined

    def parts(self, group: Group) -> list[Part]:
        """The parts of one group."""
        params = group["params"]
        grads: list[Any] = [param.grad for param in params]
        if list(map(type, grads)).count(Tensor) < len(grads):
            present = [grad is not None for grad in grads]
            params = list(compress(params, present))
            grads = list(compress(grads, present))
            if shards.has_dtensor(grads):
                grads = list(map(shards.placed_like, grads, params))
        # Hashing a tensor is slow, and state mostly lies in the order that it is asked for in.
        span = slice(self._next, self._next + len(params))
        self._next = span.stop
        if span.stop <= len(self._owners) and all(map(is_, params, self._owners[span])):
            states = self._states[span]
        else:
            self._in_order = False
            once = dict(zip(map(id, params), zip(params, grads)))  # One may be listed twice.
            params, grads = ([pair[at] for pair in once.values()] for at in (0, 1))
            states = list(map(self.optimizer.state.get, params))
        try:
            return self._split(group, False, params, grads, states)
        except (KeyError, TypeError):  # Some state is missing, or None.
            pass
        Batch([grads, params], ("grads", "params"))  # Refuses what no state can be made for.
        fresh, start = [], None
        for at, param in enumerate(params):
            known = {key: value for key, value in (states[at] or {}).items() if value is not None}
            new = self.optimizer._missing_state(group, param, known)
            fresh.append(self.optimizer._state_keys(group)[0] in new or SCALES in new)
            if fresh[-1] and self._late and self.optimizer._debiases(group):
                start = counts.all_so_far(group.get("step")) if start is None else start
                new.update(start)
            if new:
                self.created.append((param, new))
            states[at] = {**known, **new}
        if start:
            self.uneven = True
            self.joined.append(group)
        kinds = _partition(fresh, params, grads, states)
        return [part for new, some in kinds for part in self._split(group, new, *some)]

    def _split(self, group: Group, fresh: bool, *lists: list[Any]) -> list[Part]:
        optimizer = self.optimizer
        kinds = _partition(optimizer._split(group, lists[0], lists[2]), *lists)
        uneven = self.uneven and optimizer._debiases(group)
        if uneven:
            counts.rewind([state for state in lists[2] if state], group.get("step", 0))
            kinds = [(mark, lot) for mark, some in kinds for lot in _by_count(*some)]
        parts = []
        for _, (params, grads, states) in kinds:
            batch = _batch(optimizer._held_keys(group, params[0], states[0]), params, grads, states)
            missed = states[0].get(counts.MISSED) if uneven else None
            parts.append(Part(params, batch, fresh, missed))
        return parts


def _by_count(*lists: Sequence[Any]) -> list[list[list[Any]]]:
    """In the order of their first parameters, which is the same on every rank."""
    lots: dict[Hashable, list[int]] = {}
    for at, state in enumerate(lists[2]):
        lots.setdefault(counts.mark(state or {}), []).append(at)
    return [[[some[at] for at in lot] for some in lists] for lot in lots.values()]


def _partition(marks: list[Any] | None, *lists: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The entries of parallel lists that have each of the marks."""
    if not lists[0]:
        return []
    if marks is None or len(set(marks)) == 1:
        return [(marks and marks[0], lists)]
    masks = {kind: [mark == kind for mark in marks] for kind in sorted(set(marks), reverse=True)}
    return [(kind, [list(compress(some, mask)) for some in lists]) for kind, mask in masks.items()]


def _batch(keys: Sequence[str], *lists: list[Any]) -> Batch:
    params, grads, states = lists
    columns = [list(map(itemgetter(key), states)) for key in keys]
    if keys[0] == MASTER:
        names, owned = ("grads", *keys, "params"), range(1, 1 + len(keys))
        batch = Batch([grads, *columns, params], names, "u", owned)
    else:
        names, owned = ("grads", "params", *keys), range(2, 2 + len(keys))
        model = "u" if keys[-1] in REMAINDERS.values() else ""
        batch = Batch([grads, params, *columns], names, model, owned)
    batch.require_writable("ruuuuu")
    return batch
