"""Writes folders of wheels for other machines: a wheelhouse, or a release."""

from __future__ import annotations

import os
from pathlib import Path

from apex_build import meta, tools, wheels
from apex_build.errors import BuildError
from apex_build.package import CORE, ROOT, Style
from apex_build.toolchain import Toolchain


def wheelhouse(folder: Path, toolchain: Toolchain, asked: dict[str, str]) -> None:
    """All that `pip install --no-index --find-links` needs, but for PyTorch."""
    _remove_earlier_builds(folder)
    _, report = meta.build_all(ROOT, folder, Style.WHEELHOUSE, toolchain, asked)
    logs = [f"\n{name}\n{outcome.log}" for name, outcome in report.families.items() if outcome.log]
    (folder / "BUILD.txt").write_text("\n".join([report.table(), *logs]) + "\n", "utf-8")
    tools.download_packaging(folder)


def release(folder: Path) -> None:
    toolchain = Toolchain.for_other_machines()
    _remove_earlier_builds(folder)
    _, report = meta.build_all(ROOT, folder, Style.RELEASE, toolchain, {})
    missing = [outcome for outcome in report.families.values() if outcome.version is None]
    if any(outcome.selected for outcome in missing) or os.environ.get("APEX_FAMILIES"):
        _remove_earlier_builds(folder)
        raise BuildError("a release needs every family", log=report.table())
    for package in (CORE, *ROOT.families()):
        wheels.build_sdist(package, folder)
    meta.release_sdist(ROOT, folder)


def _remove_earlier_builds(folder: Path) -> None:
    """pip would choose among them by the hash in their versions."""
    for name in ("kernels", "kernels-core", *(family.family_name for family in ROOT.families())):
        for path in folder.glob(f"apex_{name.replace('-', '_')}-*"):
            path.unlink()
