"""Each parameter's own step count, which bias correction needs.

A group has one count, as in Apex. A parameter that has missed some of those steps has their number
in its state. Where a step may be skipped on the device, that number is a tensor there, and the
parameters that have missed the same steps share one, so that they can share a launch too.
"""

from __future__ import annotations

from typing import Any, Dict, Hashable, Sequence

import torch
from torch import Tensor

MISSED = "missed_steps"

State = Dict[str, Any]


def mark(state: State) -> Hashable:
    """Equal for parameters that are known to have the same count."""
    missed = state.get(MISSED, 0)
    return missed if type(missed) is int else (id(missed),)


def own(step: Any, missed: Any) -> Any:
    """The count of a parameter, given that of its group, which includes the present step."""
    if isinstance(step, Tensor):
        missed = missed.to(step.device) if isinstance(missed, Tensor) else missed
        return (step - missed).clamp_(min=1)
    return max(step - int(missed), 1)


def all_so_far(step: Any) -> State:
    """What the state of a parameter starts with, if it joins a group that has counted `step`."""
    if isinstance(step, Tensor):
        return {MISSED: step.reshape(()).clone()}
    return {MISSED: int(step)} if step else {}


def rewind(states: Sequence[State], step: Any) -> None:
    """No parameter has missed more steps than its group has counted, even if that was set back."""
    for state in states if type(step) is int else ():
        if state.get(MISSED, 0) > step:
            state[MISSED] = step


def needs_new_tensors(absent: Sequence[State], present: Sequence[State]) -> bool:
    """Whether `miss` cannot do its work in place, which is all that a CUDA graph can follow."""
    held = all(isinstance(state.get(MISSED), Tensor) for state in absent)
    return not held or not set(map(mark, absent)).isdisjoint(map(mark, present))


def miss(absent: Sequence[State], present: Sequence[State], step: Any, skip: Any) -> None:
    """Note that the `absent` have missed the step that `step` counts, unless it is skipped."""
    if not isinstance(step, Tensor):
        for state in absent:
            state[MISSED] = int(state.get(MISSED, 0)) + 1
        return
    taken = 1 if skip is None else skip.to(step.device).logical_not().reshape(())
    lots: dict[Hashable, list[State]] = {}
    for state in absent:
        lots.setdefault(mark(state), []).append(state)
    shared = set(map(mark, present))
    for key, lot in lots.items():
        missed = lot[0].get(MISSED, 0)
        if not isinstance(missed, Tensor):
            missed = torch.full((), missed, dtype=step.dtype, device=step.device)
        elif key in shared or missed.device != step.device:
            missed = missed.to(step.device, copy=True)
        missed.add_(taken)
        for state in lot:
            state[MISSED] = missed


def graph_error(optimizer: Any) -> RuntimeError:
    return RuntimeError(
        f"{type(optimizer).__name__} cannot start to count some parameters' steps apart from their "
        "group's once a CUDA graph holds that count; before you capture, take one step with each "
        "set of parameters that will be trained, the largest first"
    )
