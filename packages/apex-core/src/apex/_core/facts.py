"""What the guards are judged against. Never imports PyTorch, so that builds can use it too."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from apex._core.libraries import torch_cuda_version, torch_folder


class Facts(NamedTuple):
    """Named as the fields of `Guards` are. None means unknown, which no guard fails on."""

    python: str | None = None
    torch: str | None = None
    nvrtc: str | None = None
    arch: int | None = None
    cublaslt_toolkit: str | None = None
    cublaslt_library: str | None = None


def interpreter_facts() -> Facts:
    """Python, its PyTorch, and that PyTorch's cuBLASLt. Loads no library."""
    facts = Facts(python="{}.{}.{}".format(*sys.version_info))
    folder = torch_folder()
    if folder is None:
        return facts
    facts = facts._replace(torch=_torch_version(folder))
    cuda = torch_cuda_version(folder)
    if cuda is None:
        return facts
    facts = facts._replace(cublaslt_toolkit="{}.{}".format(*cuda))
    if sys.platform == "linux":
        facts = with_cublaslt(facts, f"libcublasLt.so.{cuda[0]}", os.RTLD_NOLOAD)
    return facts


def with_cublaslt(facts: Facts, path: str, mode: int = ctypes.DEFAULT_MODE) -> Facts:
    """`facts` with the versions that the library at `path` gives, if it loads."""
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL(path, mode)
        toolkit, own = library.cublasLtGetCudartVersion(), library.cublasLtGetVersion()
        # 11.5.1 is 11501, but from 11.10.0 on the minor has two digits: 111000.
        major, rest = divmod(own, 10_000 if own >= 100_000 else 1000)
        return facts._replace(
            cublaslt_toolkit=f"{toolkit // 1000}.{toolkit % 1000 // 10}",
            cublaslt_library=f"{major}.{rest // 100}.{rest % 100}",
        )
    return facts


def _torch_version(folder: Path) -> str | None:
    try:
        text = (folder / "version.py").read_text("utf-8")
    except OSError:
        return None
    # Only the release counts, so that 1.12.0a0+git1234 passes for 1.12.
    found = re.search(r"^__version__\b.*=\s*['\"](\d+(?:\.\d+)*)", text, re.MULTILINE)
    return found[1] if found else None
