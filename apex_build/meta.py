"""Builds every family, and the meta-package that depends on exactly those that built."""

from __future__ import annotations

import io
import json
import tarfile
import tempfile
from pathlib import Path
from typing import Any, Sequence

import apex
from apex._core.family import how_to_install
from apex._core.report import CORE_NAME, REPORT_FILE, Outcome, Report
from apex_build import hatch, tools, wheels
from apex_build.errors import BuildError
from apex_build.package import CORE, Package, Style, digest
from apex_build.storage import lasting_folder
from apex_build.toolchain import Toolchain


def build_for_install(
    root: Package,
    style: Style,
    toolchain: Toolchain,
    notes: Sequence[str],
    bring_packaging: bool = False,
) -> Path:
    """The meta wheel for the pip that is running now, which finds the others by file URL."""
    folder = lasting_folder("wheels")
    also = [f"packaging @ {tools.download_packaging(folder).as_uri()}"] if bring_packaging else []
    return build_all(root, folder, style, toolchain, notes, by_url=True, also=also)[0]


def build_all(
    root: Package,
    folder: Path,
    style: Style,
    toolchain: Toolchain,
    notes: Sequence[str] = (),
    by_url: bool = False,
    also: Sequence[str] = (),
) -> tuple[Path, Report]:
    """Write all wheels into `folder`. Returns the meta wheel, and what built and why not."""

    def requirement(name: str, built: wheels.Built) -> str:
        return f"{name} @ {built.path.as_uri()}" if by_url else f"{name}=={built.version}"

    core = wheels.build_core(CORE, folder, style)
    needs_core = f"{CORE_NAME}=={core.version}"
    selected = root.selected_families()
    report = Report(str(toolchain.nvrtc or ""), {}, [*notes, *toolchain.notes])
    # pip asks no index for core, because this requirement is known before the families' are.
    dependencies, extras = [requirement(CORE_NAME, core)], {}
    for package in root.families():
        name = f"apex-{package.family_name}"
        if package in selected:
            try:
                built = wheels.build_family(package, folder, style, toolchain, needs_core)
                outcome = Outcome(built.version, built.detail)
                dependencies.append(requirement(name, built))
            except BuildError as error:
                outcome = Outcome(None, error.reason, error.remedy, error.log)
        else:
            remedy = how_to_install(name)
            outcome = Outcome(None, "APEX_FAMILIES does not name it", remedy, selected=False)
        if outcome.version is None:
            built = _write_refusal(folder, name, outcome)
        print(f"{outcome.log}\n{name}: {outcome.summary()}".strip(), flush=True)
        report.families[name] = outcome
        extras[package.family_name] = [requirement(name, built)]
    for note in report.notes:
        print(f"apex-kernels: {note}", flush=True)
    if len(dependencies) == 1:
        raise BuildError("no family could be built", log=report.table())
    dependencies += also

    version = apex.__version__
    if style is not Style.RELEASE:
        version += "+" + f"{toolchain.tag}.{digest(dependencies, extras, report)}".lstrip(".")
    return _write_wheel(root, folder, _project(root, version, dependencies, extras), report), report


def release_wheel(root: Package, folder: Path) -> Path:
    """The meta wheel from its sdist, which takes all families from where it came from."""
    return _write_wheel(root, folder, _release_project(root), Report("", {}, []))


def release_sdist(root: Package, folder: Path) -> Path:
    files = wheels.backend_files("")
    for family in root.families():
        path = family.folder / "pyproject.toml"
        files[str(path)] = path.relative_to(root.folder).as_posix()
    options = {"only-include": ["pyproject.toml"], "force-include": files}
    return hatch.write(root, folder, "sdist", _release_project(root), options)


def _release_project(root: Package) -> dict[str, Any]:
    names = [family.family_name for family in root.families()]
    pins = {name: [f"apex-{name}=={apex.__version__}"] for name in names}
    dependencies = [f"{CORE_NAME}=={apex.__version__}", *(pin for (pin,) in pins.values())]
    return _project(root, apex.__version__, dependencies, pins)


def _project(
    root: Package, version: str, dependencies: list[str], extras: dict[str, list[str]]
) -> dict[str, Any]:
    extras = {**hatch.pyproject(root)["tool"]["apex"]["extras"], **extras}
    return {"version": version, "dependencies": dependencies, "optional-dependencies": extras}


def _write_wheel(root: Package, folder: Path, project: dict[str, Any], report: Report) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, REPORT_FILE)
        path.write_text(report.to_json(), "utf-8")
        options = {"bypass-selection": True, "extra-metadata": {str(path): REPORT_FILE}}
        return hatch.write(root, folder, "wheel", project, options)


def _write_refusal(folder: Path, name: str, outcome: Outcome) -> wheels.Built:
    """An sdist whose build fails with the reason: what the extra of a missing family points at."""
    message = f"{outcome.log}\n{name} was asked for, but is {outcome.summary()}".strip()
    version = f"{apex.__version__}+left.out.{digest(message)}"
    stem = f"{name.replace('-', '_')}-{version}"
    files = {
        "pyproject.toml": (
            '[build-system]\nrequires = []\nbuild-backend = "refusal"\nbackend-path = ["."]\n'
        ),
        "refusal.py": (
            f"def build_wheel(*args, **kwargs):\n    raise SystemExit({json.dumps(message)})\n"
        ),
    }
    path = folder / f"{stem}.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for file, text in files.items():
            member = tarfile.TarInfo(f"{stem}/{file}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode("ascii")))
    return wheels.Built(path, version)
