"""Compiled kernels on disk: the entry format, and the user's cache.

An entry is a SHA-256 digest and then the image. It appears by atomic rename, so there are no
locks, and one that fails its digest is a miss. The cache is disposable: no fault in it is an error.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from pathlib import Path

_DIGEST_BYTES = 32
_ABANDONED_AFTER_SECONDS = 3600


def read_entry(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    digest, image = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return image if hashlib.sha256(image).digest() == digest else None


def write_entry(path: Path, image: bytes, mode: int = 0o600) -> None:
    handle, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(hashlib.sha256(image).digest() + image)
        os.chmod(partial, mode)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def named_folder() -> Path | None:
    """The cache inside `APEX_CACHE_DIR`, if that is set. Raises `ValueError` if it cannot be."""
    named = os.environ.get("APEX_CACHE_DIR")
    if not named:
        return None
    folder = os.path.expanduser(named)
    if folder.startswith("~") or (os.path.exists(folder) and not os.path.isdir(folder)):
        why = "has no known home folder" if folder.startswith("~") else "is a file"
        raise ValueError(f"APEX_CACHE_DIR must name a folder, but {named!r} {why}")
    return Path(folder, "kernels")


def folders() -> list[Path]:
    """Where entries are looked for. The first that can be written takes new ones."""
    try:
        named = named_folder()
    except ValueError:  # The doctor reports it. Until then, kernels stay in memory.
        return []
    if named is not None:
        return [named]
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    home = Path(base or os.path.expanduser("~/.cache"))
    found = [home / "apex-kernels" / "kernels"] if home.is_absolute() else []
    if sys.platform != "win32":
        found.append(Path(os.environ.get("TMPDIR") or "/tmp") / f"apex-kernels-{os.geteuid()}")
    return found


def load(name: str) -> bytes | None:
    for folder in folders():
        image = read_entry(folder / name) if is_trusted(folder) else None
        if image is not None:
            return image
    return None


def store(name: str, image: bytes) -> bool:
    """Keep `image` if any folder will take it."""
    for folder in folders():
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if is_trusted(folder):
                _remove_abandoned(folder)
                write_entry(folder / name, image)
                return True
    return False


def is_trusted(folder: Path) -> bool:
    """Entries run on the GPU, so nobody but this user and root may be able to plant one."""
    if sys.platform == "win32":
        return True
    try:
        link, status = folder.lstat(), folder.stat()
    except OSError:
        return False
    return {link.st_uid, status.st_uid} <= {os.geteuid(), 0} and not status.st_mode & 0o022


def _remove_abandoned(folder: Path) -> None:
    for partial in folder.glob("*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()
