"""The hooks that installers call (PEP 517 and 660), in the folder of the distribution to build.

There is no hook for metadata alone: versions and dependencies depend on what builds, so the
installer builds the wheel once and reads them from it.
"""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any, Mapping

from apex_build import flags, handover, installer, tools
from apex_build.errors import without_traceback
from apex_build.package import Package, Style
from apex_build.toolchain import Toolchain

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]


def get_requires_for_build_sdist(config_settings: object = None) -> list[str]:
    return [] if installer.refuses_wheels() else [tools.HATCHLING]


get_requires_for_build_editable = get_requires_for_build_sdist


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    """What the installer does not bring, the build fetches for itself."""
    with without_traceback():
        package = Package(Path.cwd())
        if installer.refuses_wheels() or handover.find(package):
            return []
        return tools.requirements(package)


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    with without_traceback():
        tools.provide([tools.HATCHLING])
        from apex_build import meta, wheels

        package = Package(Path.cwd())
        build = meta.release_sdist if package.is_meta else wheels.build_sdist
        return build(package, Path(sdist_directory)).name


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    # A wheel from an sdist must bear that sdist's version.
    style = Style.RELEASE if Path("PKG-INFO").exists() else Style.SOURCE
    with without_traceback():
        folder = Path(wheel_directory)
        kept = handover.take(Package(Path.cwd()), folder)
        return (kept or _build(folder, style, config_settings)).name


def build_editable(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with without_traceback():
        return _build(Path(wheel_directory), Style.EDITABLE, config_settings).name


def _build(folder: Path, style: Style, config_settings: Mapping[str, Any] | None) -> Path:
    package = Package(Path.cwd())
    asked = flags.asked(flags.in_config_settings(config_settings or {}))
    # Such a pip would have to build core's dependency, and lacks the backend for that.
    bring_packaging = (
        installer.refuses_wheels()
        and not installer.is_isolating_pip()
        and importlib.util.find_spec("packaging") is None
    )
    compiles = style is not Style.EDITABLE
    tools.provide(tools.requirements(package) if compiles else [tools.HATCHLING])
    from apex_build import meta, wheels

    toolchain = Toolchain.for_this_machine(compiles and package.has_kernels)
    if package.is_meta and style is Style.RELEASE:
        return meta.release_wheel(package, folder)
    if package.is_meta:
        return meta.build_all(package, folder, style, toolchain, asked, bring_packaging)[0]
    for note in [*flags.notices(asked), *toolchain.notes]:
        print(f"apex-kernels: {note}")
    if package.is_alias:
        return meta.alias_wheel(package, folder)
    return wheels.build_alone(package, folder, style, toolchain)
