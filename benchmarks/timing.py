"""How time is measured. All results are microseconds for one call."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections import defaultdict
from typing import Callable, Iterator, Mapping, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
Inputs = TypeVar("Inputs")

# Five times an H100's L2, so that an input has left the cache before it is used again.
ROTATION_BYTES = 250 * 2**20


def rotating(make: Callable[[], Inputs], nbytes: int) -> Iterator[Inputs]:
    """Cycle through enough results of `make`, each of `nbytes`, that L2 never serves them."""
    copies = min(64, max(2, -(-ROTATION_BYTES // nbytes)))
    return itertools.cycle([make() for _ in range(copies)])


def kernel_times(call: Call, calls: int) -> dict[str, float]:
    """The profiler's time for each kernel, copy and fill of a call."""
    synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            call()
        synchronize()
    times: dict[str, float] = defaultdict(float)
    for event in profiler.events():
        on_gpu = event.device_type == torch.autograd.DeviceType.CUDA
        if on_gpu and not getattr(event, "is_user_annotation", False):
            times[event.name] += event.time_range.elapsed_us() / calls
    if not times:
        raise RuntimeError("the profiler saw no GPU work")
    return times


def wall_samples(contenders: Mapping[str, Call], calls: int, rounds: int) -> dict[str, list[float]]:
    """Times of synchronised loops. Contenders take turns, so drifting clocks hit all alike."""
    samples = defaultdict(list)
    for _ in range(rounds):
        for name, call in contenders.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            synchronize()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    return samples


def wall_times(contenders: Mapping[str, Call], calls: int, rounds: int) -> dict[str, float]:
    return medians(wall_samples(contenders, calls, rounds))


def medians(samples: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in samples.items()}


@functools.lru_cache(maxsize=None)
def copy_rate() -> float:
    """Bytes read plus bytes written in a microsecond of a 2 GiB device copy."""
    source = torch.randn(2**29, device="cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    copy()
    return 2 * 4 * source.numel() / sum(kernel_times(copy, 10).values())


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
