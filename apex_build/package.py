"""The distributions of this repository, as folders."""

from __future__ import annotations

import enum
import functools
import hashlib
import importlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable

import apex
from apex._core import registry
from apex._core.family import Family, module_table
from apex_build.errors import BuildError


class Style(enum.Enum):
    """How the wheels of a build name each other."""

    SOURCE = enum.auto()  # By folder or git URL, for the installer that is running.
    EDITABLE = enum.auto()  # By file. They point at the source, and kernels compile on first use.
    WHEELHOUSE = enum.auto()  # By a version that says what was built.
    RELEASE = enum.auto()  # By the public version, as an index demands.


@dataclass(frozen=True)
class Package:
    """The folder of a pyproject.toml: core's, a family's, the alias's, or the meta-package's."""

    folder: Path

    @property
    def is_meta(self) -> bool:
        return (self.folder / "packages").is_dir()

    @property
    def is_core(self) -> bool:
        return (self.source / "apex" / "__init__.py").is_file()

    @property
    def is_alias(self) -> bool:
        """Whether this is the distribution named `apex`, which only depends on ours."""
        return self._find(r'name = "apex"') is not None

    @property
    def is_opt_in(self) -> bool:
        """Whether an install leaves this family out unless it is asked for."""
        return self._find(r"opt-in *= *true") is not None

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

    def _find(self, line: str) -> re.Match[str] | None:
        # A TOML parser is among the tools that may be missing when this is first needed.
        return re.search(f"(?m)^{line}", (self.folder / "pyproject.toml").read_text("utf-8"))

    def _entry_point(self) -> tuple[str, str]:
        found = self._find(r'"?([\w-]+)"? *= *"(apex\._\w+)\.family:FAMILY"')
        if found is None:
            example = 'norm = "apex._norm.family:FAMILY"'
            raise BuildError(f"{self.folder}/pyproject.toml lacks an entry point like {example}")
        return found[1], found[2]

    @property
    def has_kernels(self) -> bool:
        if self.is_meta:
            return any(family.has_kernels for family in self.selected_families())
        # Core's kernels are built by the families that use them.
        return not self.is_core and any(self.source.rglob("*.cu"))

    def families(self) -> list[Package]:
        """The meta-package's families: every `packages/apex-*` but core."""
        found = sorted(self.folder.glob("packages/apex-*/pyproject.toml"))
        return [Package(path.parent) for path in found if not Package(path.parent).is_core]

    def selected_families(self, modules: Iterable[str] = ()) -> list[Package]:
        """Those that `APEX_FAMILIES` names, or all usual ones. `modules` opt theirs in."""
        known = {family.family_name: family for family in self.families()}
        names = os.environ.get("APEX_FAMILIES", "").replace(",", " ").replace("_", "-").split()
        for name in names:
            if name not in known:
                raise BuildError(
                    f"APEX_FAMILIES names {name!r}, which is not a family",
                    f"Choose from {', '.join(known)}.",
                )
        opted_in = {module_table().get(module) for module in modules}
        return [
            family
            for name, family in known.items()
            if name in names or (f"apex-{name}" in opted_in if family.is_opt_in else not names)
        ]

    def load_family(self) -> Family:
        """Import `FAMILY` from this folder, whatever is installed."""
        apex.__path__.insert(1, str(self.source / "apex"))
        with registry.unguarded():
            module = importlib.import_module(f"{self.private_package}.family")
        family: Family = module.FAMILY
        return family

    def source_files(self) -> list[Path]:
        paths = sorted(self.source.rglob("*"), key=Path.as_posix)
        return [path for path in paths if path.is_file() and "__pycache__" not in path.parts]

    def source_digest(self) -> str:
        """The same wherever one commit is checked out, and with whatever line ends."""
        return _source_digest(self)


@functools.lru_cache(maxsize=None)
def _source_digest(package: Package) -> str:
    top = package.source.parent
    files = [top / "pyproject.toml", *package.source_files()]
    return digest(*((f.relative_to(top).as_posix(), f.read_bytes().splitlines()) for f in files))


ROOT = Package(Path(__file__).resolve().parents[1])
CORE = Package(ROOT.folder / "packages" / "apex-core")


def digest(*parts: object) -> str:
    """A hash for a local version. The letter in front keeps leading zeros from being dropped."""
    return "h" + hashlib.sha256(repr(parts).encode()).hexdigest()[:8]
