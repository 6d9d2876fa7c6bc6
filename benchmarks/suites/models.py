"""`apex.fuse` on unmodified transformers models, beside eager PyTorch, torch.compile and Liger.

Each job has a process of its own. They warm their compilers up side by side, and then take turns.
"""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, Iterator, Mapping, Sequence

import torch

from benchmarks import timing
from benchmarks.harness import FP8, GRAPHS, OURS, PEERS, WHOLE, Bench, check_losses
from benchmarks.jobs import JOBS, Job, make_model, training
from benchmarks.timing import Call

# More would not fit into 80 GB. A model that was compiled as a whole keeps its memory until timed.
WARMING_AT_ONCE, WHOLE_AT_ONCE = 4, 3

# The step that was compiled as a whole, and its first losses. No short model can warm that up.
_whole: dict[str, Any] = {}
_kept = contextlib.ExitStack()


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def warm_up(job: Job, contenders: Sequence[str]) -> None:
    for contender in contenders:
        if contender == WHOLE:
            whole = _kept.enter_context(training(job, WHOLE, make_model(job, "cuda")))
            _whole.update(step=whole, losses=[whole().item() for _ in range(3)])
        elif contender in ("compile", "liger"):
            with training(job, contender, make_model(job, "cuda", short=True)) as step:
                step(update=False).item()
            del step
        _release_memory()


def _time(step: Call) -> list[float]:
    """Milliseconds. The first round only brings the GPU to a clock that it can keep."""
    samples = timing.wall_samples({"": step}, calls=3, rounds=6)[""]
    return [sample / 1000 for sample in samples[1:]]


def measure(job: Job, contender: str, show_kernels: bool) -> dict[str, Any]:
    if contender == WHOLE:
        return {"losses": _whole["losses"], "wall ms": _time(_whole["step"])}
    model = make_model(job, "cuda")
    start = time.perf_counter()
    with training(job, contender, model) as step:
        losses = [step().item()]
        first_step = time.perf_counter() - start
        # These do not wait for the GPU, as the timed ones do not. Replay begins with the last.
        later = [step() for _ in range(6 if contender == GRAPHS else 2)]
        losses += [loss.item() for loss in later[:2]]
        timing.synchronize()
        until_replay = time.perf_counter() - start
        torch.cuda.reset_peak_memory_stats()
        figures = {"losses": losses, "wall ms": _time(step)}
        # A graph's pool shows only in the reserved memory.
        figures["reserved GiB"] = torch.cuda.max_memory_reserved() / 2**30
        if contender == GRAPHS:
            figures["until replay s"] = until_replay
        else:
            figures["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
        if contender == OURS:
            figures["first step s"] = first_step
        if show_kernels:
            Bench(show_kernels=True).compare(job.model_type, {contender: step}, calls=1)
    return figures


def measure_all(job: Job, contenders: Sequence[str], show_kernels: bool) -> dict[str, Any]:
    figures = {}
    with tempfile.TemporaryDirectory() as empty:
        os.environ["APEX_CACHE_DIR"] = empty
        # A profiler that has run slows every later launch, so only the last contender gets one.
        for contender in contenders:
            figures[contender] = measure(job, contender, show_kernels and contender == GRAPHS)
            _release_memory()
    return figures


def run_teams(bench: Bench, teams: Mapping[str, list[str]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each job's name, and the figures of its contenders."""
    spawn = multiprocessing.get_context("spawn")
    processes = {name: ProcessPoolExecutor(1, spawn) for name in teams}

    def warm(name: str) -> None:
        processes[name].submit(warm_up, JOBS[name], teams[name]).result()

    with ThreadPoolExecutor(WARMING_AT_ONCE) as turns:
        list(turns.map(warm, teams))
    for name, process in processes.items():
        with process:
            if not bench.warm_up_only:
                arguments = JOBS[name], teams[name], bench.show_kernels
                yield name, process.submit(measure_all, *arguments).result()


def run(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        print("models: skipped, since it needs transformers and peft")
        return
    jobs = {name: job for name, job in JOBS.items() if bench.wants(name)}
    wanted = [name for name, job in jobs.items() if job.whole and bench.has_peer(WHOLE)]
    wholes: dict[str, dict[str, Any]] = {}
    for start in range(0, len(wanted), WHOLE_AT_ONCE):
        teams = {name: [WHOLE] for name in wanted[start : start + WHOLE_AT_ONCE]}
        wholes.update(run_teams(bench, teams))
    peers = [peer for peer in PEERS if peer != WHOLE and bench.has_peer(peer)]
    teams = {
        name: [peer for peer in peers if peer != "liger" or job.has_liger]
        + [OURS, *[FP8] * job.fp8, GRAPHS]
        for name, job in jobs.items()
    }
    for name, figures in run_teams(bench, teams):
        report(bench, name, {**figures, **wholes.get(name, {})})


def report(bench: Bench, name: str, figures: dict[str, Any]) -> None:
    def column(unit: str) -> dict[str, Any]:
        return {contender: found[unit] for contender, found in figures.items() if unit in found}

    losses = column("losses")
    check_losses(name, {who: series for who, series in losses.items() if who != FP8})
    if FP8 in losses:  # Its noisier gradients learn one batch by heart more slowly.
        check_losses(name, {who: losses[who][:1] for who in (OURS, FP8)})
    bench.record_samples(name, "wall ms", column("wall ms"))
    for unit in ("peak GiB", "reserved GiB", "first step s", "until replay s"):
        bench.record(name, unit, column(unit))
