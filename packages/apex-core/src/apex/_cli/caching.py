"""Fills, shows and clears the kernel cache."""

from __future__ import annotations

import functools
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from apex._core import archs, cache, driver
from apex._core.errors import DriverError, KernelUnavailable
from apex._core.family import installed_families
from apex._core.images import cache_name, is_prebuilt
from apex._core.nvrtc import OLDEST_ARCH, find_nvrtc
from apex._core.variant import Variant

# Only what we wrote is counted or removed: APEX_CACHE_DIR may name a folder with other files.
_KERNELS = "*.nvrtc[0-9]*"
_FROM_BUILDS = (f"build/{_KERNELS}", "wheels/handover-*", "wheels/apex_*", "wheels/packaging-*")
_PARTIAL = "tmp*.partial"


def warm_up(names: list[str], arch_list: str | None, shared: bool) -> None:
    """Compile each family's common variants that its wheel lacks. `APEX_NO_JIT` does not apply."""
    families = {family.name: family for family in installed_families()}
    for name in names:
        if name not in families:
            raise ValueError(f"{name!r} is not an installed family: {', '.join(families)}")
    for arch in _architectures(arch_list):
        if arch < OLDEST_ARCH:
            print(f"sm_{arch}: too old for kernels")
            continue
        for name in names or families:
            variants = families[name].prebuilt
            if variants is not None:
                with ThreadPoolExecutor(os.cpu_count()) as pool:
                    counts = Counter(pool.map(functools.partial(_warm, arch), variants(arch)))
                print(f"sm_{arch} {name}: " + ", ".join(f"{n} {how}" for how, n in counts.items()))
    if shared:
        for folder in _own_folders():
            folder.chmod(0o755)
            for entry in folder.glob(_KERNELS):
                entry.chmod(0o644)


def show() -> None:
    for folder in cache.folders():
        if folder.exists() and not cache.is_trusted(folder):
            print(f"{folder}: not used, because another user owns it or can write to it")
            continue
        kernels = list(folder.glob(_KERNELS))
        built = [path for pattern in _FROM_BUILDS for path in folder.glob(pattern)]
        print(f"{folder}: {len(kernels)} kernels ({_size(kernels)}), {_size(built)} from builds")
        for name, count in sorted(Counter(path.name.split("-")[0] for path in kernels).items()):
            print(f"  {count:>5}  {name}")


def clear() -> None:
    patterns = (_KERNELS, _PARTIAL, *_FROM_BUILDS)
    paths = [path for folder in _own_folders() for name in patterns for path in folder.glob(name)]
    size = _size(paths)
    for path in paths:
        path.unlink(missing_ok=True)
    print(f"Removed {len(paths)} files ({size}).")


def _architectures(arch_list: str | None) -> list[int]:
    named, notices = (archs.parse(arch_list), []) if arch_list else archs.from_environment()
    for notice in notices:
        print(notice)
    try:
        return sorted({target.arch for target in named} or {arch for _, arch in driver.devices()})
    except (KernelUnavailable, DriverError):
        raise ValueError("there is no GPU here; name the ones to serve, as in --arch 9.0") from None


def _warm(arch: int, variant: Variant) -> str:
    if is_prebuilt(variant, arch):
        return "in the wheel"
    nvrtc = find_nvrtc()
    target = nvrtc.target_for(arch)
    name = cache_name(variant, nvrtc, target)
    if cache.load(name) is not None:
        return "cached already"
    if not cache.store(name, nvrtc.compile(variant, target).image):
        raise OSError("cannot write to the cache; name a folder in APEX_CACHE_DIR")
    return "compiled"


def _own_folders() -> list[Path]:
    return [f for f in cache.folders() if f.is_dir() and cache.is_trusted(f)]


def _size(paths: list[Path]) -> str:
    return f"{sum(path.stat().st_size for path in paths) / 1e6:.1f} MB"
