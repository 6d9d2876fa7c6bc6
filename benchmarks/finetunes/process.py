"""What the process of one entry does: it loads, warms up beside others, and is timed alone."""

from __future__ import annotations

import gc
import importlib
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, Sequence

import torch

from benchmarks.finetunes import jobs, loop, trainers, with_unsloth
from benchmarks.finetunes.clock import Clock
from benchmarks.finetunes.jobs import NO_HOPPER, OTHER_SEED, TIMED_SEED, TRL, UNSLOTH, Entry, Job
from benchmarks.harness import OURS

START_STEPS = 100
_OTHER_BATCHES = 40


def load(entry: Entry, scratch: Path, unsloth: Path | None, empty_caches: bool) -> None:
    """Import all that takes long. This needs no turn on the GPU."""
    os.chdir(tempfile.mkdtemp(dir=scratch))  # Unsloth generates modules where it runs.
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    os.environ.update(HF_DATASETS_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ.update(TRANSFORMERS_VERBOSITY="error", TORCHINDUCTOR_COMPILE_THREADS="1")
    if empty_caches:
        del os.environ["TORCHINDUCTOR_COMPILE_THREADS"]  # It compiles alone.
        for name in ("APEX_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = tempfile.mkdtemp(dir=scratch)
    if entry.contender == NO_HOPPER:
        os.environ.update(APEX_DENSE_FORWARD="plain", APEX_DENSE_BACKWARD="plain")
        os.environ.update(APEX_ATTENTION="pytorch")
    if entry.library != OURS:
        warnings.simplefilter("ignore")

    job, modules = entry.job, ["peft"]
    if entry.library == UNSLOTH:
        sys.path.insert(0, str(unsloth))
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        modules = ["unsloth"]  # It must come before transformers.
    folder = re.sub("_text$", "", job.model_type)
    modules += [
        f"diffusers.models.transformers.transformer_{folder}"
        if job.has("latents")
        else f"transformers.models.{folder}.modeling_{folder}"
    ]
    modules += [f"trl.trainer.{kind}_trainer" for kind in TRL if job.has(kind)]
    modules += ["liger_kernel.transformers.monkey_patch"] * (entry.library == "liger")
    for name in modules:
        importlib.import_module(name)


def _train(entry: Entry, job: Job, batches: Sequence[Any], clock: Clock) -> None:
    runner = with_unsloth if entry.library == UNSLOTH else loop
    runner = trainers if job.has(*TRL) else runner
    runner.train(entry, job, batches, clock)


def warm_up(entry: Entry, job: Job, count: int) -> None:
    """Train the smaller `job`. A peer sees the timed lengths, each of which cuDNN plans for."""
    seed = OTHER_SEED if entry.library == OURS else TIMED_SEED
    try:
        _train(entry, job, jobs.make_batches(job, seed, count), Clock())
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def measure(entry: Entry, show_kernels: bool) -> tuple[dict[str, float], str]:
    """The figures, and a text with the kernels and our report.

    A peer has run the timed batches once before. Ours has run others, but for the first.
    """
    job = entry.job
    before = timed = jobs.make_batches(job, TIMED_SEED, job.timed)
    if entry.library == OURS:
        others = _OTHER_BATCHES if job.timed > 1 else 1
        others = 12 if job.has("latents") else others  # All of these have one size.
        before = [timed[0], *jobs.make_batches(job, OTHER_SEED, others)]
    tokens = sum(map(jobs.count_tokens, timed)) // len(timed)
    typical = min(timed, key=lambda rows: abs(jobs.count_tokens(rows) - tokens))
    marks = 1, len(before), len(before) + len(timed)
    clock, free = Clock(marks, show_kernels), _free_memory()
    _train(entry, job, [*before, *timed, *[typical] * show_kernels], clock)
    figures = {
        "ms": 1000 * clock.seconds(*marks[1:]) / len(timed),
        **clock.memory,
        "first loss": clock.first_loss,
        "first step s": clock.seconds(0, 1),
        "tokens": tokens,
        **free,
    }
    step = f"    A step of {jobs.count_tokens(typical)} tokens: {clock.kernels}"
    return figures, f"{step}{clock.report or ''}\n"


def measure_start(entry: Entry) -> tuple[dict[str, float], str]:
    """The first steps with empty caches, and as many later ones. No batch comes twice."""
    clock = Clock((1, START_STEPS, 2 * START_STEPS))
    _train(entry, entry.job, jobs.make_batches(entry.job, TIMED_SEED, 2 * START_STEPS), clock)
    figures = {
        f"first {START_STEPS} s": clock.seconds(0, START_STEPS),
        f"next {START_STEPS} s": clock.seconds(START_STEPS, 2 * START_STEPS),
        **clock.memory,
        "first loss": clock.first_loss,
        "first step s": clock.seconds(0, 1),
    }
    return figures, f"{clock.report or ''}\n"


def _free_memory() -> dict[str, float]:
    """Each process that waits for its turn holds some, and our memory plan takes what is left."""
    return {"free GiB": torch.cuda.mem_get_info()[0] / 2**30} if jobs.DEVICE == "cuda" else {}
