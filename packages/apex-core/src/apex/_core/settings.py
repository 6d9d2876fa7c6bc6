"""Environment variables that are switches. `docs/settings.md` lists every setting."""

from __future__ import annotations

import os


def switch(name: str) -> bool:
    """Read an on/off variable, which is off when unset."""
    value = os.environ.get(name, "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"{name} must be 1 or 0, got {os.environ[name]!r}")
