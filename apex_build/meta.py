"""Builds every family, and the meta-package that depends on exactly those that built."""

from __future__ import annotations

import io
import json
import tarfile
import tempfile
from pathlib import Path
from typing import Any, Mapping

import apex
from apex._core.family import how_to_install
from apex._core.report import CORE_NAME, META_NAME, REPORT_FILE, Outcome, Report
from apex_build import flags, handover, hatch, origin, tools, wheels
from apex_build.errors import BuildError
from apex_build.package import CORE, ROOT, Package, Style, digest
from apex_build.toolchain import Toolchain, probe


def build_all(
    root: Package,
    folder: Path,
    style: Style,
    toolchain: Toolchain,
    asked: Mapping[str, str],
    bring_packaging: bool = False,
) -> tuple[Path, Report]:
    """Write the meta wheel into `folder`, and say what built. `asked` has Apex's flags."""
    with tempfile.TemporaryDirectory() as scratch:
        # An installer builds editably only what the user named, so those wheels must last.
        others = {Style.SOURCE: Path(scratch), Style.EDITABLE: _lasting(root)}.get(style, folder)
        report = Report(str(toolchain.nvrtc or ""), {}, [*flags.notices(asked), *toolchain.notes])
        selected = root.selected_families(flags.modules(asked))
        dependencies, extras = _build_parts(root, selected, others, style, toolchain, report)
    report.notes.extend(origin.notes())
    for note in report.notes:
        print(f"apex-kernels: {note}", flush=True)
    if len(dependencies) == 1:
        raise BuildError("no family could be built", log=report.table())
    if bring_packaging:
        dependencies.append(f"packaging @ {tools.download_packaging(_lasting(root)).as_uri()}")

    version = apex.__version__
    if style is not Style.RELEASE:
        parts = [(name, outcome.version) for name, outcome in report.families.items()]
        version = wheels.local_version(toolchain.tag, digest(root.source_digest(), parts))
    return _write_wheel(root, folder, _project(root, version, dependencies, extras), report), report


def _build_parts(
    root: Package,
    selected: list[Package],
    folder: Path,
    style: Style,
    toolchain: Toolchain,
    report: Report,
) -> tuple[list[str], dict[str, list[str]]]:
    """Build core and the families, and fill in `report`. Returns dependencies and extras."""

    def require(name: str, package: Package, built: wheels.Built | None) -> str:
        if style is Style.SOURCE:
            if built is not None:
                handover.keep(package, built.path)
            return f"{name} @ {origin.url(package)}"
        # The extra of a family that is left out must fail, and not send pip to an index.
        built = built or _write_refusal(folder, name, report.families[name])
        by_file = style is Style.EDITABLE
        return f"{name} @ {built.path.as_uri()}" if by_file else f"{name}=={built.version}"

    needs_core = require(CORE_NAME, CORE, wheels.build_core(CORE, folder, style))
    dependencies, extras = [needs_core], {}
    for package in root.families():
        name, built = f"apex-{package.family_name}", None
        why = "it is opt-in" if package.is_opt_in else "APEX_FAMILIES does not name it"
        outcome = Outcome(None, why, how_to_install(name), selected=False)
        # These extras need a wheel. In a wheelhouse, `pip install *.whl` would take it unasked.
        if package in selected or (package.is_opt_in and style in (Style.EDITABLE, Style.RELEASE)):
            try:
                built = wheels.build_family(package, folder, style, toolchain, needs_core)
                if package in selected:
                    outcome = Outcome(built.version, built.detail)
            except BuildError as error:
                outcome = Outcome(None, error.reason, error.remedy, error.log)
        print(f"{outcome.log}\n{name}: {outcome.summary()}".strip(), flush=True)
        report.families[name] = outcome
        extras[package.family_name] = [require(name, package, built)]
        if outcome.version is not None:
            dependencies += extras[package.family_name]
    return dependencies, extras


def _lasting(root: Package) -> Path:
    """For wheels that metadata must name by file. No cache holds them, so none can lose them."""
    return root.folder.resolve() / "build" / "wheels"


def alias_wheel(alias: Package, folder: Path) -> Path:
    """The distribution named `apex`. Under that name, transformers 4 imports `apex.amp`."""
    if probe().has_other_apex:
        raise BuildError(
            "another project's apex is installed, and in replacing it pip would delete our files",
            "Run `pip uninstall apex`, and install again.",
        )
    sources = [package.source_digest() for package in (ROOT, CORE, *ROOT.families())]
    project = {
        "version": wheels.local_version(digest(sources)),
        "dependencies": [f"{META_NAME}[amp] @ {origin.url(ROOT)}"],
    }
    return hatch.write(alias, folder, "wheel", project, {"bypass-selection": True})


def release_wheel(root: Package, folder: Path) -> Path:
    """The meta wheel from its sdist, which takes all families from where it came from."""
    return _write_wheel(root, folder, _release_project(root), Report("", {}, []))


def release_sdist(root: Package, folder: Path) -> Path:
    files = wheels.backend_files()
    for family in root.families():
        path = family.folder / "pyproject.toml"
        files[str(path)] = path.relative_to(root.folder).as_posix()
    options = {"only-include": ["pyproject.toml"], "force-include": files}
    return hatch.write(root, folder, "sdist", _release_project(root), options)


def _release_project(root: Package) -> dict[str, Any]:
    pins = {f.family_name: [f"apex-{f.family_name}=={apex.__version__}"] for f in root.families()}
    usual = [pins[family.family_name][0] for family in root.families() if not family.is_opt_in]
    dependencies = [f"{CORE_NAME}=={apex.__version__}", *usual]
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
