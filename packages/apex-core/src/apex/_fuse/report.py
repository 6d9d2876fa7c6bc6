"""What `apex.fuse` changed, and how the calls have run since."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Iterator, NamedTuple, Optional, Tuple

GRAPH_RULE = "CUDA graph"
# A rule's name, and why a call did not run fused, or None if it did.
Outcome = Tuple[str, Optional[str]]


class Calls(NamedTuple):
    """One rule's calls: how many ran fused, and how many did not, by reason."""

    fused: int
    declined: Counter[str]


class Graphs:
    """The calls of layers under `graphs=True`. The counts go on changing."""

    def __init__(self, report: FuseReport) -> None:
        self._report = report

    @property
    def replayed(self) -> int:
        return self._report.calls(GRAPH_RULE).fused

    @property
    def eager(self) -> Counter[str]:
        return self._report.calls(GRAPH_RULE).declined

    def __str__(self) -> str:
        lines = [f"replayed {self.replayed} calls of layers as CUDA graphs"]
        lines += [f"ran {count} eagerly: {reason}" for reason, count in self.eager.most_common()]
        return "\n  ".join(lines)


@dataclass
class FuseReport:
    """Print it, best after a few steps. Modules go by their names in the model."""

    swapped: dict[str, str] = field(default_factory=dict)  # The names of each one's rules.
    left_alone: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    graphs: Graphs | None = field(default=None, compare=False)
    outcomes: Counter[Outcome] = field(default_factory=Counter, compare=False, repr=False)

    def calls(self, rule: str) -> Calls:
        """The calls so far that `rule` was asked to run."""
        found = {why: count for (name, why), count in self.outcomes.items() if name == rule}
        fused = found.pop(None, 0)
        return Calls(fused, Counter({why: count for why, count in found.items() if why and count}))

    def leave_alone(self, name: str, kind: str, reason: str) -> None:
        known = self.left_alone.setdefault(name, f"{kind}: {reason}")
        if reason not in known:
            self.left_alone[name] = f"{known}; {reason}"

    def summary(self) -> str:
        """The report's first lines."""
        fused = sum(count for (_, why), count in self.outcomes.items() if why is None)
        total = sum(self.outcomes.values())
        start = f"apex.fuse changed {len(self.swapped)} modules"
        lines = [f"{start}, and left parts of {len(self.left_alone)} as they were."]
        if total:
            lines.append(f"So far {fused:,} of their {total:,} calls ran fused, on our code.")
        elif self.swapped:
            lines.append("None has run yet. They speed up on an NVIDIA GPU; print this again then.")
        if fused < total:
            (rule, why), count = next(item for item in self.outcomes.most_common() if item[0][1])
            lines.append(f"The rest ran as before, {count:,} of them ({rule}) because {why}.")
        return "\n".join(lines)

    def _details(self) -> Iterator[str]:
        modules = Counter(rule for rules in self.swapped.values() for rule in rules.split(", "))
        for rule in {**modules, **{rule: 0 for (rule, _), calls in self.outcomes.items() if calls}}:
            fused, declined = self.calls(rule)
            where = f"in {modules[rule]} modules" if rule in modules else "within other rules"
            yield f"{rule}: {where}, {fused:,} calls fused"
            yield from (f"  {calls:,} not: {why}" for why, calls in declined.most_common())
        groups = defaultdict(list)
        for name, reason in self.left_alone.items():
            groups[reason].append(name or "the model itself")
        for reason, names in groups.items():
            more = f" and {len(names) - 1} more" if names[1:] else ""
            yield f"left alone {names[0]}{more}: {reason}"
        yield from self.notes

    def __str__(self) -> str:
        return "\n".join([self.summary(), *(f"  {line}" for line in self._details())])
