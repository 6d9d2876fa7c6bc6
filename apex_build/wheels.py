"""Builds core, and one family: guards, then kernels, then the wheel."""

from __future__ import annotations

import os
import shutil
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import apex
from apex._core.family import Family
from apex._core.guards import first_unmet
from apex._core.images import prebuilt_path
from apex._core.report import CORE_NAME
from apex_build import hatch, kernels, origin
from apex_build.errors import BuildError
from apex_build.package import CORE, ROOT, Package, Style, digest
from apex_build.toolchain import Toolchain

# Unbounded, so that installing us never replaces the user's PyTorch. A guard holds the bound.
_CORE_DEPENDENCIES = ["torch", "packaging"]


class Built(NamedTuple):
    path: Path
    version: str
    detail: str = ""


def build_alone(package: Package, folder: Path, style: Style, toolchain: Toolchain) -> Path:
    """A family brings the core that lies beside it, since no index has that."""
    if package.is_core:
        return build_core(package, folder, style).path
    core = f"=={apex.__version__}" if style is Style.RELEASE else f" @ {origin.url(CORE)}"
    try:
        return build_family(package, folder, style, toolchain, CORE_NAME + core).path
    except BuildError as error:
        reason = f"apex-{package.family_name} cannot be built: {error.reason}"
        raise BuildError(reason, error.remedy, error.log) from None


def build_core(core: Package, folder: Path, style: Style) -> Built:
    version = _version(core, style)
    return Built(_write(core, folder, style, version, _CORE_DEPENDENCIES, {}), version)


def build_family(
    package: Package, folder: Path, style: Style, toolchain: Toolchain, core: str
) -> Built:
    """Raises `BuildError` if the family must be left out. `core` is its requirement on core."""
    try:
        family = package.load_family()
        outputs, detail = _prebuild(family, toolchain)
    except BuildError:
        raise
    except Exception as error:
        reason = f"its list of kernels does not load ({type(error).__name__}: {error})"
        log = traceback.format_exc().replace(f"{ROOT.folder}{os.sep}", "")
        raise BuildError(reason, "Mend it, and install again.", log) from None
    files = {}
    for variant, target, path in outputs:
        # Core's wheel has no machine code, so one family carries that of each of its kernels.
        home = package if package.source in variant.source.parents else CORE
        files[str(path)] = prebuilt_path(variant, target).relative_to(home.source).as_posix()
    if style is not Style.EDITABLE:
        # pip removes a folder only with a file that lies directly in it. So each family has one in
        # `apex/`, lest the last to go leave an empty folder, which Python would import.
        files[str(package.folder / "README.md")] = f"apex/_{package.family_name}.md"
    version = _version(package, style, toolchain.tag if outputs else "")
    return Built(_write(package, folder, style, version, [core], files), version, detail)


def build_sdist(package: Package, folder: Path) -> Path:
    if package.is_alias:
        raise BuildError("the distribution named apex is not for an index, so it has no sdist")
    dependencies = _CORE_DEPENDENCIES if package.is_core else [f"{CORE_NAME}=={apex.__version__}"]
    project = {"version": apex.__version__, "dependencies": dependencies}
    with tempfile.TemporaryDirectory() as scratch:
        # Copies, because hatchling gives a file one place only, and core's need two.
        for path, relative in backend_files().items():
            Path(scratch, relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, Path(scratch, relative))
        options = {"only-include": ["src", "backend.py"], "force-include": {scratch: "embedded"}}
        return hatch.write(package, folder, "sdist", project, options)


def backend_files() -> dict[str, str]:
    """This backend and the core that it compiles with, and their places in the repository."""
    files = [CORE.folder / "pyproject.toml", *CORE.source_files()]
    files += sorted(ROOT.folder.glob("apex_build/*.py"))
    return {str(path): path.relative_to(ROOT.folder).as_posix() for path in files}


def _prebuild(family: Family, toolchain: Toolchain) -> tuple[list[kernels.Output], str]:
    unmet = first_unmet(family.guards, toolchain.facts)
    if unmet is not None and unmet.excludes:
        raise BuildError(unmet.reason, unmet.remedy)
    if family.prebuilt is None:
        return [], "pure Python"
    if unmet is not None:
        return [], f"no prebuilt kernels: {unmet.reason}"
    if toolchain.nvrtc is None:
        return [], "no prebuilt kernels"
    wanted = [
        (variant, target)
        for target, gpu in toolchain.targets
        if first_unmet(family.guards, toolchain.facts._replace(arch=target.arch)) is None
        for variant in family.prebuilt(gpu)
    ]
    outputs = kernels.compile_all(toolchain.nvrtc, wanted)
    targets = ", ".join(map(str, sorted({output.target for output in outputs})))
    return outputs, f"{len(outputs)} kernels for {targets}" if outputs else "no prebuilt kernels"


def _version(package: Package, style: Style, toolkit: str = "") -> str:
    """pip passes over a version that it has, so any change must show. The last part is core's."""
    if style is Style.RELEASE:
        return apex.__version__
    if style is Style.EDITABLE:
        pyproject = (package.folder / "pyproject.toml").read_bytes()
        return local_version("editable", digest(str(package.source), pyproject))
    own = "" if package.is_core else package.source_digest()
    return local_version(toolkit, own, CORE.source_digest())


def local_version(*parts: str) -> str:
    return f"{apex.__version__}+{'.'.join(filter(None, parts))}"


def _write(
    package: Package,
    folder: Path,
    style: Style,
    version: str,
    dependencies: list[str],
    files: dict[str, str],
) -> Path:
    return hatch.write(
        package,
        folder,
        "editable" if style is Style.EDITABLE else "wheel",
        {"version": version, "dependencies": dependencies},
        {
            "only-include": ["src"],
            "sources": ["src"],
            "dev-mode-dirs": ["src"],
            "force-include": files,
        },
    )
