"""Writes the table and draws the chart of docs/performance.md, from the benchmarks' JSON."""

from __future__ import annotations

import argparse
import itertools
import json
import re
from pathlib import Path
from typing import Any, Dict, Iterator, Sequence

Row = Dict[str, Any]

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MARK = "<!-- Written by python -m benchmarks.publish -->\n"
COLUMNS = {"ours": "Ours", "pytorch": "PyTorch", "compile": "torch.compile", "liger": "Liger"}
DIRECTION = re.compile(r" (forward|backward|both)$")
CHARTED = {
    "GPT-2 step, our additions": "GPT-2 124M, whole step",
    "clip + Adam, GPT-2": "Clipping and Adam, GPT-2",
    "LayerNorm 8192x8192 bf16": "LayerNorm, width 8192",
    "RMSNorm 16384x4096 bf16": "RMSNorm, width 4096",
    "GELU pair 16384x768-3072-768": "Linear, GELU, linear",
    "Causal softmax 64x2048x2048": "Causal softmax, 2048",
    "Cross entropy 8192x128256": "Cross entropy, 128256",
}


def stem(row: Row) -> str:
    return DIRECTION.sub("", row["case"])


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _ratio(row: Row) -> str:
    text = f"{row['ratio']:.3f}"
    return text if row["ratio"] <= row["target"] else f"**{text}**"


def table(rows: Sequence[Row]) -> Iterator[list[str]]:
    """A line for each case that has a target. Its directions share the line."""
    yield ["Case", "Unit", *COLUMNS.values(), "Ratio", "Target", "Against"]
    yield ["---"] * 2 + ["--:"] * (len(COLUMNS) + 2) + ["---"]
    judged = [row for row in rows if None not in (row["target"], row["ratio"])]
    for (name, unit), group in itertools.groupby(judged, lambda row: (stem(row), row["unit"])):
        parts = list(group)
        if len(parts) == 3 and parts[2]["ratio"] <= parts[2]["target"]:
            parts.pop()  # The sum of the other two.
        figures = [
            " / ".join(_figure(row["values"][who]) for row in parts if who in row["values"])
            for who in COLUMNS
        ]
        yield [
            name,
            unit,
            *figures,
            " / ".join(map(_ratio, parts)),
            " / ".join(f"{row['target']:g}" for row in parts),
            " / ".join(dict.fromkeys(row["versus"] for row in parts)),
        ]


def draw(rows: Sequence[Row], machine: str, path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "apex"})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 4.5), layout="constrained")
    for offset, who, colour in ((-0.2, "ours", "#1b6ca8"), (0.2, "compile", "#b0b7bf")):
        for place, case in enumerate(CHARTED):
            parts = [row for row in rows if stem(row) == case and row["unit"].endswith("us")]
            directions = [row for row in parts if row["case"].endswith("ward")]
            values = [row["values"] for row in directions or parts[-1:]]
            if values and all({who, "pytorch"} <= set(times) for times in values):
                speed = sum(t["pytorch"] for t in values) / sum(t[who] for t in values)
                label = None if place else COLUMNS[who].replace("Ours", "apex-kernels")
                bars = axes.barh(place + offset, speed, 0.4, color=colour, label=label)
                axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(CHARTED)), CHARTED.values())
    axes.invert_yaxis()
    axes.set_xlabel(f"Speed in training, as a multiple of eager PyTorch's\n{machine}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="a later run of a case replaces it")
    runs = [json.loads(path.read_text()) for path in parser.parse_args().runs]
    machines = {run["machine"] for run in runs}
    if len(machines) > 1:
        parser.error(f"the runs must come from one kind of machine, got {sorted(machines)}")
    machine = machines.pop()
    rows = list({(row["case"], row["unit"]): row for run in runs for row in run["rows"]}.values())
    draw(rows, machine, PAGE.with_suffix(".svg"))
    lines = "".join(f"| {' | '.join(cells)} |\n" for cells in table(rows))
    text = PAGE.read_text("utf-8").partition(MARK)[0]
    PAGE.write_text(f"{text}{MARK}\n{machine}.\n\n{lines}", "utf-8")


if __name__ == "__main__":
    main()
