"""Makes separately installed families look like one package, and explains the absent ones."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from threading import get_ident
from types import ModuleType
from typing import Callable, Sequence

from apex._core.lacking import LACKING
from apex._core.registry import MODULES, guards_are_enforced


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


class _GuardedLoader(SourceFileLoader):
    """Loads a family's private package, which all its modules import, if its guards hold."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if not guards_are_enforced():
            return
        from apex._core.facts import interpreter_facts
        from apex._core.guards import blocks_import

        family = importlib.import_module(f"{module.__name__}.family").FAMILY
        unmet = blocks_import(family.guards, interpreter_facts())
        if unmet is not None:
            # Python takes a package for loaded while a module of it is.
            for name in [name for name in sys.modules if name.startswith(f"{module.__name__}.")]:
                del sys.modules[name]
            raise _AbsentFamilyError(
                f"{family.distribution} cannot be used here: {unmet.reason}. {unmet.remedy}"
            )


def _guarded(spec: ModuleSpec) -> ModuleSpec:
    if spec.origin and spec.submodule_search_locations and spec.name.count(".") == 1:
        declares_family = os.path.exists(os.path.join(os.path.dirname(spec.origin), "family.py"))
        if declares_family and spec.name.startswith("apex._"):
            spec.loader = _GuardedLoader(spec.name, spec.origin)
    return spec


class _AbsentFamilyFinder:
    """Turns the import of an absent or lacking module into an error that names the remedy."""

    def __init__(self) -> None:
        self._searches: set[tuple[int, str]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_ours = name.startswith("apex.") or name in MODULES
        if not (is_ours or name in LACKING) or name.startswith("apex._core"):
            return None
        search = (get_ident(), name)
        if search in self._searches:  # Another hook asks every finder too.
            return None
        self._searches.add(search)
        try:
            for finder in sys.meta_path:
                if finder is not self and hasattr(finder, "find_spec"):
                    spec = finder.find_spec(name, path, target)
                    # Under a name of ours, a spec without an origin is a leftover empty folder.
                    if spec is not None and (spec.origin is not None or not is_ours):
                        return _guarded(spec)
        finally:
            self._searches.discard(search)
        # `importlib.util.find_spec` is a question, and its callers expect None for "absent".
        if sys._getframe(2).f_code.co_name == "find_spec":
            return None
        from apex._core.family import why_absent

        message = why_absent(name)
        if message is not None:
            raise _AbsentFamilyError(message)
        return None


def explain_absent_families() -> None:
    """Install the finder, in place of any that an earlier import of this module left."""
    others = [finder for finder in sys.meta_path if type(finder).__module__ != __name__]
    sys.meta_path[:] = [_AbsentFamilyFinder(), *others]
