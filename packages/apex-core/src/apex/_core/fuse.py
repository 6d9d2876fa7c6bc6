"""`apex.fuse`: offers every module of a model to every installed family."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Callable, Optional

from torch import nn

from apex._core import swap
from apex._core.family import how_to_install, installed_families, resolve

Chooser = Callable[[nn.Module], Optional[swap.Swap]]


@dataclass
class FuseReport:
    """What `apex.fuse` did, by the modules' names in the model. Print it."""

    swapped: dict[str, str] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # With `graphs=True`, counts that go on changing: `replayed`, and `eager` by reason.
    graphs: Any = None

    def __str__(self) -> str:
        lines = [f"apex.fuse swapped {len(self.swapped)} modules"]
        for verb, outcomes in (("swapped", self.swapped), ("left alone", self.left_alone)):
            groups = defaultdict(list)
            for name, outcome in outcomes.items():
                groups[outcome].append(name or "the model itself")
            for outcome, names in groups.items():
                more = f" and {len(names) - 1} more" if names[1:] else ""
                lines.append(f"  {verb} {names[0]}{more}: {outcome}")
        notes = self.notes if self.graphs is None else [*self.notes, self.graphs]
        return "\n".join([*lines, *(f"  {note}" for note in notes)])


def _choosers(report: FuseReport) -> list[Chooser]:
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


def swap_modules(model: nn.Module) -> FuseReport:
    report = FuseReport()
    choosers = _choosers(report)
    # Inner modules come first, since what a layer gains depends on what became of its norms.
    for name, module in reversed(list(model.named_modules())):
        # The first offer is taken. A refusal is reported even if a lesser swap follows it.
        for choose in choosers:
            try:
                offer = choose(module)
                if offer is not None and swap.swap_of(module) is None:
                    swap.apply(module, offer)
            except swap.Unproven as reason:
                report.left_alone.setdefault(name, f"{type(module).__name__}: {reason}")
            else:
                if offer is not None:
                    break
        chosen = swap.swap_of(module)
        if chosen is not None:
            report.swapped[name] = chosen.name
    report.swapped = dict(reversed(report.swapped.items()))
    report.left_alone = dict(reversed(report.left_alone.items()))
    return report


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, got {type(model).__name__}. "
            "With apex-models installed, it may also be a transformers Trainer."
        )


def fuse(model: Any, loss: bool | None, graphs: bool) -> FuseReport:
    for name, value in (("loss", loss is not None and loss), ("graphs", graphs)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    for family in installed_families():
        if family.completes_fuse is not None:
            report: FuseReport = resolve(family.completes_fuse)(model, loss, graphs)
            return report
    require_module(model)
    if loss or graphs:
        option = "loss" if loss else "graphs"
        raise ModuleNotFoundError(
            f"{option}=True needs apex-models. {how_to_install('apex-models')}"
        )
    return swap_modules(model)
