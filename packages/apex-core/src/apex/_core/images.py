"""Finds machine code for a variant: in its wheel, in the user's cache, or by compiling it."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, NamedTuple

from apex._core import cache
from apex._core.errors import KernelUnavailable
from apex._core.nvrtc import OLDEST_ARCH, Nvrtc, Target, find_nvrtc
from apex._core.settings import switch
from apex._core.variant import Variant


class Image(NamedTuple):
    data: bytes
    origin: str  # "prebuilt", "cache" or "compiled"


def prebuilt_path(variant: Variant, target: Target) -> Path:
    """Where a wheel keeps `variant`: in `prebuilt/`, beside its source."""
    return variant.source.parent / "prebuilt" / f"{variant.key()}.{target}"


def cache_name(variant: Variant, nvrtc: Nvrtc, target: Target) -> str:
    return "{}.nvrtc{}.{}.{}".format(variant.key(), *nvrtc.version, target)


def is_prebuilt(variant: Variant, arch: int) -> bool:
    """Whether the wheel holds machine code of `variant` for a GPU of `arch`."""
    return any(_prebuilt(variant, arch, ptx=False))


def images(variant: Variant, arch: int) -> Iterator[Image]:
    """Yield images for a GPU of `arch`, cheapest first, until the caller's driver accepts one.

    Raises `KernelUnavailable` at the end if compiling is not possible.
    """
    yield from _prebuilt(variant, arch, ptx=False)
    try:
        yield from local_images(variant, arch)
    except KernelUnavailable:
        # Last, because the driver takes longer over PTX than NVRTC does over the source.
        yield from _prebuilt(variant, arch, ptx=True)
        raise


def local_images(variant: Variant, arch: int) -> Iterator[Image]:
    """Yield the cached image, then a newly compiled one, which replaces it."""
    nvrtc = find_nvrtc()
    target = nvrtc.target_for(arch)
    if variant.only_arch:
        target = Target(variant.only_arch, specific=True)
        if not target.runs_on(arch) or nvrtc.version < (12, 0):
            raise KernelUnavailable(f"{variant} needs {target}, and so NVRTC 12", expected=True)
    name = cache_name(variant, nvrtc, target)
    cached = cache.load(name)
    if cached is not None:
        yield Image(cached, "cache")
    if switch("APEX_NO_JIT"):
        raise KernelUnavailable(
            f"{variant} is neither prebuilt nor cached for {target}, and APEX_NO_JIT is set",
            "Run the job once without APEX_NO_JIT to fill the cache.",
        )
    image = nvrtc.compile(variant, target).image
    cache.store(name, image)
    yield Image(image, "compiled")


def _prebuilt(variant: Variant, arch: int, ptx: bool) -> Iterator[Image]:
    stem = prebuilt_path(variant, Target(arch))
    for older in range(arch, OLDEST_ARCH - 1, -1):
        target = Target(older, ptx)
        data = cache.read_entry(stem.with_suffix(f".{target}")) if target.runs_on(arch) else None
        if data is not None:
            yield Image(data, "prebuilt")
