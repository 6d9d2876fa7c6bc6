"""A kernel variant: one `.cu` file with its compile-time constants. Needs no PyTorch."""

from __future__ import annotations

import functools
import hashlib
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Union

Constant = Union[bool, int, str]

INCLUDE_DIR = Path(__file__).with_name("include")
COMPILE_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
# Bytes of an element, by the prelude's name for its type.
ITEM_SIZES = {"f32": 4, "f16": 2, "bf16": 2}

_INCLUDE = re.compile(r'#include "([^"]+)"')
_PARAMETER = re.compile(r"(\d*)([PqQiIfdT])")


@dataclass(frozen=True)
class Variant:
    """Everything that decides a kernel's machine code, but for the architecture.

    `source` defines one kernel, named as the file is. `parameters` has one `struct` code for each
    of its parameters: `P` pointer, `q` i64, `Q` u64, `i` int, `I` u32, `f` float, `d` double, and
    a count in front for an `Array<T, N>`. `T` is a `TensorMap`. The compiler checks the codes
    against the kernel's signature.
    """

    source: Path
    parameters: str
    threads: int
    shared_bytes: int
    constants: tuple[tuple[str, Constant], ...]
    only_arch: int = 0  # If set, it needs instructions that no other architecture has.

    @classmethod
    def of(
        cls,
        source: Path,
        parameters: str,
        *,
        threads: int,
        shared_bytes: int = 0,
        **constants: Constant,
    ) -> Variant:
        """In the kernel a str constant is a type, and `THREADS` is the block size.

        `shared_bytes` is the dynamic shared memory of each block.
        """
        return cls(source, parameters, threads, shared_bytes, tuple(sorted(constants.items())))

    @property
    def name(self) -> str:
        return self.source.stem

    @property
    def packing(self) -> str:
        """The parameters as a format of `struct`."""
        return self.parameters.replace("T", "128s")

    def __str__(self) -> str:
        constants = "".join(f", {name}={value}" for name, value in self.constants)
        return f"{self.name}(THREADS={self.threads}{constants})"

    def text(self) -> str:
        """The whole translation unit: prelude, constants, source, and the signature check."""
        lines = [_declare(name, value) for name, value in self.constants]
        seen: set[Path] = set()
        return "\n".join(
            [
                f"constexpr int THREADS = {self.threads};",
                _inline(INCLUDE_DIR / "prelude.cuh", seen),
                *lines,
                _inline(self.source, seen),
                self._signature_check(),
            ]
        )

    def key(self) -> str:
        """A file name stem that changes with the code. Any compiler's output may bear it."""
        digest = hashlib.sha256(repr((self.text(), COMPILE_OPTIONS)).encode()).hexdigest()
        return f"{self.name}-{digest[:24]}"

    def _signature_check(self) -> str:
        codes = self.parameters.replace(" ", "")
        assert not _PARAMETER.sub("", codes), f"unknown code in parameters {self.parameters!r}"
        # On sm_90 a kernel's parameters begin 16 bytes past a multiple of 64.
        for tensor_map in re.finditer("T", codes):
            offset = struct.calcsize(codes[: tensor_map.start()].replace("T", "128s"))
            assert offset % 64 == 48, f"a tensor map of {self.name} lies at {offset}"
        slots = ", ".join(
            f"Slot<'{code}', {count or 1}>" for count, code in _PARAMETER.findall(codes)
        )
        return (
            f"static_assert(Same<Signature<decltype({self.name})>::Slots, SlotList<{slots}>>"
            f'::value, "Python passes {codes}, which is not the signature of {self.name}");\n'
        )


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    return f"constexpr int {name} = {value};"


@functools.lru_cache(maxsize=None)
def _read(path: Path) -> list[str]:
    return path.read_text("utf-8").splitlines()


def _inline(path: Path, seen: set[Path]) -> str:
    """Expand includes, each file once, relative to `path` or else from the prelude's folder."""
    if path in seen:
        return ""
    seen.add(path)
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(_read(path), start=1):
        include = _INCLUDE.match(line)
        if include is None:
            lines.append(line)
            continue
        beside = (path.parent / include[1]).resolve()
        lines.append(_inline(beside if beside.exists() else INCLUDE_DIR / include[1], seen))
        lines.append(f'#line {number + 1} "{path.name}"')
    return "\n".join(lines)
