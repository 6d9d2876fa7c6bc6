"""`apex.fuse`: offers every module of a model to every installed family."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Callable

from torch import nn

from apex._core import swap
from apex._core.family import installed_families, resolve


@dataclass
class FuseReport:
    """What `apex.fuse` did, by the modules' names in the model. Print it."""

    swapped: dict[str, str] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"apex.fuse swapped {len(self.swapped)} modules"]
        for verb, outcomes in (("swapped", self.swapped), ("left alone", self.left_alone)):
            groups = defaultdict(list)
            for name, outcome in outcomes.items():
                groups[outcome].append(name or "the model itself")
            for outcome, names in groups.items():
                more = f" and {len(names) - 1} more" if names[1:] else ""
                lines.append(f"  {verb} {names[0]}{more}: {outcome}")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


def _choosers(report: FuseReport) -> list[Callable[[nn.Module], swap.Swap | None]]:
    choosers = []
    for family in installed_families():
        if family.swaps is not None:
            try:
                choosers.append(resolve(family.swaps))
            except ModuleNotFoundError as error:  # One of its guards does not hold.
                report.notes.append(str(error))
    if not choosers:
        report.notes.append("No installed family offers swaps; `python -m apex doctor` lists them.")
    return choosers


def fuse(model: nn.Module) -> FuseReport:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    report = FuseReport()
    choosers = _choosers(report)
    for name, module in model.named_modules():
        try:
            chosen = swap.swap_of(module)
            if chosen is None:
                chosen = next(filter(None, (choose(module) for choose in choosers)), None)
                if chosen is None:
                    continue
                swap.apply(module, chosen)
            report.swapped[name] = chosen.name
        except swap.Unproven as reason:
            report.left_alone[name] = f"{type(module).__name__}: {reason}"
    return report
