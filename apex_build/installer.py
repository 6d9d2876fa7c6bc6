"""What a build must know of the installer that runs it, and is not told."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path


def is_pips_copy(folder: Path) -> bool:
    """Whether pip cloned or unpacked `folder`, and so will delete it."""
    return folder.name.startswith("pip-req-build-") or bool(
        re.fullmatch(r"pip-(install|wheel|download|lock)-\w{8}", folder.parent.name)
    )


def is_uvs_clone(folder: Path) -> bool:
    return re.search(r"/git-v\d+/checkouts/\w+/\w+$", folder.as_posix()) is not None


def is_isolating_pip() -> bool:
    """Whether pip has hidden the user's packages from this process."""
    return "pip-build-env-" in os.environ.get("PYTHONPATH", "")


def environment_without_isolation() -> dict[str, str]:
    """For a child process that is to see the user's packages."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE") if is_isolating_pip() else ()
    return {name: value for name, value in os.environ.items() if name not in hiding}


def refuses_wheels() -> bool:
    """Whether pip would compile whatever we ask it for, as Apex's `--global-option` makes it."""
    words = [f"--{name[4:]}={value}" for name, value in os.environ.items() if name[:4] == "PIP_"]
    words += _about_parent("cmdline").split("\0")
    # The same words are harmless as the value of `--config-settings`.
    options = re.sub(r"(--config-settings?|-C) \S+", "", " ".join(words))
    pattern = r"(?i)(?<!\S)--((global|build|install)[-_]option|no[-_]binary[= ]:all:)"
    return re.search(pattern, options) is not None


def run() -> object:
    """What tells this run of the installer from others. Containers all reuse small process ids."""
    started = _about_parent("stat").rpartition(")")[2].split()[19:20]
    return platform.node(), os.getppid(), started


def _about_parent(name: str) -> str:
    """Empty where there is no /proc."""
    try:
        return os.fsdecode(Path(f"/proc/{os.getppid()}/{name}").read_bytes())
    except OSError:
        return ""
