"""Has hatchling write a wheel or an sdist, given the computed parts of its pyproject.toml."""

from __future__ import annotations

import copy
import os
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from apex_build.package import Package


def pyproject(package: Package) -> dict[str, Any]:
    return dict(WheelBuilder(str(package.folder)).raw_config)


def write(
    package: Package,
    folder: Path,
    kind: str,
    project: dict[str, Any],
    options: dict[str, Any],
) -> Path:
    """`kind` is `wheel`, `editable` or `sdist`, and `options` is hatchling's table for it."""
    target = "sdist" if kind == "sdist" else "wheel"
    config = copy.deepcopy(pyproject(package))
    config["project"].update(project, dynamic=[])
    config["tool"] = {
        "hatch": {
            "metadata": {"allow-direct-references": True},
            "build": {
                "ignore-vcs": True,
                "exclude": ["__pycache__"],
                "targets": {target: options},
            },
        }
    }
    builder = SdistBuilder if kind == "sdist" else WheelBuilder
    folder.mkdir(parents=True, exist_ok=True)
    # Another install may be reading a file of the same name, so it is replaced in one step.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (made,) = builder(str(package.folder), config=config).build(
            directory=scratch, versions=["editable" if kind == "editable" else "standard"]
        )
        os.replace(made, folder / Path(made).name)
    return folder / Path(made).name
