"""Times our code beside its peers and its floor, and prints one line for each case."""

from __future__ import annotations

import importlib.util
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, Sequence

from benchmarks import timing
from benchmarks.timing import Call

OURS = "ours"
GRAPHS = "graphs"  # Ours, with CUDA graphs.
FP8 = "fp8"  # Ours, with FP8 products.
WHOLE = "reduce-overhead"  # A whole model, compiled in that mode, which uses CUDA graphs.
PEERS = ("pytorch", "compile", "liger", WHOLE)
# Contenders round differently and draw other dropout masks, so their losses are only this close.
LOSS_TOLERANCE = 0.02


def check_losses(
    job: str, losses: Mapping[str, Sequence[float]], tolerance: float = LOSS_TOLERANCE
) -> None:
    """Fail unless all contenders did the same work, as their first steps' losses tell."""
    for name, series in losses.items():
        print(f"    {job}, {name}: losses", *(f"{loss:.4f}" for loss in series), flush=True)
    for step in zip(*losses.values()):
        if not all(abs(loss - step[0]) <= tolerance * abs(step[0]) for loss in step):
            raise RuntimeError(f"the contenders' losses differ in {job}: {dict(losses)}")


@dataclass
class Bench:
    """What a suite's `run(bench)` is handed."""

    only: str = ""
    peers: Sequence[str] = PEERS
    warm_up_only: bool = False
    show_kernels: bool = False
    from_start: bool = False
    unsloth: Path | None = None
    output: Path | None = None
    machine: str = ""
    rows: list[dict[str, Any]] = field(default_factory=list)

    def save(self) -> None:
        """Write the rows so far, so that a run that is cut short keeps them."""
        if self.output is not None:
            run = {"machine": self.machine, "rows": self.rows}
            self.output.write_text(json.dumps(run, indent=1))

    def wants(self, case: str) -> bool:
        """Ask before allocating a case's inputs."""
        return re.search(self.only, case) is not None

    def has_peer(self, peer: str) -> bool:
        """Ask before building a peer."""
        installed = peer != "liger" or importlib.util.find_spec("liger_kernel") is not None
        return peer in self.peers and installed

    def compare(
        self,
        case: str,
        contenders: Mapping[str, Call],
        *,
        measure: str = "kernel",
        floor_bytes: float | None = None,
        versus: str = "floor",
        target: float | None = None,
        calls: int = 10,
        rounds: int | None = None,
    ) -> dict[str, float]:
        """Time `contenders` by `"kernel"` or `"wall"` time.

        `target` is the most that ours may take, as a multiple of `versus`: `"floor"`, the name of
        a contender, or `"best"` for the fastest of the others.
        """
        for call in contenders.values():
            for _ in range(1 if self.warm_up_only else 3):
                call()
        if self.warm_up_only:
            return {}
        if measure == "wall":
            samples = timing.wall_samples(contenders, calls, rounds or 5)
        else:
            samples = self._kernel_samples(contenders, calls, rounds or 1)
        times = timing.medians(samples)
        references = dict(times)
        others = [time for name, time in times.items() if name != OURS]
        if others:
            references["best"] = min(others)
        if floor_bytes is not None:
            times["floor"] = references["floor"] = floor_bytes / timing.copy_rate()
        ratio = times[OURS] / references[versus] if {OURS, versus} <= set(references) else None
        self.record(case, f"{measure} us", times, ratio=ratio, versus=versus, target=target)
        self.rows[-1]["samples"] = samples
        return times

    def record_samples(self, case: str, unit: str, samples: Mapping[str, list[float]]) -> None:
        """Report the medians of times that a suite took itself, beside the fastest peer."""
        times = timing.medians(samples)
        best = min(
            (time for name, time in times.items() if name not in (OURS, GRAPHS, FP8)), default=None
        )
        self.record(case, unit, times, ratio=best and times[OURS] / best, versus="best")
        self.rows[-1]["samples"] = dict(samples)

    def record(
        self,
        case: str,
        unit: str,
        values: Mapping[str, float],
        *,
        ratio: float | None = None,
        versus: str = "",
        target: float | None = None,
    ) -> None:
        """Report figures that a suite took itself, such as peak memory."""
        row = {"case": case, "unit": unit, "values": dict(values)}
        self.rows.append({**row, "ratio": ratio, "versus": versus, "target": target})
        line = f"{case:<46}{unit:<10}" + "".join(f" {k} {v:.1f} " for k, v in values.items())
        if ratio is not None:
            line += f"= {ratio:.3f}x {versus}"
            if target is not None:
                line += f" (target {target}: {'met' if ratio <= target else 'MISSED'})"
        print(line, flush=True)

    def _kernel_samples(
        self, contenders: Mapping[str, Call], calls: int, rounds: int
    ) -> dict[str, list[float]]:
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(rounds):
            for name, call in contenders.items():
                kernels = timing.kernel_times(call, calls)
                samples[name].append(sum(kernels.values()))
                if self.show_kernels and turn == 0:
                    for kernel in sorted(kernels, key=kernels.__getitem__, reverse=True)[:40]:
                        print(f"    {name}: {kernels[kernel]:9.1f}  {kernel[:110]}")
        return samples
