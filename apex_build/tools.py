"""What a build needs, and fetching it where the installer has not (as without isolation)."""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from apex_build import installer, toolchain
from apex_build.errors import BuildError
from apex_build.package import Package

HATCHLING = "hatchling>=1.27,<2"
NINJA = "ninja"
# Meant for the user's install. Some would make pip compile our tools, or put them elsewhere.
_USER_SETTINGS = """
    PIP_BUILD_OPTION PIP_CONFIG_SETTINGS PIP_CONSTRAINT PIP_GLOBAL_OPTION PIP_NO_BINARY
    PIP_NO_DEPS PIP_NO_DEPENDENCIES PIP_PREFIX PIP_REQUIRE_HASHES PIP_REQUIRE_VIRTUALENV PIP_ROOT
""".split()


def requirements(package: Package) -> list[str]:
    if not (package.has_kernels and toolchain.platform_has_nvrtc()):
        return [HATCHLING]
    wheel = toolchain.nvrtc_to_fetch()
    return [HATCHLING, NINJA, *([wheel] if wheel else [])]


def find_ninja() -> str | None:
    # The environment's own scripts are not on PATH unless it was activated.
    return shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")


def provide(needed: list[str]) -> None:
    """Put the missing ones into a temporary folder. The user's environment stays as it is."""
    missing = [requirement for requirement in needed if not _is_present(requirement)]
    if not missing:
        return
    scratch = Path(tempfile.mkdtemp(prefix="apex-build-tools-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    site = scratch / "site"
    print(f"apex-kernels: fetching {', '.join(missing)}, for this build only", flush=True)
    options = ["--no-user", "--no-compile", "--no-warn-conflicts", f"--target={site}"]
    _fetch(scratch, ["install", *options], missing)
    sys.path.insert(0, str(site))
    importlib.invalidate_caches()
    os.environ["PATH"] = os.pathsep.join([str(site / "bin"), os.environ.get("PATH", "")])


def download_packaging(folder: Path) -> Path:
    """The wheel of core's dependency, in a version that every supported Python takes."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        _fetch(scratch, ["download", "--python-version=3.8", f"--dest={scratch}"], ["packaging"])
        (wheel,) = scratch.glob("*.whl")
        return wheel.replace(folder / wheel.name)


def _fetch(scratch: Path, arguments: list[str], names: list[str]) -> None:
    outside = installer.environment_without_isolation()
    environment = {name: value for name, value in outside.items() if name not in _USER_SETTINGS}
    command = [*pip(scratch), *arguments, "--quiet", "--only-binary=:all:", *names]
    if subprocess.run(command, env=environment).returncode:
        raise BuildError(
            "pip could not fetch the build's tools",
            "Install them first: pip install " + " ".join(f'"{name}"' for name in names),
        )


def _is_present(requirement: str) -> bool:
    if requirement == NINJA:
        return find_ninja() is not None
    if requirement != HATCHLING:
        return False  # NVRTC's wheel is asked for only while no NVRTC is in sight.
    try:
        version = tuple(map(int, re.findall(r"\d+", metadata.version("hatchling"))[:2]))
    except metadata.PackageNotFoundError:
        return False
    return (1, 27) <= version < (2, 0)


def pip(scratch: Path) -> list[str]:
    """The command of a pip for this interpreter. An environment of uv's making has none."""
    if installer.is_isolating_pip() or importlib.util.find_spec("pip") is not None:
        return [sys.executable, "-m", "pip"]
    subprocess.run([sys.executable, "-m", "venv", str(scratch / "pip")], check=True)
    python = scratch / "pip" / ("Scripts" if os.name == "nt" else "bin") / "python"
    return [str(python), "-m", "pip", "--python", sys.executable]
