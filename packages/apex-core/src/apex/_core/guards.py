"""The one evaluator of a family's guards, for its build, its import and the doctor."""

from __future__ import annotations

from typing import NamedTuple

from packaging.version import Version

from apex._core.facts import Facts
from apex._core.family import Guards

_NEWER_TORCH = "Install a PyTorch that was built with a newer CUDA."
# For each guard: its name in messages, whether a build leaves the family out, and the remedy.
_GUARDS = {
    "python": ("Python", True, "Use a newer Python."),
    "torch": ("PyTorch", True, "Run: pip install --upgrade torch"),
    "cublaslt_toolkit": ("cuBLASLt from CUDA", True, _NEWER_TORCH),
    "cublaslt_library": ("cuBLASLt library", True, _NEWER_TORCH),
    "nvrtc": ("NVRTC", False, "Name a newer NVRTC in APEX_NVRTC."),
    "arch": ("compute capability", False, "Use a newer GPU."),
}


class Unmet(NamedTuple):
    """A guard that failed. If it `excludes`, a build leaves the family out."""

    reason: str
    remedy: str
    excludes: bool


def blocks_import(guards: Guards, facts: Facts) -> Unmet | None:
    """An installed family needs only its Python and PyTorch. It falls back on the other guards."""
    return first_unmet(guards, Facts(python=facts.python, torch=facts.torch))


def first_unmet(guards: Guards, facts: Facts) -> Unmet | None:
    """The gravest guard that `facts` fail. One whose fact is unknown is left for later."""
    for field, (label, excludes, remedy) in _GUARDS.items():
        needed, found = getattr(guards, field), getattr(facts, field)
        if needed is None or found is None:
            continue
        if field == "arch":
            needed, found = str(needed / 10), str(found / 10)
        if Version(found) < Version(needed):
            return Unmet(f"it needs {label} {needed} or newer, and found {found}", remedy, excludes)
    return None
