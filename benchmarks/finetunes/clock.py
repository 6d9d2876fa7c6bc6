"""Times chosen stretches of a training run, which tells it of each step."""

from __future__ import annotations

import contextlib
import math
import re
import time
from typing import Any, Iterator, Sequence

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import timing

_ATTENTION = "flash|fmha|sdpa|[aA]ttention"
_PRODUCTS = "[gG]emm|nvjet|cutlass|cublas|hopper_product"
_NOISE = r"void |at::native::|std::|c10::|\(anonymous namespace\)::"


class Clock:
    """It waits for the GPU only after the steps that `marks` counts. Without any, it warms up.

    Memory is measured between the last two marks. One more step after those is profiled.
    """

    def __init__(self, marks: Sequence[int] = (), profiles: bool = False) -> None:
        self.marks, self.profiles, self.is_warming = marks, profiles, not marks
        self.steps, self.first_loss, self.kernels = 0, math.nan, ""
        self.times: dict[int, float] = {}
        self.memory: dict[str, float] = {}
        self.report: Any = None  # That of `apex.fuse`.
        self._profiler: Any = None
        self._uncounted = 0.0

    def begin(self) -> None:
        timing.synchronize()
        self.times[0] = time.perf_counter()

    def step(self) -> None:
        self.steps += 1
        if self._profiler is not None:
            timing.synchronize()
            self._profiler.stop()
            self.kernels = _list_kernels(self._profiler)
        if self.steps in self.marks:
            timing.synchronize()
            self.times[self.steps] = time.perf_counter() - self._uncounted
        if not torch.cuda.is_available():
            return
        if self.is_warming:  # Other processes are using the GPU too.
            torch.cuda.empty_cache()
        elif self.steps == self.marks[-2]:
            torch.cuda.reset_peak_memory_stats()
        elif self.steps == self.marks[-1]:
            self.memory["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
            self.memory["reserved GiB"] = torch.cuda.max_memory_reserved() / 2**30
            if self.profiles:
                self._profiler = profile(activities=[ProfilerActivity.CUDA])
                self._profiler.start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        timing.synchronize()
        start = time.perf_counter()
        yield
        timing.synchronize()
        self._uncounted += time.perf_counter() - start

    def seconds(self, start: int, stop: int) -> float:
        return self.times[stop] - self.times[start]


def _list_kernels(profiler: Any) -> str:
    events = [(e.self_device_time_total / 1000, e.count, e.key) for e in profiler.key_averages()]
    kernels = sorted((event for event in events if event[0]), reverse=True)
    totals = {"attention": 0.0, "products": 0.0, "others": 0.0}
    for ms, _, name in kernels:
        kind = "products" if re.search(_PRODUCTS, name) else "others"
        totals["attention" if re.search(_ATTENTION, name) else kind] += ms
    parts = ", ".join(f"{kind} {ms:.1f}" for kind, ms in totals.items())
    lines = [f"{sum(k[1] for k in kernels)} kernels take {sum(totals.values()):.1f} ms ({parts})"]
    for ms, count, name in kernels[:24]:
        lines.append(f"    {ms:8.2f} x{count:<5} {re.sub(_NOISE, '', name)[:100]}")
    return "".join(f"{line}\n" for line in lines)
