"""What amp knows about this process, and how it speaks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch.distributed as dist

if TYPE_CHECKING:
    from apex._amp.casting import Handle
    from apex._amp.options import Properties
    from apex._amp.scaler import LossScaler


class AmpState:
    """Clients probe with `hasattr`, so what `initialize` sets is absent until then."""

    opt_properties: Properties
    loss_scalers: list[LossScaler]
    min_loss_scale: float | None
    max_loss_scale: float
    handle: Handle

    def __init__(self) -> None:
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False
        self.verbosity = 1


_amp_state = AmpState()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def maybe_print(msg: str, rank0: bool = False) -> None:
    """Print unless amp's verbosity is 0; with `rank0`, on the first rank only."""
    if _amp_state.verbosity > 0 and not (rank0 and world_size() > 1 and dist.get_rank() > 0):
        print(msg)


def refuse(reason: str) -> None:
    """Raise, unless the user has asked with `hard_override` for a warning instead."""
    if not _amp_state.hard_override:
        raise RuntimeError(f"{reason} To go on regardless, set amp._amp_state.hard_override.")
    print(f"Warning: {reason}")
