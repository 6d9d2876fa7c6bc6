"""What a family declares about itself, and how core finds it. Needs no PyTorch."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Callable, Iterable

from apex._core import registry
from apex._core.lacking import advice
from apex._core.report import installed_report
from apex._core.variant import Variant

ENTRY_POINT_GROUP = "apex.families"


@dataclass(frozen=True)
class Guards:
    """The oldest versions that a family works with."""

    python: str = "3.8"
    torch: str = "1.12"
    nvrtc: str = "11.1"
    arch: int = 70
    # cuBLASLt numbers itself apart from its toolkit: CUDA 11.3 ships library 11.5.
    cublaslt_toolkit: str | None = None
    cublaslt_library: str | None = None


@dataclass(frozen=True)
class Family:
    """The `FAMILY` of a family's `family.py`, which must import without PyTorch."""

    name: str
    guards: Guards = Guards()
    # The variants that its wheel holds for an architecture such as 90; None if it has no kernels.
    prebuilt: Callable[[int], Iterable[Variant]] | None = None
    # "module:function". Given a `torch.device`, runs one operation and raises if it is wrong.
    self_test: str | None = None
    # "module:name". Its `fuse` and `unfuse` act in place of core's, to add rules of their own.
    extends_fuse: str | None = None
    # "module:name" of each `Operator`. The doctor runs the first example of the first.
    operators: tuple[str, ...] = ()
    # Functions that each read an environment variable, and raise `ValueError` if it is wrong.
    # The doctor calls them all, since a self-test may not.
    settings: tuple[Callable[[], object], ...] = ()

    @property
    def distribution(self) -> str:
        return f"apex-{self.name}"


def resolve(path: str) -> Any:
    """Import what a family names as "module:name"."""
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def entry_points() -> dict[str, metadata.EntryPoint]:
    """Those of the installed families, by the family's name."""
    if sys.version_info >= (3, 10):
        points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    else:
        points = metadata.entry_points().get(ENTRY_POINT_GROUP, ())
    return {point.name: point for point in sorted(points, key=lambda point: point.name)}


def installed_families() -> list[Family]:
    """Load every family that has registered its entry point, whether or not its guards hold."""
    with registry.unguarded():
        return [point.load() for point in entry_points().values()]


def module_table() -> dict[str, str]:
    """The distribution of each public module."""
    return registry.MODULES


def how_to_install(distribution: str) -> str:
    return f"In a checkout of apex-kernels, run: pip install ./packages/{distribution}"


def why_absent(module: str) -> str | None:
    """The message for a missing `module`, or None if we know nothing of it."""
    if advice(module) is not None:
        return f"No module named {module!r}: apex-kernels does not have it. {advice(module)}"
    distribution = module_table().get(module)
    if distribution is None:
        return None
    start = f"No module named {module!r}: it is part of {distribution}, which"
    outcome = installed_report().families.get(distribution)
    if outcome is None or outcome.version is not None:
        return f"{start} is not installed. {how_to_install(distribution)}"
    log = " `python -m apex doctor` shows the log." if outcome.log else ""
    return f"{start} was {outcome.summary()}{log}"
