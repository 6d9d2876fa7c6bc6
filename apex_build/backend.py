"""The hooks that installers call (PEP 517 and 660), in the folder of the distribution to build.

There is no hook for metadata alone: versions and dependencies depend on what builds, so the
installer builds the wheel once and reads them from it.
"""

from __future__ import annotations

import importlib.util
import shutil
from pathlib import Path
from typing import Any, Mapping

from apex_build import flags, tools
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
    return [tools.HATCHLING]


get_requires_for_build_editable = get_requires_for_build_sdist


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    with without_traceback():
        return tools.requirements(Package(Path.cwd()))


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
    style = Style.RELEASE if Path("PKG-INFO").exists() else Style.LOCAL
    return _build(Path(wheel_directory), style, config_settings)


def build_editable(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    return _build(Path(wheel_directory), Style.EDITABLE, config_settings)


def _build(folder: Path, style: Style, config_settings: Mapping[str, Any] | None) -> str:
    with without_traceback():
        package = Package(Path.cwd())
        notes = flags.review(flags.in_config_settings(config_settings or {}))
        # Only without isolation. Under --global-option, pip would then fail to build it.
        lacks_packaging = importlib.util.find_spec("packaging") is None
        compiles = style is not Style.EDITABLE
        tools.provide(tools.requirements(package) if compiles else [tools.HATCHLING])
        from apex_build import meta, wheels

        toolchain = Toolchain.for_this_machine(compiles and package.has_kernels)
        if not package.is_meta:
            for note in notes:
                print(f"apex-kernels: {note}")
            return wheels.build_alone(package, folder, style, toolchain).name
        if style is Style.RELEASE:
            return meta.release_wheel(package, folder).name
        wheel = meta.build_for_install(package, style, toolchain, notes, lacks_packaging)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(wheel, folder)
        return wheel.name
