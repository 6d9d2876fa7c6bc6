"""Reads environment variables. `docs/settings.md` lists every setting."""

from __future__ import annotations

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Choice:
    """A variable that takes one of a few words, by default the first. Calling it reads it."""

    name: str
    words: tuple[str, ...]

    def __call__(self) -> str:
        value = os.environ.get(self.name, "").strip().lower() or self.words[0]
        if value not in self.words:
            words = f"{', '.join(self.words[:-1])} or {self.words[-1]}"
            raise ValueError(f"{self.name} must be {words}, got {os.environ[self.name]!r}")
        return value


def switch(name: str, default: bool = False) -> bool:
    """Read an on/off variable."""
    value = os.environ.get(name, "").strip().lower() or str(int(default))
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("0", "false", "no", "off"):
        return False
    raise ValueError(f"{name} must be 1 or 0, got {os.environ[name]!r}")
