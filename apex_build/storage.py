"""The folder that outlasts a build: compiled kernels, and wheels on their way to an installer."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from apex._core import cache


def lasting_folder(name: str) -> Path:
    """A folder of that name inside the user's cache, or a temporary one if that takes nothing."""
    for kernels in cache.folders():
        with contextlib.suppress(OSError):
            kernels.mkdir(mode=0o700, parents=True, exist_ok=True)
            if cache.is_trusted(kernels):
                folder = kernels.absolute() / name
                folder.mkdir(mode=0o700, exist_ok=True)
                if os.access(folder, os.W_OK):
                    return folder
    scratch = tempfile.mkdtemp(prefix=f"apex-{name}-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Path(scratch)
