"""Reads and updates loss scales without waiting for the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core import compat
from apex._core.compat.optimizers import check_gradients
from apex._core.dispatch import Operation
from apex._core.gpu import get_gpu
from apex._optimizers import plans
from apex._optimizers.arguments import one_element, untraced
from apex._optimizers.controls import Controls


def read_loss_scale(optimizer: torch.optim.Optimizer, scaler: Any) -> Controls:
    """What unscales the gradients, unless that has been done, and whether to skip the step.

    A scaler passes itself to a `step` that takes `grad_scaler`, and else sets two attributes.
    """
    scale = getattr(optimizer, "grad_scale", None)
    found: list[Any] = [getattr(optimizer, "found_inf", None)]
    if scaler is not None and scaler.is_enabled():
        unscaled_by, found = check_gradients(scaler, optimizer)
        scale = scale if unscaled_by is None else unscaled_by
    skip = None
    for flag in found:
        if isinstance(flag, Tensor):
            skip = flag != 0 if skip is None else skip | (flag != 0).to(skip.device)
    return Controls(
        scale=1.0 if scale is None else scale.reciprocal(),
        skip=None if skip is None else skip.int(),
    )


@untraced
def update_scale_hysteresis(
    current_scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    """Update a loss scale and its two trackers in place, and return the scale.

    It backs off from the `hysteresis`-th overflow in a row on, and grows after `growth_interval`
    steps without one.
    """
    one_element("current_scale", current_scale, torch.float32, current_scale)
    one_element("growth_tracker", growth_tracker, torch.int32, current_scale)
    one_element("hysteresis_tracker", hysteresis_tracker, torch.int32, current_scale)
    one_element("found_inf", found_inf, torch.float32, current_scale)
    tensors = (current_scale, growth_tracker, hysteresis_tracker, found_inf)
    factors = (float(growth_factor), float(backoff_factor))
    _UPDATE_SCALE(*tensors, *factors, int(growth_interval), int(hysteresis))
    return current_scale


def _launch_update(*arguments: Any) -> None:
    kernel = get_gpu(arguments[0].get_device()).load(plans.UPDATE_SCALE)
    kernel.launch(1, *[tensor.data_ptr() for tensor in arguments[:4]], *arguments[4:])
    compat.mark_written(arguments[:3])


def _plain_update(
    scale: Tensor,
    good_steps: Tensor,
    patience: Tensor,
    found_inf: Tensor,
    growth: float,
    backoff: float,
    interval: int,
    hysteresis: int,
) -> None:
    scale, good_steps, patience = (t.detach().view(()) for t in (scale, good_steps, patience))
    overflow = found_inf.reshape(()) > 0
    patience.sub_(1).masked_fill_(~overflow, hysteresis)
    grows = ~overflow & (good_steps.add_(1) == interval)
    good_steps.masked_fill_(overflow | grows, 0)
    grown, shrunk = ((scale.double() * factor).float() for factor in (growth, backoff))
    kept = torch.where(grows & grown.isfinite(), grown, scale)
    scale.copy_(torch.where(overflow & (patience <= 0), shrunk, kept))


_UPDATE_SCALE: Operation[None] = Operation("update_scale", _launch_update, _plain_update)
