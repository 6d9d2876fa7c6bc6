"""The one compile function, for builds and for run time. Needs no PyTorch and no GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from apex._core.errors import CompileError, KernelUnavailable
from apex._core.libraries import nvrtc_candidates
from apex._core.variant import COMPILE_OPTIONS, Variant

OLDEST_NVRTC = (11, 1)
OLDEST_ARCH = 70
_TEGRA = (72, 87, 88, 101, 110)
_INSTALL = (
    "Install a CUDA build of PyTorch, or NVIDIA's wheel for your CUDA version "
    "(pip install nvidia-cuda-nvrtc-cu12), or name a library in APEX_NVRTC."
)


class Target(NamedTuple):
    """An architecture such as 86, as machine code or as PTX that the driver finishes."""

    arch: int
    ptx: bool = False
    specific: bool = False  # With the instructions that only this one has, as in sm_90a.

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.arch}{'a' * self.specific}"

    def runs_on(self, arch: int) -> bool:
        """The one rule, for building and for loading. A Tegra chip shares no machine code."""
        if self.specific or self.arch in _TEGRA or (arch in _TEGRA and not self.ptx):
            return self.arch == arch
        return self.arch <= arch and (self.ptx or self.arch // 10 == arch // 10)


class Compiled(NamedTuple):
    """A cubin or PTX text, with the assembler's report if there is one."""

    image: bytes
    log: str

    @property
    def registers(self) -> int | None:
        return self._figure(r"Used (\d+) registers")

    @property
    def local_bytes(self) -> int | None:
        """Local memory of a thread: spilled registers, and arrays that never got any."""
        return self._figure(r"(\d+) bytes stack frame")

    def _figure(self, pattern: str) -> int | None:
        return max(map(int, re.findall(pattern, self.log)), default=None)


class Nvrtc:
    """One loaded NVRTC library."""

    def __init__(self, path: str) -> None:
        self.path = path
        # NVRTC opens its builtins by bare name, which works only if they are loaded already.
        if Path(path).is_file():
            for builtins in Path(path).parent.glob("*nvrtc-builtins*"):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor = c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = (major.value, minor.value)

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    @functools.cached_property
    def archs(self) -> tuple[int, ...]:
        """The architectures that both this compiler and our kernels support."""
        if self.version < (11, 2):  # Cannot be asked.
            return (70, 72, 75, 80, 86)
        count = c_int()
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        archs = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", archs)
        return tuple(arch for arch in archs if arch >= OLDEST_ARCH)

    def target_for(self, arch: int) -> Target:
        """The nearest cubin that runs on `arch`, else the newest PTX that does."""
        known = sorted(self.archs, reverse=True)
        for target in [Target(a) for a in known] + [Target(a, ptx=True) for a in known]:
            if target.runs_on(arch):
                return target
        raise KernelUnavailable(
            f"{self} cannot compile for compute capability {arch / 10}",
            "Install a PyTorch that was built for this GPU.",
        )

    def compile(self, variant: Variant, target: Target) -> Compiled:
        options = [*COMPILE_OPTIONS, f"--gpu-architecture={target}"]
        if not target.ptx and self.version >= (11, 8):
            options.append("--ptxas-options=-v")
        program = c_void_p()
        text, name = variant.text().encode(), variant.source.name.encode()
        self._call("nvrtcCreateProgram", byref(program), text, name, 0, None, None)
        try:
            argv = (c_char_p * len(options))(*(option.encode() for option in options))
            status = self._library.nvrtcCompileProgram(program, len(options), argv)
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompileError(f"{self} could not compile {variant} for {target}:\n{log}")
            return Compiled(self._fetch(program, "PTX" if target.ptx else "CUBIN"), log)
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _fetch(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *args: Any) -> None:
        status = getattr(self._library, name)(*args)
        if status:
            reason = self._library.nvrtcGetErrorString(status).decode()
            raise CompileError(f"{name} of {self.path} failed with {reason}")


@functools.lru_cache(maxsize=None)
def find_nvrtc() -> Nvrtc:
    """Load the first usable NVRTC: `APEX_NVRTC`, else PyTorch's, else NVIDIA's wheels."""
    problems = []
    for path in nvrtc_candidates():
        try:
            nvrtc = Nvrtc(path)
        except (OSError, AttributeError) as error:
            problems.append(str(error))
            continue
        if nvrtc.version >= OLDEST_NVRTC:
            return nvrtc
        problems.append(f"{path} is {nvrtc}, and kernels need 11.1")
    detail = f" ({'; '.join(dict.fromkeys(problems))})" if problems else ""
    raise KernelUnavailable(f"no usable NVRTC library was found{detail}", _INSTALL)
