"""Where NVRTC may lie, best place first. Never imports PyTorch, so that builds can use it too."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Iterable, Iterator

# Folders inside a toolkit, a conda environment or one of NVIDIA's wheels.
_LIBRARY_FOLDERS = ("lib", "lib64", "bin", "bin/x64", "bin/x86_64", "Library/bin")
# PyTorch's older wheels put a hash in the name, as in libnvrtc-1ea278b5.so.11.2.
_NVRTC_NAME = re.compile(r"libnvrtc(?:-[0-9a-f]{8})?\.so\.(\d+)[.\d]*|nvrtc64_(\d+)\d_0\.dll")


def torch_folder() -> Path | None:
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec is not None and spec.origin else None


def torch_cuda_version(folder: Path) -> tuple[int, int] | None:
    """The toolkit that the PyTorch in `folder` was built with; None for CPU and ROCm builds."""
    try:
        text = (folder / "version.py").read_text("utf-8")
    except OSError:
        return None
    found = re.search(r"^cuda\b.*=\s*['\"](\d+)\.(\d+)", text, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def nvrtc_candidates() -> Iterator[str]:
    """Yield paths, or names for the system's loader. `PATH` and `CUDA_HOME` play no part."""
    named = os.environ.get("APEX_NVRTC")
    if named:
        path = Path(named)
        found = [named] if path.is_file() else list(_search([path, *_wheel_roots([path])]))
        if not found:
            raise ValueError(
                f"APEX_NVRTC must name an NVRTC library or a toolkit's folder, "
                f"but there is no NVRTC at {named!r}"
            )
        yield from found
        return

    wheels = _wheel_roots(map(Path, sys.path))
    torch = torch_folder()
    version = torch_cuda_version(torch) if torch else None
    if torch and version:
        roots = [torch, *_wheel_roots([torch.parent]), Path(sys.prefix), Path(sys.base_prefix)]
        yield from _search([*roots, *wheels], major=version[0])
        yield _loader_name(*version)
    yield from _search(wheels)


def _wheel_roots(sites: Iterable[Path]) -> list[Path]:
    patterns = ("nvidia/cu[0-9]*", "nvidia/cuda_nvrtc")
    return [root for site in sites for pattern in patterns for root in sorted(site.glob(pattern))]


def _search(roots: Iterable[Path], major: int | None = None) -> Iterator[str]:
    for root in roots:
        for folder in (".", *_LIBRARY_FOLDERS):
            for path in sorted((root / folder).glob("*nvrtc*")):
                name = _NVRTC_NAME.fullmatch(path.name)
                if name and major in (None, int(name[1] or name[2])):
                    yield str(path)


def _loader_name(major: int, minor: int) -> str:
    """NVRTC's name froze at 11.2 for the rest of CUDA 11, and is the major alone from 12 on."""
    minor = 0 if major >= 12 else min(minor, 2)
    if sys.platform == "win32":
        return f"nvrtc64_{major}{minor}_0.dll"
    return f"libnvrtc.so.{major}" if major >= 12 else f"libnvrtc.so.{major}.{minor}"
