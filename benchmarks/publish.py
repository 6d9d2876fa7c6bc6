"""Writes the tables of README.md and docs/performance.md, and the chart, from runs' JSON."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, Sequence

from benchmarks.finetunes.jobs import (
    FINETUNE,
    FINETUNE_START,
    FP8,
    JOBS,
    LEAST,
    NO_HOPPER,
    TUNED,
    UNSHARED,
    UNSLOTH,
    check_first_losses,
)
from benchmarks.jobs import JOBS as FIXED_JOBS

Row = Dict[str, Any]

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results.json"
PAGE = ROOT / "docs" / "performance.md"
OURS = {"ours": "Ours", "graphs": "With graphs"}
PEERS = {"pytorch": "PyTorch", "compile": "torch.compile", "liger": "Liger"}
NAMES = {**OURS, **PEERS, "reduce-overhead": "reduce-overhead"}
TUNABLE = {**PEERS, UNSLOTH: "Unsloth"}
OTHER_CASES = (
    "GPT-2 step, Apex's names",
    "GPT-2 step, our additions",
    "clip + Adam, GPT-2",
    "Adam, 1.3B",
    "Adam, LoRA",
    "LayerNorm 32768x768 bf16",
    "RMSNorm 16384x4096 bf16",
    "LayerNorm host, 20 of 8x1024, training",
    "GELU pair 16384x768-3072-768",
    "SwiGLU 16384x1024-2816-1024",
    "Causal softmax 64x2048x2048",
    "Cross entropy 8192x128256",
)


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 200 else f"{value:.1f}"


def with_spread(parts: Sequence[Row], who: str) -> str:
    """The sum of the parts' medians, and half the range of their samples as a share of it."""
    if not all(who in part["values"] for part in parts):
        return ""
    total = sum(part["values"][who] for part in parts)
    samples = [part.get("samples", {}).get(who, []) for part in parts]
    if min(map(len, samples)) < 2:
        return figure(total)
    return f"{figure(total)} ±{sum(max(s) - min(s) for s in samples) / 2 / total:.0%}"


def best_peer(values: dict[str, float], peers: Iterable[str] = NAMES) -> str:
    return min((who for who in peers if who in values and who not in OURS), key=values.__getitem__)


def speed(values: dict[str, float], who: str = "ours", peers: Iterable[str] = NAMES) -> str:
    return f"{values[best_peer(values, peers)] / values[who]:.2f}x"


def jobs(rows: Sequence[Row]) -> dict[str, dict[str, Row]]:
    """The rows of the suite `models`, by job and unit."""
    timed = {row["case"] for row in rows if row["unit"] == "first step s"}
    names = [name for name in FIXED_JOBS if name in timed]
    return {name: {row["unit"]: row for row in rows if row["case"] == name} for name in names}


def finetunes(rows: Sequence[Row], unit: str = FINETUNE) -> dict[str, dict[str, Any]]:
    """The figures of the suite `finetunes`, by job and contender, where ours has some."""
    found: dict[str, dict[str, Any]] = {name: {} for name in JOBS}
    for row in rows:
        if row["unit"] == unit:
            name, contender = row["case"].split()
            found[name][contender] = row["values"]
    return {name: figures for name, figures in found.items() if "ours" in figures}


def time_and_memory(figures: dict[str, float] | None) -> str:
    return f"{figure(figures['ms'])} ms, {figures['reserved GiB']:.1f} GiB" if figures else ""


def fastest(figures: dict[str, Any], suffix: str) -> str:
    """The best of the peers whose names end so, and our speed over it."""
    peers = {
        name: figures[peer + suffix] for peer, name in TUNABLE.items() if peer + suffix in figures
    }
    if not peers:
        return ""
    name = min(peers, key=lambda name: peers[name]["ms"])
    return (
        f"{name} {time_and_memory(peers[name])} ({peers[name]['ms'] / figures['ours']['ms']:.2f}x)"
    )


def headline(rows: Sequence[Row]) -> Iterator[list[str]]:
    yield ["Job", "Batch", "Ours", "Best peer, same script", "Best peer, tuned by hand"]
    for name, figures in finetunes(rows).items():
        job, tokens = JOBS[name], f"{figures['ours']['tokens']:,.0f} tokens"
        kind = "packed" if job.has("packed") else "left-padded" if job.has("left") else "padded"
        batch = (
            f"{job.rows} {kind} {'pairs' if job.has('dpo') else 'rows'}"
            if job.rows > 1
            else "1 row"
        )
        cells = time_and_memory(figures["ours"]), fastest(figures, ""), fastest(figures, TUNED)
        if any(cells[1:]):  # A headline stands beside a peer.
            yield [job.title, f"{batch}, {tokens}", *cells]


def finetune_table(rows: Sequence[Row], names: dict[str, str]) -> Iterator[list[str]]:
    yield ["Step, ms (peak / reserved GiB)", *names.values()]
    for name, figures in finetunes(rows).items():
        cells = {
            who: f"{figure(found['ms'])} ({found['peak GiB']:.1f} / {found['reserved GiB']:.1f})"
            for who, found in figures.items()
        }
        yield [f"`{name}`", *[cells.get(who, "") for who in names]]


def finetune_ours(rows: Sequence[Row]) -> Iterator[list[str]]:
    names = {"ours": "Ours", LEAST: '`memory="least"`', NO_HOPPER: "Without the Hopper paths"}
    return finetune_table(rows, {**names, UNSHARED: "Without shared prompts", FP8: "`fp8=True`"})


def finetune_peers(rows: Sequence[Row]) -> Iterator[list[str]]:
    return finetune_table(rows, TUNABLE)


def finetune_tuned(rows: Sequence[Row]) -> Iterator[list[str]]:
    return finetune_table(rows, {peer + TUNED: name for peer, name in TUNABLE.items()})


def finetune_start(rows: Sequence[Row]) -> Iterator[list[str]]:
    yield ["Ours, with an empty cache", "First step, s", "First 100 steps, s", "Next 100, s"]
    for name, figures in finetunes(rows, FINETUNE_START).items():
        keys = "first step s", "first 100 s", "next 100 s"
        yield [f"`{name}`", *[figure(figures["ours"][key]) for key in keys]]


def fixed_jobs(rows: Sequence[Row]) -> Iterator[list[str]]:
    yield ["Job", "`apex.fuse`", "With `graphs=True`", "The fastest peer"]
    for name, units in jobs(rows).items():
        times, peaks = units["wall ms"]["values"], units["peak GiB"]["values"]
        best = best_peer(times)
        memory = f", {peaks[best]:.1f} GiB" if best in peaks else ""
        yield [
            name,
            f"{figure(times['ours'])} ms ({speed(times)}), {peaks['ours']:.1f} GiB",
            f"{figure(times['graphs'])} ms ({speed(times, 'graphs')})",
            f"{NAMES[best]} {figure(times[best])} ms{memory}",
        ]


def model_times(rows: Sequence[Row]) -> Iterator[list[str]]:
    yield ["Step, ms", *NAMES.values(), "First step, s"]
    for name, units in jobs(rows).items():
        first = figure(units["first step s"]["values"]["ours"])
        yield [name, *[with_spread([units["wall ms"]], who) for who in NAMES], first]


def model_memory(rows: Sequence[Row]) -> Iterator[list[str]]:
    yield ["Peak, GiB", "Ours", *PEERS.values(), "Ours, reserved", "With graphs, reserved"]
    for name, units in jobs(rows).items():
        peaks, reserved = units["peak GiB"]["values"], units["reserved GiB"]["values"]
        values = [*map(peaks.get, ("ours", *PEERS)), *map(reserved.get, OURS)]
        yield [name, *map(figure, values)]


def others(rows: Sequence[Row]) -> Iterator[list[str]]:
    yield ["Case", "Unit", "Ours", *PEERS.values(), "Speed over the fastest peer"]
    for case in OTHER_CASES:
        names = (case, f"{case} forward", f"{case} backward")
        timed = [row for row in rows if row["case"] in names and "samples" in row]
        parts = [row for row in timed if row["unit"] == timed[-1]["unit"]]
        totals = {who: sum(part["values"][who] for part in parts) for who in parts[0]["values"]}
        cells = [with_spread(parts, who) for who in ("ours", *PEERS)]
        yield [case, parts[0]["unit"], *cells, speed(totals)]


def write(path: Path, name: str, table: Iterable[list[str]]) -> None:
    """Replace the table after the comment `<!-- name -->`. What has no figure is left out."""
    header, *body = table
    body = [cells for cells in body if any(cells[1:])]
    filled = [at for at in range(len(header)) if any(cells[at] for cells in body)]
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *body] if body else []
    text = "".join(f"| {' | '.join(cells[at] for at in filled)} |\n" for cells in lines)
    pattern = rf"(<!-- {name} -->\n)(\|.*\n)*"
    page, count = re.subn(pattern, lambda found: found[1] + text, path.read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{path} must have the line <!-- {name} --> once, got it {count} times")
    path.write_text(page, "utf-8")


def draw(rows: Sequence[Row], machine: str, path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "apex"})
    from matplotlib import pyplot

    chart, axes = pyplot.subplots(figsize=(8, 5.5), layout="constrained")
    times = [units["wall ms"]["values"] for units in jobs(rows).values()]
    series = {
        "apex.fuse": ("#1b6ca8", [job["ours"] for job in times]),
        "with graphs=True": ("#5fb0e6", [job["graphs"] for job in times]),
        "The fastest peer": ("#b0b7bf", [job[best_peer(job)] for job in times]),
    }
    for offset, (label, (colour, values)) in zip((-0.28, 0, 0.28), series.items()):
        speeds = [job["pytorch"] / value for job, value in zip(times, values)]
        places = [place + offset for place in range(len(times))]
        bars = axes.barh(places, speeds, 0.28, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(times)), jobs(rows))
    axes.invert_yaxis()
    axes.set_xlabel(f"Speed of a training step, as a multiple of eager PyTorch's\n{machine}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    chart.savefig(path, metadata={"Date": None})


def merge(paths: Sequence[Path]) -> tuple[str, list[Row]]:
    """The machine and the rows of several runs. A later row replaces one of its case and unit."""
    machines = set()
    rows: list[Row] = []
    for path in paths:
        text = path.read_text("utf-8")
        run = json.loads(text, parse_float=lambda number: float(f"{float(number):.5g}"))
        machines.add(run["machine"])
        new = {(row["case"], row["unit"]) for row in run["rows"]}
        rows = [row for row in rows if (row["case"], row["unit"]) not in new] + run["rows"]
    if len(machines) != 1:
        raise ValueError(f"the runs must be of one PyTorch and GPU, got {sorted(machines)}")
    return machines.pop(), rows


TABLES = {
    "finetunes-ours": finetune_ours,
    "finetunes-peers": finetune_peers,
    "finetunes-tuned": finetune_tuned,
    "finetunes-start": finetune_start,
    "jobs": fixed_jobs,
    "times": model_times,
    "memory": model_memory,
    "others": others,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        help="what `python -m benchmarks --json` wrote; begin with results.json to keep its rows",
    )
    machine, rows = merge(parser.parse_args().runs)
    check_first_losses(rows)
    write(ROOT / "README.md", "finetunes", headline(rows))
    for name, table in TABLES.items():
        write(PAGE, name, table(rows))
    draw(rows, machine, PAGE.with_suffix(".svg"))
    lines = ",\n".join(map(json.dumps, rows))
    RESULTS.write_text(f'{{"machine": "{machine}", "rows": [\n{lines}\n]}}\n', "utf-8")


if __name__ == "__main__":
    main()
