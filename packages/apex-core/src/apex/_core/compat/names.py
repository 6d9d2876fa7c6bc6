"""Finds private PyTorch names, and keeps a list of them for the test that each one resolves."""

from __future__ import annotations

import importlib
from typing import Any, NoReturn

import torch

TORCH_VERSION = tuple(int(part) for part in str(torch.__version__).split(".")[:2])

# Every private name that this PyTorch is expected to have.
EXPECTED: list[Private] = []


class Private:
    """A private name, written `module:attribute`, which exists from `since` to before `until`."""

    def __init__(
        self, path: str, since: tuple[int, int] = (1, 12), until: tuple[int, int] = (99, 0)
    ) -> None:
        self.path = path
        self.expected = since <= TORCH_VERSION < until
        if self.expected:
            EXPECTED.append(self)

    def get(self) -> Any:
        """Import the module, and return the attribute's present value."""
        module, _, attributes = self.path.partition(":")
        try:
            found = importlib.import_module(module)
            for attribute in attributes.split("."):
                found = getattr(found, attribute)
        except (ImportError, AttributeError):
            self._complain()
        return found

    def function(self) -> Any:
        """The function itself. If it is gone, calling it fails, and importing us does not."""
        try:
            return self.get()
        except RuntimeError:
            return self._complain

    def _complain(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"apex-kernels needs {self.path.replace(':', '.')}, which PyTorch {torch.__version__} "
            "lacks. Use a newer apex-kernels, or a PyTorch that its manual lists."
        )
