"""Makes separately installed families look like one package, and explains the absent ones."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Callable, Sequence


def extended_path(path: Sequence[str], package: str) -> list[str]:
    """Add the folders of families that are installed elsewhere on `sys.path`, or editable.

    A folder with an `__init__.py` is another project's `apex`, and stays out.
    """
    found = list(path)
    for entry in sys.path:
        top = os.path.join(os.path.abspath(entry), "apex")
        folder = os.path.join(top, *package.split(".")[1:])
        foreign = os.path.exists(os.path.join(top, "__init__.py"))
        if folder not in found and not foreign and os.path.isdir(folder):
            found.append(folder)
    return found


def lazy_submodules(package: str) -> Callable[[str], ModuleType]:
    """Make a module `__getattr__` that imports submodules, and keeps `hasattr` working."""

    def __getattr__(name: str) -> ModuleType:
        module = f"{package}.{name}"
        if name.startswith("__"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            return importlib.import_module(module)
        except _AbsentFamilyError as error:
            raise AttributeError(str(error)) from None
        except ModuleNotFoundError as error:
            if error.name != module:
                raise
            raise AttributeError(f"module {package!r} has no attribute {name!r}") from None

    return __getattr__


class _AbsentFamilyError(ModuleNotFoundError):
    """Has no `name`: with one, `from apex import x` would replace it with a bare ImportError."""


class _AbsentFamilyFinder:
    """Turns the import of an absent family's module into an error that names the remedy."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("apex.") or name.startswith("apex._core"):
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                # A spec without an origin is a leftover empty folder.
                if spec is not None and spec.origin is not None:
                    return spec
        # `importlib.util.find_spec` is a question, and its callers expect None for "absent".
        if sys._getframe(2).f_code.co_name == "find_spec":
            return None
        from apex._core.family import why_absent

        message = why_absent(name)
        if message is not None:
            raise _AbsentFamilyError(message)
        return None


def explain_absent_families() -> None:
    """Install the finder, once."""
    if not any(isinstance(finder, _AbsentFamilyFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AbsentFamilyFinder())
