"""`apex.fuse` on unmodified transformers models, beside eager PyTorch, torch.compile and Liger.

Each job has a process of its own. All warm up at once, on short models, and then take turns.
"""

from __future__ import annotations

import gc
import importlib.util
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Sequence

import torch

from benchmarks import timing
from benchmarks.harness import GRAPHS, OURS, PEERS, Bench, check_losses
from benchmarks.jobs import JOBS, Job, make_model, training


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def warm_up(job: Job, contenders: Sequence[str]) -> float:
    """Fill the compilers' caches. Returns the seconds of our first step, with an empty cache."""
    seconds = {}
    with tempfile.TemporaryDirectory() as os.environ["APEX_CACHE_DIR"]:
        for contender in contenders:
            if contender not in ("pytorch", GRAPHS):
                model = make_model(job, "cuda", short=True)
                start = time.perf_counter()
                with training(job, contender, model) as step:
                    step().item()
                seconds[contender] = time.perf_counter() - start
                del model, step
                _release_memory()
    del os.environ["APEX_CACHE_DIR"]
    return seconds[OURS]


def measure(job: Job, contender: str, show_kernels: bool) -> dict[str, Any]:
    with training(job, contender, make_model(job, "cuda")) as step:
        losses = [step().item() for _ in range(3)]
        for _ in range(3 if contender == GRAPHS else 0):  # Replay begins with the fifth step.
            step()
        torch.cuda.reset_peak_memory_stats()
        # The first round brings the GPU to the clock that it can keep.
        samples = timing.wall_samples({contender: step}, calls=3, rounds=6)[contender][1:]
        peak = torch.cuda.max_memory_allocated() / 2**30
        reserved = torch.cuda.max_memory_reserved() / 2**30  # A graph's pool shows only here.
        if show_kernels:
            Bench(show_kernels=True).compare(job.model_type, {contender: step}, calls=1)
    times = [sample / 1000 for sample in samples]
    return {"losses": losses, "ms": times, "peak": peak, "reserved": reserved}


def measure_all(job: Job, contenders: Sequence[str], show_kernels: bool) -> dict[str, Any]:
    figures = {}
    # Ours is last, since a profiler that has run slows every later launch.
    for contender in reversed(contenders):
        figures[contender] = measure(job, contender, show_kernels and contender == OURS)
        _release_memory()
    return figures


def run(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        print("models: skipped, since it needs transformers and peft")
        return
    peers = [peer for peer in PEERS if bench.has_peer(peer)]
    spawn = multiprocessing.get_context("spawn")
    started = []
    for name, job in JOBS.items():
        if bench.wants(name):
            contenders = [
                OURS,
                GRAPHS,
                *[peer for peer in peers if peer != "liger" or job.has_liger],
            ]
            process = ProcessPoolExecutor(1, spawn)
            started.append((name, contenders, process, process.submit(warm_up, job, contenders)))
    first_steps = {name: warming.result() for name, _, _, warming in started}
    for name, contenders, process, _ in started:
        with process:
            if not bench.warm_up_only:
                found = process.submit(measure_all, JOBS[name], contenders, bench.show_kernels)
                report(bench, name, found.result(), first_steps[name])


def report(bench: Bench, name: str, figures: dict[str, Any], first_step: float) -> None:
    losses, times, peaks, reserved = (
        {contender: found[key] for contender, found in figures.items()}
        for key in ("losses", "ms", "peak", "reserved")
    )
    check_losses(name, losses)
    bench.record_samples(name, "wall ms", times)
    bench.record(name, "peak GiB", peaks)
    bench.record(name, "reserved GiB", reserved)
    bench.record(name, "first step s", {OURS: first_step})
