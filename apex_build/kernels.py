"""Compiles kernel variants through ninja. What an earlier build compiled is not compiled again."""

from __future__ import annotations

import os
import pickle
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Iterable, NamedTuple

import apex
from apex._core import cache
from apex._core.images import cache_name
from apex._core.nvrtc import Compiled, Nvrtc, Target
from apex._core.variant import Variant
from apex_build.errors import BuildError
from apex_build.storage import lasting_folder
from apex_build.tools import find_ninja


class Output(NamedTuple):
    """One variant for one target. `path` is a cache entry; the assembler's log lies beside it."""

    variant: Variant
    target: Target
    path: Path

    @property
    def log_path(self) -> Path:
        return self.path.with_name(self.path.name + ".log")

    def read(self) -> Compiled | None:
        image, log = cache.read_entry(self.path), cache.read_entry(self.log_path)
        return None if image is None or log is None else Compiled(image, log.decode())


def compile_all(nvrtc: Nvrtc, wanted: Iterable[tuple[Variant, Target]]) -> list[Output]:
    """Raises `BuildError`, with the compiler's log, if any variant does not compile."""
    folder = lasting_folder("build")
    outputs = {}
    for variant, target in wanted:
        path = folder / cache_name(variant, nvrtc, target)
        outputs[path] = Output(variant, target, path)
    missing = [output for output in outputs.values() if output.read() is None]
    if missing:
        with tempfile.TemporaryDirectory(prefix="apex-ninja-") as scratch:
            _write_manifest(Path(scratch), nvrtc, missing)
            _run_ninja(scratch)
    return list(outputs.values())


def _write_manifest(folder: Path, nvrtc: Nvrtc, outputs: list[Output]) -> None:
    worker = [sys.executable, "-I", "-S", str(Path(__file__).with_name("worker.py")), nvrtc.path]
    command = subprocess.list2cmdline(worker) if os.name == "nt" else shlex.join(worker)
    lines = ["rule nvrtc", f"  command = {command.replace('$', '$$')} $in"]
    # Starting Python and NVRTC costs as much as compiling a variant, so each core gets one process.
    # Neighbours take about equally long, and are dealt out in turn.
    processes = min(_jobs(), len(outputs))
    for start in range(processes):
        batch = outputs[start::processes]
        job = [(output.variant, output.target, output.path, output.log_path) for output in batch]
        (folder / f"{start}.job").write_bytes(pickle.dumps(apex.__path__) + pickle.dumps(job))
        paths = " ".join(re.sub(r"([$ :])", r"$\1", str(output.path)) for output in batch)
        lines += [
            f"build {paths}: nvrtc {start}.job",
            f"  description = {nvrtc}: {len(batch)} kernels",
        ]
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", "utf-8")


def _run_ninja(folder: str) -> None:
    ninja = find_ninja()
    if ninja is None:
        raise BuildError("ninja was not found", "Run: pip install ninja")
    done = subprocess.run(
        [ninja, "-j", str(_jobs())],
        cwd=folder,
        env={**os.environ, "NINJA_STATUS": "[%f/%t] "},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        # The log goes into metadata, so ninja's own lines, with this machine's paths, stay out.
        chatter = r"(?m)^(FAILED: .*\n.*|\[\d+/\d+\] .*|ninja: build stopped.*)\n"
        log = re.sub(chatter, "", done.stdout)
        first = re.search(r"^.*\berror\b.*", log, re.MULTILINE | re.IGNORECASE)
        raise BuildError(
            "a kernel does not compile" + (f" ({first[0].strip()})" if first else ""),
            "Mend the kernel, or name another NVRTC in APEX_NVRTC, and install again.",
            log,
        )


def _jobs() -> int:
    named = os.environ.get("MAX_JOBS", "")
    if named.isdigit() and int(named) > 0:
        return int(named)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(cores or 1, 32)
