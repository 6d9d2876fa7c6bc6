"""Connects the launchers of LayerNorm and RMSNorm to autograd."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.dispatch import Operation
from apex._norm import launch, reference
from apex._norm.checks import check_like
from apex._norm.launch import Gradients, GradientTypes
from apex._norm.repeats import Repeats, require_kernels
from apex._norm.settings import Settings

# Operations are named, and looked up, by `Settings.centered`.
NAMES = {False: "rms_norm", True: "layer_norm"}

_repeats: Repeats[launch.Backward] = Repeats()


def save(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: Settings,
    outputs: launch.Outputs,
) -> None:
    """Save what was normalized (or y), the weight, the bias if needed, and the statistics."""
    y, stream, statistics = outputs
    if settings.memory_efficient:
        ctx.save_for_backward(y, weight, bias, statistics)
    else:
        ctx.save_for_backward(x if stream is None else stream, weight, None, statistics)
    if stream is not None or settings.memory_efficient:
        ctx.set_materialize_grads(False)


def wanted_types(types: Sequence[Any], needs: Sequence[bool]) -> GradientTypes:
    """Both arguments are by x, weight, bias and residual. A residual of x's dtype shares dx."""
    x, weight, bias, residual = types
    return (
        x,
        residual if residual not in (None, x) and needs[3] else None,
        weight if weight is not None and needs[1] else None,
        bias if bias is not None and needs[2] else None,
    )


def _by_kernels(
    saved: Tensor,
    dy: Tensor,
    dstream: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    forward: launch.Forward,
    needs: tuple[bool, ...],
) -> Gradients:
    # Autograd has checked the gradients, but a saved tensor's `data` may have been replaced.
    check_like("the saved tensor", saved, dy.shape, dy)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_like(name, parameter, forward.settings.shape, dy)
    require_kernels(dy, dstream)
    wanted = wanted_types(forward.types, needs)
    prepared = launch.Backward(saved, dy, dstream, weight, bias, forward.settings, wanted)
    _repeats.add(prepared, (forward, needs), saved, dy, dstream, weight, bias)
    return prepared.run(saved, dy, dstream, weight, bias, statistics)


def _by_pytorch(*args: Any, dstatistics: Tensor | None = None) -> Gradients:
    saved, dy, dstream, weight, bias, statistics, forward, needs = args
    settings, wanted = forward.settings, wanted_types(forward.types, needs)
    # For a second derivative, the statistics must be functions of the input.
    statistics = statistics if settings.memory_efficient else None
    return reference.backward(
        saved, dy, dstream, weight, bias, statistics, settings, wanted, dstatistics
    )


_BACKWARD = {
    centered: Operation(f"{name}_backward", _by_kernels, _by_pytorch)
    for centered, name in NAMES.items()
}


class NormFunction(torch.autograd.Function):
    """Returns y alone, or else (y, x + residual, statistics) with None for what is not needed.

    `memory_efficient` makes the statistics an output, since its second derivative passes through
    rstd.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        prepared: launch.Forward,
    ) -> Any:
        ctx.prepared, settings = prepared, prepared.settings
        y, stream, _ = outputs = prepared.run(x, weight, bias, residual, True)
        save(ctx, x, weight, bias, settings, outputs)
        if settings.memory_efficient:
            return outputs
        return y if stream is None else (y, stream, None)

    @staticmethod
    def backward(  # type: ignore[override]
        ctx: Any,
        dy: Tensor | None,
        dstream: Tensor | None = None,
        dstatistics: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        saved, weight, bias, statistics = ctx.saved_tensors
        forward, needs = ctx.prepared, ctx.needs_input_grad
        if dy is None:
            dy = torch.zeros_like(saved, dtype=forward.settings.dtype)
        operation = _BACKWARD[forward.settings.centered]
        tensors = (saved, dy, dstream, weight, bias)
        if dstatistics is not None or torch.is_grad_enabled():
            gradients = _by_pytorch(*tensors, statistics, forward, needs, dstatistics=dstatistics)
        elif not compat.is_compiling() and (prepared := _repeats.find((forward, needs), *tensors)):
            operation.kernel_calls += 1
            gradients = prepared.run(*tensors, statistics)
        else:
            gradients = operation(*tensors, statistics, forward, needs)
        dx, dresidual, dweight, dbias = gradients
        return dx, dweight, dbias, dx if needs[3] and dresidual is None else dresidual, None


apply = compat.bare_apply(NormFunction)
