"""How long `pip install .` takes on two cores with nothing cached, and one kernel to compile."""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from apex._core.family import installed_families
from apex._core.nvrtc import Target, find_nvrtc
from benchmarks.harness import OURS, Bench
from tests.install.environments import REPOSITORY, Environment, borrow

NEEDS_GPU = False
INSTALL_SECONDS = 90
COMPILE_MILLISECONDS = 1000


def run(bench: Bench) -> None:
    if bench.warm_up_only or sys.platform != "linux":
        return
    for case, measure in (("compile one kernel", _compile), ("pip install . on 2 cores", _install)):
        if bench.wants(case):
            measure(bench, case)


def _compile(bench: Bench, case: str) -> None:
    """Every prebuilt variant, as if it were not."""
    nvrtc = find_nvrtc()
    for family in installed_families():
        times = []
        for variant in set(family.prebuilt(90)) if family.prebuilt else ():
            start = time.perf_counter()
            nvrtc.compile(variant, Target(90))
            times.append(1000 * (time.perf_counter() - start))
        if times:
            values = {"median": statistics.median(times), "slowest": max(times)}
            _record(bench, f"{case}: {family.name}", "ms", values, max(times), COMPILE_MILLISECONDS)


def _install(bench: Bench, case: str) -> None:
    """With no GPU in sight, as in an image build, so that it compiles for two architectures."""
    cores = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        target = Environment(folder, [borrow(folder / "layer", "pip", "torch")], folder / "cache")
        os.sched_setaffinity(0, sorted(cores)[:2])
        try:
            start = os.times()
            target.install(REPOSITORY, CUDA_VISIBLE_DEVICES="")
            end = os.times()
        finally:
            os.sched_setaffinity(0, cores)
    wall = end.elapsed - start.elapsed
    cpu = end.children_user + end.children_system - start.children_user - start.children_system
    _record(bench, case, "s", {OURS: wall, "CPU time": cpu}, wall, INSTALL_SECONDS)


def _record(
    bench: Bench, case: str, unit: str, values: dict[str, float], figure: float, limit: int
) -> None:
    bench.record(case, unit, values, ratio=figure / limit, versus=f"{limit} {unit}", target=1.0)
