"""Passes the wheels that the meta-package's build made to the installer's builds of the families.

The installer learns the families from the meta wheel, and then builds each from its source. With
the wheel at hand, that takes no tools and no time. Without it, the family is built again.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from apex._core import cache
from apex_build import installer
from apex_build.package import CORE, Package, digest
from apex_build.storage import lasting_folder

_KEPT_SECONDS = 3600


def keep(package: Package, wheel: Path) -> None:
    folder = lasting_folder("wheels")
    with contextlib.suppress(OSError):
        # uv builds in parallel, so another process may be reading an entry of this name.
        cache.write_entry(folder / f"{_prefix(package)}{wheel.name}", wheel.read_bytes())
        for path in folder.glob("handover-*"):
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()


def find(package: Package) -> Path | None:
    return next(lasting_folder("wheels").glob(f"{_prefix(package)}*"), None)


def take(package: Package, folder: Path) -> Path | None:
    """Write the wheel of `package` into `folder`, if there is one."""
    kept = find(package)
    content = cache.read_entry(kept) if kept else None
    if kept is None or content is None:
        return None
    wheel = folder / kept.name[len(_prefix(package)) :]
    folder.mkdir(parents=True, exist_ok=True)
    wheel.write_bytes(content)
    return wheel


def _prefix(package: Package) -> str:
    """Only the same run of the installer is sure to have the same PyTorch, GPU and origin."""
    return f"handover-{digest(installer.run(), package.source_digest(), CORE.source_digest())}-"
