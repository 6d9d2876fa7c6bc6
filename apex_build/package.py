"""The distributions of this repository, as folders."""

from __future__ import annotations

import enum
import hashlib
import importlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import apex
from apex._core import imports
from apex._core.family import Family
from apex_build.errors import BuildError


class Style(enum.Enum):
    LOCAL = enum.auto()  # The version says what was built, so that pip sees a change.
    EDITABLE = enum.auto()  # Points at the source. Kernels compile on first use.
    RELEASE = enum.auto()  # Fit for an index: a public version, and no URL.


@dataclass(frozen=True)
class Package:
    """The folder of a pyproject.toml: core's, a family's, or the root with the meta-package."""

    folder: Path

    @property
    def is_meta(self) -> bool:
        return (self.folder / "packages").is_dir()

    @property
    def is_core(self) -> bool:
        return (self.source / "apex" / "__init__.py").is_file()

    @property
    def source(self) -> Path:
        return self.folder.resolve() / "src"

    @property
    def family_name(self) -> str:
        """Such as `fused-dense`."""
        return self._entry_point()[0]

    @property
    def private_package(self) -> str:
        """Such as `apex._dense`, which holds the family's code and its `family.py`."""
        return self._entry_point()[1]

    def _entry_point(self) -> tuple[str, str]:
        # A TOML parser is among the tools that may be missing when this is first needed.
        path = self.folder / "pyproject.toml"
        pattern = r'(?m)^"?([\w-]+)"? *= *"(apex\._\w+)\.family:FAMILY"'
        found = re.search(pattern, path.read_text("utf-8"))
        if found is None:
            raise BuildError(f'{path} lacks an entry point like norm = "apex._norm.family:FAMILY"')
        return found[1], found[2]

    @property
    def has_kernels(self) -> bool:
        if self.is_meta:
            return any(family.has_kernels for family in self.selected_families())
        return any(self.source.rglob("*.cu"))

    def families(self) -> list[Package]:
        """The meta-package's families: every folder in `packages/` but core's."""
        found = sorted(self.folder.glob("packages/*/pyproject.toml"))
        return [Package(path.parent) for path in found if not Package(path.parent).is_core]

    def selected_families(self) -> list[Package]:
        """Those that `APEX_FAMILIES` names, or all."""
        known = {family.family_name: family for family in self.families()}
        names = os.environ.get("APEX_FAMILIES", "").replace(",", " ").replace("_", "-").split()
        for name in names:
            if name not in known:
                raise BuildError(
                    f"APEX_FAMILIES names {name!r}, which is not a family",
                    f"Choose from {', '.join(known)}.",
                )
        return [family for name, family in known.items() if name in names or not names]

    def load_family(self) -> Family:
        """Import `FAMILY` from this folder, whatever is installed."""
        apex.__path__.insert(1, str(self.source / "apex"))
        with imports.unguarded():
            module = importlib.import_module(f"{self.private_package}.family")
        family: Family = module.FAMILY
        return family

    def source_files(self) -> list[Path]:
        paths = sorted(self.source.rglob("*"))
        return [path for path in paths if path.is_file() and "__pycache__" not in path.parts]

    def source_digest(self) -> str:
        files = [self.folder.resolve() / "pyproject.toml", *self.source_files()]
        top = self.source.parent
        return digest(*((path.relative_to(top).as_posix(), path.read_bytes()) for path in files))


ROOT = Package(Path(__file__).resolve().parents[1])
CORE = Package(ROOT.folder / "packages" / "apex-core")


def digest(*parts: object) -> str:
    """A hash for a local version. The letter in front keeps leading zeros from being dropped."""
    return "h" + hashlib.sha256(repr(parts).encode()).hexdigest()[:10]
