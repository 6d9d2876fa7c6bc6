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
from apex._core.report import (
    ALIAS_NAME,
    CORE_NAME,
    META_NAME,
    distribution,
    installed_report,
    other_apex,
)


class Problem(NamedTuple):
    what: str
    remedy: str


def our_distributions() -> dict[str, metadata.Distribution]:
    names = [META_NAME, CORE_NAME, *(f"apex-{family}" for family in entry_points())]
    if other_apex() is None:
        names.append(ALIAS_NAME)
    found = {name: distribution(name) for name in names}
    return {name: installed for name, installed in found.items() if installed is not None}


def reinstall_command() -> str:
    names = " ".join(our_distributions())
    return f"Run: pip uninstall -y {names}; then, in a checkout of apex-kernels: pip install ."


def problems() -> list[Problem]:
    return [*_strangers(), *_changed_files(), *_skew(), *_leftovers(), *_clients()]


def _strangers() -> Iterator[Problem]:
    stranger = other_apex()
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
    for name, installed in our_distributions().items():
        # Not `installed.files`, which leaves out the missing ones from Python 3.12 on.
        rows = csv.reader((installed.read_text("RECORD") or "").splitlines())
        changed = [
            path
            for path, digest, *_ in filter(None, rows)
            if path.endswith(".py")
            and digest.startswith("sha256=")
            and digest != _record_digest(Path(str(installed.locate_file(path))))
        ]
        if changed:
            yield Problem(
                f"{len(changed)} of the files of {name} were replaced or deleted, "
                f"such as {changed[0]}",
                reinstall_command(),
            )


def _skew() -> Iterator[Problem]:
    versions = {name: installed.version for name, installed in our_distributions().items()}
    if CORE_NAME not in versions:
        return
    core = versions[CORE_NAME]
    core_public, _, core_source = core.partition("+")
    for name, version in versions.items():
        public, _, source = version.partition("+")
        # A family's version ends with that of its core. Released and editable ones have no hash.
        is_family = name not in (META_NAME, ALIAS_NAME)
        has_hashes = is_family and source and core_source and "editable" not in version + core
        if public != core_public or (has_hashes and not source.endswith(core_source)):
            yield Problem(
                f"version skew: {name} was built for another {CORE_NAME} than {core}",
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


def _install_time(installed: metadata.Distribution) -> float:
    records = [file for file in installed.files or () if file.name == "RECORD"]
    return max((os.path.getmtime(file.locate()) for file in records), default=0.0)


def _clients() -> Iterator[Problem]:
    if "norm" not in entry_points() and importlib.util.find_spec("megatron") is not None:
        yield Problem(
            "Megatron is installed without apex-norm. It takes any importable `apex` as proof of "
            "fused LayerNorm, and fails to build its models",
            how_to_install("apex-norm"),
        )
    if "amp" not in entry_points() and ALIAS_NAME in our_distributions():
        yield Problem(
            "our distribution named apex is installed without apex-amp. transformers 4 takes that "
            "name as proof of `apex.amp`, and fails to import its Trainer",
            how_to_install("apex-amp"),
        )


def _record_digest(path: Path) -> str | None:
    try:
        digest = hashlib.sha256(path.read_bytes()).digest()
    except OSError:
        return None
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
