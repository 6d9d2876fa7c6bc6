"""Finds what is wrong between distributions: strangers in our folder, skew, and clients' needs."""

from __future__ import annotations

import base64
import csv
import hashlib
import importlib.util
import os
import sys
from importlib import metadata
from pathlib import Path
from typing import Iterator, NamedTuple

from apex._core.family import entry_points, how_to_install
from apex._core.report import CORE_NAME, META_NAME, installed_report


class Problem(NamedTuple):
    what: str
    remedy: str


def our_distributions() -> dict[str, metadata.Distribution]:
    found = {}
    for name in (META_NAME, CORE_NAME, *(f"apex-{family}" for family in entry_points())):
        distribution = _distribution(name)
        if distribution is not None:
            found[name] = distribution
    return found


def reinstall_command() -> str:
    names = " ".join(our_distributions())
    return f"Run: pip uninstall -y {names}; then, in a checkout of apex-kernels: pip install ."


def problems() -> list[Problem]:
    return [*_strangers(), *_changed_files(), *_skew(), *_leftovers(), *_megatron()]


def _strangers() -> Iterator[Problem]:
    stranger = _distribution("apex")
    if stranger is not None:
        is_nvidias = "nvidia" in (stranger.metadata["Summary"] or "").lower()
        who = "NVIDIA Apex" if is_nvidias else "The unrelated PyPI project named apex"
        yield Problem(
            f"{who} ({stranger.version}) is installed, and uses the same `apex` folder",
            reinstall_command().replace("-y ", "-y apex ", 1),
        )
        return
    ours = Path(__file__).resolve().parents[1]
    for entry in dict.fromkeys(map(os.path.abspath, sys.path)):
        folder = Path(entry, "apex")
        if (folder / "__init__.py").is_file() and not (folder / "_core").is_dir():
            yield Problem(
                f"{folder} is another `apex` package, which competes with {ours}",
                "Remove it, or take its folder off PYTHONPATH.",
            )


def _changed_files() -> Iterator[Problem]:
    """Installing another `apex` overwrites files of ours, and uninstalling it deletes them."""
    for name, distribution in our_distributions().items():
        # Not `distribution.files`, which leaves out the missing ones from Python 3.12 on.
        rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
        changed = [
            path
            for path, digest, *_ in filter(None, rows)
            if path.endswith(".py")
            and digest.startswith("sha256=")
            and digest != _record_digest(Path(str(distribution.locate_file(path))))
        ]
        if changed:
            yield Problem(
                f"{len(changed)} of the files of {name} were replaced or deleted, "
                f"such as {changed[0]}",
                reinstall_command(),
            )


def _skew() -> Iterator[Problem]:
    installed = our_distributions()
    if CORE_NAME not in installed:
        return
    core = installed[CORE_NAME].version
    for name, distribution in installed.items():
        pins = [r.partition("==")[2] for r in distribution.requires or () if CORE_NAME in r]
        public = distribution.version.partition("+")[0]
        wanted = pins[0] if pins and pins[0] else public
        if wanted not in (core, core.partition("+")[0]):
            yield Problem(
                f"version skew: {name} was built for {CORE_NAME} {wanted}, but {core} is installed",
                reinstall_command(),
            )


def _leftovers() -> Iterator[Problem]:
    """pip keeps the old version of a family that no longer builds."""
    installed = our_distributions()
    for name, outcome in installed_report().families.items():
        failed = outcome.version is None and outcome.selected and name in installed
        if failed and _install_time(installed[name]) < _install_time(installed[META_NAME]):
            yield Problem(
                f"{name} is from an earlier install. The last one left it out: {outcome.detail}",
                outcome.remedy,
            )


def _install_time(distribution: metadata.Distribution) -> float:
    records = [file for file in distribution.files or () if file.name == "RECORD"]
    return max((os.path.getmtime(file.locate()) for file in records), default=0.0)


def _megatron() -> Iterator[Problem]:
    if "norm" not in entry_points() and importlib.util.find_spec("megatron") is not None:
        yield Problem(
            "Megatron is installed without apex-norm. It takes any importable `apex` as proof of "
            "fused LayerNorm, and fails to build its models",
            how_to_install("apex-norm"),
        )


def _distribution(name: str) -> metadata.Distribution | None:
    try:
        found = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None
    # Before Python 3.10, "apex" may also match a folder such as apex-kernels-0.1.dist-info.
    return found if (found.metadata["Name"] or "").lower().replace("_", "-") == name else None


def _record_digest(path: Path) -> str | None:
    try:
        digest = hashlib.sha256(path.read_bytes()).digest()
    except OSError:
        return None
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
