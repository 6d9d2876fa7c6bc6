"""Which distribution has which module, and whether importing a family checks its guards."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Iterator

# The distribution of each public module. `nox -s generate` writes the table.
with open(os.path.join(os.path.dirname(__file__), "modules.json"), "rb") as _file:
    MODULES: dict[str, str] = json.load(_file)

_enforcing_guards = True


def guards_are_enforced() -> bool:
    return _enforcing_guards


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """For builds and the doctor, which import a family in order to judge its guards themselves."""
    global _enforcing_guards
    before, _enforcing_guards = _enforcing_guards, False
    try:
        yield
    finally:
        _enforcing_guards = before
