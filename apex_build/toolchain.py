"""Chooses the compiler and the architectures of a build, and gathers the facts for its guards."""

from __future__ import annotations

import functools
import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from apex._core import archs
from apex._core.errors import KernelUnavailable
from apex._core.facts import Facts
from apex._core.nvrtc import Nvrtc, Target, find_nvrtc
from apex_build import installer
from apex_build.errors import BuildError

NVRTC_WHEELS = {
    "cu118": "nvidia-cuda-nvrtc-cu11==11.8.*",
    "cu121": "nvidia-cuda-nvrtc-cu12==12.1.*",
    "cu128": "nvidia-cuda-nvrtc-cu12==12.8.*",
    "cu130": "nvidia-cuda-nvrtc==13.0.*",
}
# Code for 8.0 also runs on 8.6 and 8.9. Other GPUs compile their kernels on first use.
_WITHOUT_A_GPU = [80, 90]


class Machine(NamedTuple):
    """Where the wheels are going."""

    facts: Facts
    nvrtc: str | None
    archs: list[int]
    has_other_apex: bool


@dataclass
class Toolchain:
    facts: Facts
    nvrtc: Nvrtc | None = None
    # What to compile, and the GPU whose variants it holds: an 8.9 may get code for sm_86.
    targets: list[tuple[Target, int]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def for_this_machine(cls, compiles: bool) -> Toolchain:
        machine = probe()
        if not (compiles and platform_has_nvrtc()):
            return cls(machine.facts)
        nvrtc = Nvrtc(machine.nvrtc) if machine.nvrtc else _own_nvrtc()
        return cls._with(machine.facts, nvrtc, machine.archs or _WITHOUT_A_GPU)

    @classmethod
    def for_other_machines(cls) -> Toolchain:
        """This machine's PyTorch and GPU play no part, but a toolkit's own cuBLASLt does."""
        nvrtc = _own_nvrtc()
        facts = probe(with_site_packages=False).facts._replace(python=None)
        toolchain = cls._with(facts, nvrtc, [arch for arch in archs.COMMON if arch in nvrtc.archs])
        if not toolchain.targets:
            raise BuildError(
                "these wheels would hold no kernels",
                "Name a newer GPU in TORCH_CUDA_ARCH_LIST, or unset it.",
                "\n".join(toolchain.notes),
            )
        return toolchain

    @classmethod
    def _with(cls, facts: Facts, nvrtc: Nvrtc, default: list[int]) -> Toolchain:
        named, notes = archs.from_environment()
        toolchain = cls(facts._replace(nvrtc="{}.{}".format(*nvrtc.version)), nvrtc, notes=notes)
        for wish in named or [Target(arch) for arch in default]:
            try:
                target = nvrtc.target_for(wish.arch)
            except KernelUnavailable:
                toolchain.notes.append(f"No kernels for {wish}: that GPU is too old for {nvrtc}.")
                continue
            if target.arch != wish.arch:
                toolchain.notes.append(f"{nvrtc} does not know {wish}; {target} serves that GPU.")
            gpu = target.arch if target.ptx else wish.arch
            toolchain.targets.append((Target(target.arch, target.ptx or wish.ptx), gpu))
        return toolchain

    @property
    def tag(self) -> str:
        """Such as `cu128`."""
        return "cu{}{}".format(*self.nvrtc.version) if self.nvrtc else ""


def platform_has_nvrtc() -> bool:
    """Whether one is installed, or NVIDIA makes a wheel of it for this platform."""
    system = platform.libc_ver()[0] if sys.platform == "linux" else sys.platform
    wheels = {("glibc", "x86_64"), ("glibc", "aarch64"), ("win32", "AMD64")}
    return (system, platform.machine()) in wheels or probe().nvrtc is not None


def nvrtc_to_fetch() -> str | None:
    """The wheel that the build needs if it sees no NVRTC, else None."""
    machine = probe()
    if machine.nvrtc is not None:
        return None
    try:
        _own_nvrtc()
    except BuildError:
        # A driver runs the code of its own CUDA generation, and of earlier ones.
        major = int((machine.facts.cublaslt_toolkit or "12").split(".")[0])
        return NVRTC_WHEELS["cu118" if major < 12 else "cu128"]
    return None


@functools.lru_cache(maxsize=None)
def probe(with_site_packages: bool = True) -> Machine:
    """Ask the interpreter that is being installed into, without what pip added to hide it."""
    environment = installer.environment_without_isolation()
    options = [] if with_site_packages else ["-I", "-S"]
    command = [sys.executable, *options, str(Path(__file__).with_name("probe.py"))]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise BuildError(f"could not inspect {sys.executable}: {last_line}")
    found = json.loads(done.stdout.splitlines()[-1])
    if os.environ.get("APEX_NVRTC") and found["nvrtc"] is None:
        _own_nvrtc()  # Raises, with the reason.
    return Machine(Facts(*found["facts"]), found["nvrtc"], found["archs"], found["other"])


def _own_nvrtc() -> Nvrtc:
    try:
        return find_nvrtc()
    except (KernelUnavailable, ValueError) as error:
        raise BuildError(str(error).rstrip(".")) from None
