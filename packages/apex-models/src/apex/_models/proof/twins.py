"""Runs a proof that tries a module's code on a small twin."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

from apex._fuse.rule import Unproven


def objection_to(proof: Callable[..., None], *arguments: Any) -> str | None:
    """Why `proof(*arguments)` fails, if it does."""
    # A new thread is in none of the caller's modes, such as autocast or checkpointing.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(proof, *arguments).exception()
    if error is None:
        return None
    if isinstance(error, Unproven):
        return str(error)
    return f"its forward needs more than its weights and constants ({error!r})"
