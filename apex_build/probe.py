"""Prints, as JSON, what the target interpreter has. A script, run outside pip's isolation."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "packages/apex-core/src"))

from apex._core import driver
from apex._core.errors import DriverError, KernelUnavailable
from apex._core.facts import interpreter_facts, with_cublaslt
from apex._core.nvrtc import find_nvrtc
from apex._core.report import other_apex


def cublaslt_near(nvrtc: Path) -> list[Path]:
    """A toolkit has it beside NVRTC, and NVIDIA's wheels in a folder of its own."""
    folders = [nvrtc.parent, nvrtc.parent.parent.parent / "cublas" / nvrtc.parent.name]
    patterns = ("libcublasLt*.so.*", "cublasLt64_*.dll")
    return [path for folder in folders for name in patterns for path in sorted(folder.glob(name))]


def main() -> None:
    facts, path, archs = interpreter_facts(), None, []
    with contextlib.suppress(KernelUnavailable):
        nvrtc = find_nvrtc()
        path = nvrtc.path
        torchs_own = str(facts.cublaslt_toolkit).startswith(f"{nvrtc.version[0]}.")
        if os.path.isfile(path) and (torchs_own or os.environ.get("APEX_NVRTC")):
            for library in cublaslt_near(Path(path))[:1]:
                facts = with_cublaslt(facts, str(library))
    with contextlib.suppress(KernelUnavailable, DriverError, OSError):
        archs = sorted({arch for _, arch in driver.devices()})
    other = other_apex() is not None
    print(json.dumps({"facts": facts, "nvrtc": path, "archs": archs, "other": other}))


if __name__ == "__main__":
    main()
