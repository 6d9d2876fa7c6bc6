"""What GPU architectures offer, and their spellings in `TORCH_CUDA_ARCH_LIST`."""

from __future__ import annotations

import os
import re

from apex._core.nvrtc import Target

# A wheelhouse holds those of these that its toolkit knows.
COMMON = (70, 75, 80, 86, 89, 90, 100, 120)

# The others have 99 KiB. A wrong entry costs a compilation, since a launch asks the GPU itself.
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163}
_SHARED_KIB.update(dict.fromkeys((90, 100, 101, 103, 107, 110), 227))

_ALL = " ".join(str(arch / 10) for arch in COMMON)
_NAMES = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+PTX",
    "all": _ALL,
    "common": _ALL,
    "auto": "",
    "native": "",
}
_WORD = re.compile(r"[^\s;,\"']+")
# The kernels use nothing that the suffixes of 9.0a and 10.0f unlock.
_NUMBER = re.compile(r"(\d{1,2})\.(\d)[af]?")


def shared_bytes(arch: int) -> int:
    """The shared memory that one block may ask for. Where there is a GPU, ask `Gpu` instead."""
    return 1024 * _SHARED_KIB.get(arch, 99)


def from_environment() -> tuple[list[Target], list[str]]:
    """What `TORCH_CUDA_ARCH_LIST` names, and a notice for each word that we do not know.

    It is set for PyTorch, whose next version may know more names.
    """
    targets, notices = set(), []
    for word in _WORD.findall(os.environ.get("TORCH_CUDA_ARCH_LIST", "")):
        try:
            targets.update(parse(word))
        except ValueError as error:
            notices.append(f"TORCH_CUDA_ARCH_LIST: {error}. That word was ignored.")
    return sorted(targets), notices


def parse(text: str) -> list[Target]:
    """The targets that `text` names, in order. An empty list leaves the choice to the caller."""
    targets: set[Target] = set()
    for word in _WORD.findall(text):
        stem, ptx = re.subn(r"\+ptx$", "", word.lower())
        number = _NUMBER.fullmatch(stem)
        if number:
            found = [Target(int(number[1] + number[2]))]
        elif stem in _NAMES:
            found = parse(_NAMES[stem])
        else:
            raise ValueError(
                f"{word!r} is not a GPU architecture; "
                "write a list like '8.0;8.6+PTX' or 'Ampere Hopper'"
            )
        targets.update(found, [Target(found[-1].arch, ptx=True)] if ptx and found else [])
    return sorted(targets)
