"""The tensors that hold a capturable optimizer's learning rates.

Schedulers change a group's rate in place, so each group needs its own tensor. One that was made
from the caller's tensor follows it, on the device, and so in a CUDA graph too.
"""

from __future__ import annotations

from typing import Any, Sequence, Tuple

import torch
from torch import Tensor

from apex._optimizers.groups import Group

# The caller's tensor, its value when it was last read, and the group's tensor.
Link = Tuple[Tensor, Tensor, Tensor]


def link(given: Any, own: Any) -> list[Link]:
    """The link from the rate that was `given` to the group's `own`, if one can follow the other."""
    if not isinstance(given, Tensor) or given is own:
        return []
    fits = (given.dtype, given.device) == (own.dtype, own.device)
    return [(given, own.clone(), own)] if fits else []


def follow(links: Sequence[Link]) -> None:
    """Pass on each of the caller's rates that has changed."""
    for given, seen, own in links:
        now = given.detach().reshape(())
        own.copy_(torch.where(now == seen, own, now))
        seen.copy_(now)


def keep_tensors(old: Sequence[Group], new: Sequence[Group], links: Sequence[Link]) -> None:
    """Load rates into the tensors that hold them now, which a caller or a graph may still have."""
    filled = set()
    for current, group in zip(old, new):
        rate, loaded = current["lr"], group["lr"]
        if isinstance(rate, Tensor) and not rate.requires_grad:
            if id(rate) not in filled:
                rate.fill_(float(loaded))
                filled.add(id(rate))
            if rate == rate.new_tensor(float(loaded)):  # Groups that shared it may now differ.
                group["lr"] = rate
    for given, _, own in reversed(links):  # It takes the rate of the first group that follows it.
        if any(group["lr"] is own for group in new):
            given.detach().copy_(own)
    for given, seen, _ in links:
        seen.copy_(given.detach().reshape(()))
