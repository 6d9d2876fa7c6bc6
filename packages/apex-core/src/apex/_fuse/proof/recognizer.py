"""Proves that a module computes a known formula, without running it on data."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Generic, TypeVar

from torch import nn

from apex._core.compat.modules import is_parametrized
from apex._fuse import swap
from apex._fuse.proof.symbolic import Run
from apex._fuse.proof.terms import Term

Meaning = TypeVar("Meaning")
# A module may go back and forth between states, as a LoRA layer does in each step of DPO.
_MOST_STATES = 4


class Recognizer(Generic[Meaning]):
    """Tells what a module of one input, or a function of `count`, computes now, or gives None.

    `interpret` gets the term of each path through the `forward`, and all must mean the same. The
    answer is kept until something changes that the `forward` has read, so every call can ask.
    `casts` admits formulas that change dtypes, for a caller that finds the output's dtype itself.
    With a `rank`, which the caller checks, a module may unpack the shapes of its inputs.
    """

    def __init__(
        self,
        interpret: Callable[[Term], Meaning | None],
        count: int = 1,
        casts: bool = False,
        rank: int | None = None,
    ) -> None:
        self._interpret, self._count, self._casts, self._rank = interpret, count, casts, rank
        self._known: Any = weakref.WeakKeyDictionary()

    def __call__(self, subject: Any, method: Any = None) -> Meaning | None:
        """A `method` takes the place of the module's `forward`, and has `count` inputs."""
        is_module = isinstance(subject, nn.Module)
        if is_module and is_parametrized(subject):
            return None  # A proof reads the weight, which would run its parametrization once more.
        function = method or (swap.class_forward(subject) if is_module else None)
        try:
            known = self._known.get(subject, ())
        except TypeError:  # What cannot be kept here is neither a function nor a usual module.
            return None
        for proven, run, meaning in known:
            if proven is function and run.holds(subject):
                return meaning  # type: ignore[no-any-return]
        count = self._count if method or not is_module else 1
        run = Run(function, count, subject, self._rank) if is_module else Run(subject, count)
        meanings = [self._interpret(term) for term in run.results if self._casts or not run.casts]
        agreed = meanings and all(meaning == meanings[0] for meaning in meanings)
        meaning = meanings[0] if agreed else None
        self._known[subject] = [(function, run, meaning), *known[: _MOST_STATES - 1]]
        return meaning
