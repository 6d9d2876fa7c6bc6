"""The files that are derived from others. `nox -s generate` writes them, and a test checks them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Iterator

from apex_build.package import CORE, Package

_BACKEND = '''\
"""Finds the build backend, at the top of the repository or embedded in an sdist. Generated."""

import os
import sys

here = os.path.dirname(os.path.abspath(__file__))
top = "embedded" if os.path.exists(os.path.join(here, "PKG-INFO")) else "../.."
sys.path.insert(0, os.path.normpath(os.path.join(here, top)))

from apex_build import *  # noqa: E402, F403
'''
_UV = """

[tool.uv]  # Generated. Without it, uv would install an earlier build of an edited folder.
cache-keys = [
  { file = "pyproject.toml" },
  { file = "src/**/*" },
  { file = "../apex-core/src/**/*" },
  { env = "APEX_NVRTC" },
  { env = "TORCH_CUDA_ARCH_LIST" },
]
"""


def generated_files(root: Package) -> dict[Path, str]:
    licence = (root.folder / "LICENSE").read_text("utf-8")
    files, table = {}, {}
    for path in root.folder.glob("packages/*/pyproject.toml"):
        files[path.with_name("LICENSE")] = licence
        files[path.with_name("backend.py")] = _BACKEND
        by_hand = re.sub(r"(?ms)^\[tool\.uv\].*?^\]\n", "", path.read_text("utf-8"))
        files[path] = by_hand.rstrip() + _UV
    for family in root.families():
        table.update(dict.fromkeys(_public_modules(family), f"apex-{family.family_name}"))
    text = json.dumps(table, indent=2, sort_keys=True) + "\n"
    return {**files, CORE.source / "apex" / "_core" / "modules.json": text}


def _public_modules(family: Package) -> Iterator[str]:
    """The outermost modules that are the family's alone: an import fails at one of those."""
    for prefix in ("", "apex.", "apex.contrib."):
        for path in family.source.joinpath(*prefix.split(".")).glob("[!_]*"):
            if path.suffix == ".py" or (path / "__init__.py").exists():
                yield prefix + path.stem
