"""`scale_loss`: the block in which backward runs."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Iterator

from torch import Tensor

from apex._amp import casting
from apex._amp.scaler import Deferred, LossScaler
from apex._amp.stash import Stash, in_blocks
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

    block = _Block(stashes, _scale_for(scaler, stashes))
    scale = block.scale
    scaled = loss.float() * (scale.to(loss.device) if isinstance(scale, Tensor) else scale)
    with block.opened(scaled), casting.for_backward(loss):
        yield scaled
    if delay_unscale:
        return
    scaler.clear_overflow_state()
    for stash in stashes:
        stash.unscale(scaler)
    if not delay_overflow_check:
        _check(scaler, stashes)


class _Block:
    """Sets gradients aside only as backward begins, so that `zero_grad` reaches them until then."""

    def __init__(self, stashes: list[Stash], scale: float | Tensor) -> None:
        self.stashes, self.scale = stashes, scale
        self.ended = False

    @contextlib.contextmanager
    def opened(self, scaled: Tensor) -> Iterator[None]:
        fresh = [stash for stash in self.stashes if not stash.params_have_scaled_gradients]
        for stash in self.stashes:
            stash.prepare()
        for stash in self.stashes:
            stash.scale = self.scale
        in_blocks.extend(self.stashes)
        try:
            if scaled.requires_grad:
                scaled.register_hook(self._begin_pass)  # type: ignore[no-untyped-call]
            else:  # The gradients will come from elsewhere, as in a stage of a pipeline.
                self._set_aside()
            yield
            if not all(stash.params_have_scaled_gradients for stash in self.stashes):
                self._set_aside()
        except BaseException:
            for stash in reversed(fresh):
                stash.put_back()
            raise
        finally:
            self.ended = True
            for stash in self.stashes:
                in_blocks.remove(stash)
                stash.strays.expected = False

    def _set_aside(self) -> None:
        for stash in self.stashes:
            stash.strays.uncleared()  # New gradients would hide that the old were cleared.
        claimed: set[int] | None = set() if len(self.stashes) > 1 else None
        for stash in self.stashes:
            stash.set_aside(claimed)
            stash.scale, stash.strays.expected = self.scale, True

    def _begin_pass(self, grad: Tensor) -> None:
        if self.ended:
            raise RuntimeError(
                "backward of a scaled loss must run inside its `with amp.scale_loss(...)` block, "
                "which unscales the gradients as it ends"
            )
        self._set_aside()
        handed_over: set[int] = set()
        for stash in self.stashes:
            stash.begin_pass(handed_over)


def _check(scaler: LossScaler, stashes: list[Stash]) -> None:
    if any(stash.unreduced for stash in stashes):
        deferred = Deferred(scaler)
        for stash in stashes:
            stash.deferred.append(deferred)
        return
    # The reduced gradients hold those of the deferred passes, and all ranks see the same.
    others = dict.fromkeys(each.scaler for stash in stashes for each in stash.deferred)
    check = scaler._check()
    for other in others:
        if other is not scaler:
            other._check_only(check.flag)
    for stash in stashes:
        stash.deferred = []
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
    pending = [stash.scale for stash in stashes if stash.scale is not None]
    if any(scale is not pending[0] and scale != pending[0] for scale in pending):
        raise RuntimeError(
            "delay_unscale has left these optimizers' gradients at different scales: "
            "end each one's accumulation with a block of its own"
        )
    return pending[0] if pending else scaler._current_scale()
