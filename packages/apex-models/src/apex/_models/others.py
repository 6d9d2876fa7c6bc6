"""The public functions of other families, where those are installed."""

from __future__ import annotations

import functools
from typing import Any

from apex._core.family import resolve
from apex._core.swap import Unproven


@functools.lru_cache(maxsize=None)
def public(path: str) -> Any:
    """What "module:name" names. Raises `Unproven`, with the remedy, if its family is absent."""
    try:
        return resolve(path)
    except (ModuleNotFoundError, AttributeError) as error:  # Absent, or of another release.
        raise Unproven(str(error)) from None
