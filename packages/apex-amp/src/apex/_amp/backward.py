"""`scale_loss`: the block in which backward runs."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Iterator

from torch import Tensor

from apex._amp import casting
from apex._amp.scaler import LossScaler
from apex._amp.stash import Stash
from apex._amp.state import _amp_state


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield `loss.float()` times the scale of loss number `loss_id`, to call `backward` on.

    When the block ends, the new gradients of the optimizers' parameters are unscaled and added to
    those held before, so they can be clipped at once. If one has an inf or a NaN, the next `step()`
    of each of these optimizers does nothing, and a dynamic scale falls.

    `delay_unscale` leaves all that to a later block, and `delay_overflow_check` leaves the skipping
    and the scale to the caller. `model` is unused.
    """
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError("amp.scale_loss must come after amp.initialize")
    if not _amp_state.opt_properties.enabled:
        yield loss
        return
    scaler, stashes = _scaler(loss_id), _stashes(optimizers)
    if loss.is_cuda and casting.active is not None and casting.active.device_type != "cuda":
        warnings.warn(
            "O1 casts nothing on CUDA: move the model there before amp.initialize", stacklevel=3
        )
    unscaled = not scaler.dynamic and scaler._current_scale() == 1.0
    if unscaled and all(stash.weights is None for stash in stashes):
        with casting.for_backward(loss):
            yield loss.float()
        return

    scale = _scale_for(scaler, stashes)
    scaled = loss.float() * (scale.to(loss.device) if isinstance(scale, Tensor) else scale)
    fresh = [stash for stash in stashes if not stash.params_have_scaled_gradients]
    claimed: set[int] | None = set() if len(fresh) > 1 else None
    for stash in fresh:
        stash.set_aside(claimed)
        stash.scale = scale
    try:
        with casting.for_backward(loss):
            yield scaled
    except BaseException:
        for stash in reversed(fresh):
            stash.put_back()
        raise
    if delay_unscale:
        return
    scaler.clear_overflow_state()
    for stash in stashes:
        stash.unscale(scaler)
    if not delay_overflow_check:
        check = scaler._check()
        for stash in stashes:
            stash.expect(check)


def _scaler(loss_id: int) -> LossScaler:
    scalers = _amp_state.loss_scalers
    if not -len(scalers) <= loss_id < len(scalers):
        raise IndexError(
            f"loss_id must be below the num_losses of amp.initialize, {len(scalers)}, got {loss_id}"
        )
    return scalers[loss_id]


def _stashes(optimizers: Any) -> list[Stash]:
    listed = optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]
    for optimizer in listed:
        if not hasattr(optimizer, "_amp_stash"):
            raise RuntimeError(
                "optimizers must have gone through amp.initialize, "
                f"got a {type(optimizer).__name__} that has not"
            )
    return list(dict.fromkeys(optimizer._amp_stash for optimizer in listed))


def _scale_for(scaler: LossScaler, stashes: list[Stash]) -> float | Tensor:
    """New gradients join those that `delay_unscale` left, so they must share their scale."""
    pending = [s.scale for s in stashes if s.params_have_scaled_gradients and s.scale is not None]
    if any(scale is not pending[0] and scale != pending[0] for scale in pending):
        raise RuntimeError(
            "delay_unscale has left these optimizers' gradients at different scales: "
            "end each one's accumulation with a block of its own"
        )
    return pending[0] if pending else scaler._current_scale()
