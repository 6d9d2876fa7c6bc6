"""Connects the launchers of LayerNorm and RMSNorm to autograd."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex._core.dispatch import Operation
from apex._norm import launch, reference
from apex._norm.launch import Gradients
from apex._norm.settings import Settings

# Indexed by `Settings.centered`.
NAMES = ("rms_norm", "layer_norm")
FORWARD = tuple(Operation(name, launch.forward, reference.forward) for name in NAMES)
BACKWARD = tuple(
    Operation(f"{name}_backward", launch.backward, reference.backward) for name in NAMES
)


def save(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
    outputs: launch.Outputs,
) -> None:
    y, stream, mean, rstd = outputs
    if settings.memory_efficient:
        ctx.save_for_backward(y, weight, bias, None, rstd)
    else:
        ctx.save_for_backward(x if stream is None else stream, weight, None, mean, rstd)
    ctx.call = (
        settings,
        x.dtype,
        None if bias is None else bias.dtype,
        None if residual is None else residual.dtype,
    )
    if residual is not None or settings.memory_efficient:
        ctx.set_materialize_grads(False)


def differentiate(
    ctx: Any,
    backward: Callable[..., Gradients] | None,
    dy: Tensor | None,
    dstream: Tensor | None,
    drstd: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Return the gradients of x, weight, bias and residual, from what `save` kept."""
    saved, weight, bias, mean, rstd = ctx.saved_tensors
    settings, x_type, bias_type, residual_type = ctx.call
    needs = ctx.needs_input_grad
    needs_residual = residual_type is not None and needs[3]
    wanted = (
        x_type,
        residual_type if needs_residual and residual_type is not x_type else None,
        weight.dtype if weight is not None and needs[1] else None,
        bias_type if bias_type is not None and needs[2] else None,
    )
    if dy is None:
        dy = torch.zeros_like(saved, dtype=settings.dtype)
    if drstd is not None or torch.is_grad_enabled():
        # For a second derivative, the statistics must be functions of the input.
        rstd = rstd if settings.memory_efficient else None
        dx, dresidual, dweight, dbias = reference.backward(
            saved, dy, dstream, weight, bias, None, rstd, settings, wanted, drstd
        )
    else:
        dx, dresidual, dweight, dbias = (backward or BACKWARD[settings.centered])(
            saved, dy, dstream, weight, bias, mean, rstd, settings, wanted
        )
    return dx, dweight, dbias, dx if needs_residual and dresidual is None else dresidual


class NormFunction(torch.autograd.Function):
    """Returns y alone, or else (y, x + residual, rstd) with None for what is not needed.

    `memory_efficient` makes rstd an output, since its second derivative passes through it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        settings: Settings,
    ) -> Any:
        outputs = launch.forward(x, weight, bias, residual, settings)
        save(ctx, x, weight, bias, residual, settings, outputs)
        y, stream, _, rstd = outputs
        if settings.memory_efficient:
            return y, stream, rstd
        return y if stream is None else (y, stream, None)

    @staticmethod
    def backward(  # type: ignore[override]
        ctx: Any, dy: Tensor | None, dstream: Tensor | None = None, drstd: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        return (*differentiate(ctx, None, dy, dstream, drstd), None)


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor | None]:
    """Return y and x + residual, by kernels."""
    if torch.is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    ):
        result = NormFunction.apply(x, weight, bias, residual, settings)
        return result[:2] if type(result) is tuple else (result, None)
    return launch.forward(x, weight, bias, residual, settings, False)[:2]
