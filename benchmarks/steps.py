"""Times whole training steps, and measures the memory that each needs."""

from __future__ import annotations

import gc
from typing import Callable, Mapping

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.harness import OURS, Bench, check_losses
from benchmarks.timing import Call


def training_step(
    optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor], clip: Call | None
) -> Call:
    def step() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            value = loss()
        value.backward()
        if clip is not None:
            clip()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


def compare_steps(
    bench: Bench,
    job: str,
    builders: Mapping[str, Callable[[], Call]],
    targets: Mapping[str, tuple[str, float | None, float | None]],
) -> None:
    """Time all contenders in turns. `targets` maps each of ours to (peer, time, memory) ratios."""
    steps, peaks, losses = {}, {}, {}
    for name, build in builders.items():
        if not bench.wants(f"{job}, {name}"):
            continue
        gc.collect()
        others = torch.cuda.memory_allocated()
        step = build()
        losses[name] = [step().item() for _ in range(2)]
        torch.cuda.reset_peak_memory_stats()
        losses[name].append(step().item())
        peaks[name] = (torch.cuda.max_memory_allocated() - others) / 2**20
        steps[name] = step
    if bench.warm_up_only or not steps:
        return
    check_losses(job, losses)
    samples = timing.wall_samples(steps, calls=4, rounds=5)
    times = timing.medians(samples)
    peers = [name for name in steps if name not in targets]
    for name, (peer, *limits) in targets.items():
        if name not in steps:
            continue
        for unit, figures, limit in zip(("wall us", "peak MiB"), (times, peaks), limits):
            values = {OURS: figures[name], **{other: figures[other] for other in peers}}
            ratio = figures[name] / figures[peer] if peer in steps else None
            bench.record(f"{job}, {name}", unit, values, ratio=ratio, versus=peer, target=limit)
        bench.rows[-2]["samples"] = {OURS: samples[name], **{p: samples[p] for p in peers}}
    if bench.show_kernels:
        Bench(show_kernels=True).compare(job, steps, calls=1)
