"""What a family declares about itself, and how core finds it. Needs no PyTorch."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Callable, Iterable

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

    @property
    def distribution(self) -> str:
        return f"apex-{self.name}"


def installed_families() -> list[Family]:
    """Load every family that has registered its entry point."""
    if sys.version_info >= (3, 10):
        points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    else:
        points = metadata.entry_points().get(ENTRY_POINT_GROUP, ())
    by_name = {point.name: point for point in points}
    return [by_name[name].load() for name in sorted(by_name)]


def why_absent(module: str) -> str | None:
    """The message for a missing `module`, or None if no family of ours provides it."""
    table = Path(__file__).with_name("modules.json")
    distribution = json.loads(table.read_text("utf-8")).get(module) if table.exists() else None
    if distribution is None:
        return None
    return (
        f"No module named {module!r}: it is part of {distribution}, which is not installed. "
        f"In a checkout of apex-kernels, run: pip install ./packages/{distribution}"
    )
