"""Fine-tuning on padded or packed rows of changing length, with checkpointing, LoRA and 4 bits.

A case is a job and a contender, such as "sft-1b compile-tuned", and has a process of its own. As
many as there are cores warm up side by side on two layers, and then take the GPU in turn. As each
ends, one of the next wave begins to import.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

from benchmarks.finetunes import jobs, process, with_unsloth
from benchmarks.finetunes.jobs import FINETUNE, FINETUNE_START, JOBS, TRL, UNSLOTH, Entry
from benchmarks.harness import OURS, Bench

PATIENCE = 100  # Seconds for a process's turn. Whatever compiles gets three times as long.
WARMING_GIB = 48  # What the processes that warm up with their whole vocabulary may take together.


class Worker:
    """The process of one entry."""

    def __init__(self, entry: Entry, bench: Bench, scratch: Path) -> None:
        self.entry = entry
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._id = self._pool.submit(os.getpid)
        self.loading = self.ask(process.load, scratch, bench.unsloth, bench.from_start)

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        try:
            return self._pool.submit(function, self.entry, *arguments)
        except RuntimeError as error:  # The process has died.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def end(self) -> None:
        """At once: an interpreter takes seconds to wind down, and this one may be stuck."""
        for child in multiprocessing.active_children():
            if self._id.exception() is None and child.pid == self._id.result():
                child.kill()
        self._pool.shutdown()


def _warm_together(tasks: Iterable[tuple[Worker, jobs.Job, int]]) -> None:
    """A failure here, as for lack of memory, only makes that entry's own turn longer."""
    futures = {worker: worker.ask(process.warm_up, *rest) for worker, *rest in tasks}
    deadline = time.monotonic() + 3 * PATIENCE
    for worker, future in futures.items():
        try:
            future.result(max(deadline - time.monotonic(), 0))
        except Exception as error:
            print(f"    {worker.entry} did not warm up: {error!r:.200}", flush=True)
            if not future.done():
                worker.end()


def _warming_gib(entry: Entry) -> float:
    """Two layers, and three copies of the logits of a contender that builds them."""
    job = entry.job
    median, cap = job.lengths
    length = min(cap, 2 * median) if entry.is_tuned or job.has("packed") else cap
    logits = 2 * job.rows * length * job.config["vocab_size"] / 2**30
    return float(8 + 3 * logits * (entry.library == "compile" or job.has(*TRL)))


def warm_up(workers: Sequence[Worker], spares: Sequence[Worker]) -> None:
    """Layers compile beside a small vocabulary, since all the logits would not fit at once.

    Unsloth patches what it loads, so a spare process fills its caches.
    """
    workers = [worker for worker in workers if worker.entry.library != UNSLOTH]
    tasks = [(spare, jobs.shortened(spare.entry.job), spare.entry.job.timed) for spare in spares]
    for worker in workers:
        job = worker.entry.job
        count = min(job.timed, 2) if worker.entry.library == OURS else job.timed
        tasks.append((worker, jobs.shortened(job, vocab_size=1024), count))
    _warm_together(tasks)
    for spare in spares:
        spare.end()

    tasks, taken = [], 0.0
    for worker in workers:
        job = worker.entry.job
        if worker.entry.library != "pytorch" and not job.has("classify", "latents"):
            if taken + _warming_gib(worker.entry) > WARMING_GIB:
                _warm_together(tasks)
                tasks, taken = [], 0.0
            tasks.append((worker, jobs.shortened(job), min(job.timed, 2)))
            taken += _warming_gib(worker.entry)
    _warm_together(tasks)


def take_turn(worker: Worker, bench: Bench) -> bool:
    """Record the entry's figures, or print why there are none."""
    try:
        worker.loading.result(PATIENCE)
        if bench.from_start:
            unit, turn = FINETUNE_START, worker.ask(process.measure_start)
        else:
            unit, turn = FINETUNE, worker.ask(process.measure, bench.show_kernels)
        figures, details = turn.result(3 * PATIENCE if bench.from_start else PATIENCE)
        bench.record(str(worker.entry), unit, figures)
        bench.save()
        print(details * bench.show_kernels, end="", flush=True)
    except Exception:
        print(f"{worker.entry} FAILED:\n{traceback.format_exc()[-1500:]}", flush=True)
        return False
    return True


def run_entries(bench: Bench, entries: Sequence[Entry], scratch: Path) -> list[Entry]:
    """Returns those that failed."""
    size, failed, began = os.cpu_count() or 1, [], time.monotonic()
    with ExitStack() as ends:

        def start(entry: Entry) -> Worker:
            worker = Worker(entry, bench, scratch)
            ends.callback(worker.end)
            return worker

        wave, waiting = [start(entry) for entry in entries[:size]], list(entries[size:])
        while wave:
            loaders = [worker.entry for worker in wave if worker.entry.library == UNSLOTH]
            one_a_job = {entry.name: entry for entry in reversed(loaders)}.values()
            spares = [] if bench.from_start else [start(entry) for entry in one_a_job]
            for job in [job for e in loaders for job in (jobs.shortened(e.job), e.job)]:
                if not with_unsloth.folder_for(job, scratch).exists():
                    with_unsloth.write_model(job, with_unsloth.folder_for(job, scratch))
            if bench.from_start:
                wait([worker.loading for worker in wave], PATIENCE)
            else:
                warm_up(wave, spares)
            print(f"    {len(wave)} are ready after {time.monotonic() - began:.0f} s", flush=True)
            following = []
            for worker in wave:
                if not bench.warm_up_only and not take_turn(worker, bench):
                    failed.append(worker.entry)
                worker.end()
                following += [start(waiting.pop(0))] if waiting else []
            wave = following
    print(f"    {len(entries)} took {time.monotonic() - began:.0f} s", flush=True)
    return failed


def _is_wanted(bench: Bench, entry: Entry) -> bool:
    job = entry.job
    needs = ["transformers", "peft", *["bitsandbytes"] * job.has("nf4")]
    needs += ["trl"] * job.has(*TRL) + ["diffusers"] * job.has("latents")
    if not bench.wants(str(entry)) or (bench.from_start and job.timed == 1):
        return False
    if not all(map(importlib.util.find_spec, needs)):
        print(f"{entry}: skipped, since it needs {', '.join(needs)}")
        return False
    if entry.library == UNSLOTH:
        return bench.unsloth is not None
    return entry.library == OURS or bench.has_peer(entry.library)


def run(bench: Bench) -> None:
    entries = [entry for name in JOBS for entry in jobs.entries(name) if _is_wanted(bench, entry)]
    # Slow warm-ups share a wave. Ours goes last, when the fewest processes hold memory.
    order = ["compile", UNSLOTH, "liger", "pytorch", OURS]
    entries.sort(key=lambda entry: (order.index(entry.library), entry.job.timed == 1))
    in_memory = sys.platform == "linux" and shutil.disk_usage("/dev/shm").free > 32 * 2**30
    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else None) as scratch:
        failed = run_entries(bench, entries, Path(scratch))
    jobs.check_first_losses(bench.rows)
    if failed:
        raise RuntimeError(f"these have no figures: {', '.join(map(str, failed))}")
