"""Passes the wheels that the meta-package's build made to the installer's builds of the families.

The installer learns the families from the meta wheel, and then builds each from its source. With
the wheel at hand, that takes no tools and no time. Without it, the family is built again.
"""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import time
from pathlib import Path

from apex_build.package import CORE, Package, digest
from apex_build.storage import lasting_folder

_KEPT_SECONDS = 3600


def keep(package: Package, wheel: Path) -> None:
    folder = lasting_folder("wheels")
    with contextlib.suppress(OSError):
        for path in folder.glob("handover-*"):
            if _has_expired(path):
                path.unlink()
        for path in folder.glob(f"{_prefix(package)}*"):
            path.unlink()
        shutil.move(str(wheel), folder / f"{_prefix(package)}{wheel.name}")


def find(package: Package) -> Path | None:
    kept = lasting_folder("wheels").glob(f"{_prefix(package)}*")
    return next((path for path in kept if not _has_expired(path)), None)


def take(package: Package, folder: Path) -> Path | None:
    """Copy the wheel of `package` into `folder`, if there is one."""
    kept = find(package)
    if kept is None:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(kept, folder / kept.name[len(_prefix(package)) :])


def _prefix(package: Package) -> str:
    """Only the same run of the installer is sure to have the same PyTorch, GPU and origin."""
    run = platform.node(), os.getppid()
    settings = [os.environ.get(name) for name in ("APEX_NVRTC", "TORCH_CUDA_ARCH_LIST")]
    return f"handover-{digest(run, settings, package.source_digest(), CORE.source_digest())}-"


def _has_expired(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _KEPT_SECONDS
