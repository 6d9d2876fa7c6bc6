"""How a build fails."""

from __future__ import annotations

import contextlib
from typing import Iterator


class BuildError(Exception):
    """`reason` is one line for tables and import errors; `log` is the compiler's output."""

    def __init__(self, reason: str, remedy: str = "", log: str = "") -> None:
        super().__init__(f"{log}\n{reason}. {remedy}".strip())
        self.reason, self.remedy, self.log = reason, remedy, log


@contextlib.contextmanager
def without_traceback() -> Iterator[None]:
    """End the process with the message alone, since the user's set-up is at fault."""
    try:
        yield
    except BuildError as error:
        raise SystemExit(f"apex-kernels: {error}") from None
