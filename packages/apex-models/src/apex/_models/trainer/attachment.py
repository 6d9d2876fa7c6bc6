"""Remembers what we have set on a trainer and its parts, so that `apex.unfuse` can take it off."""

from __future__ import annotations

from typing import Any

_KEY, _ABSENT = "_apex_attached", object()


def attach(trainer: Any, owner: Any, name: str, value: Any) -> None:
    vars(trainer).setdefault(_KEY, []).append((owner, name, vars(owner).get(name, _ABSENT), value))
    setattr(owner, name, value)


def detach(trainer: Any) -> None:
    """What somebody has wrapped since stays in place."""
    for owner, name, before, value in reversed(vars(trainer).pop(_KEY, [])):
        if vars(owner).get(name) is value:
            delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


def detach_twin(twin: Any, trainer: Any) -> None:
    """`twin` is a copy of `trainer`. The parts that they share stay as they are."""
    entries = vars(twin).get(_KEY, [])
    vars(twin)[_KEY] = [(twin, *rest) for owner, *rest in entries if owner is trainer]
    detach(twin)
