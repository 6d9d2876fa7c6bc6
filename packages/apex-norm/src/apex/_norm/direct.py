"""Forward and backward as separate calls, for callers that keep the statistics themselves."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._norm import launch, operators, reference
from apex._norm.checks import as_shape, check_arguments, check_like, check_statistic
from apex._norm.rows import normalize, output_dtype
from apex._norm.settings import Settings


def unpacked(outputs: launch.Outputs) -> list[Tensor]:
    """In Apex's order: y, the mean if there is one, and rstd."""
    y, _, statistics = outputs
    assert statistics is not None
    return [y, *statistics.unbind()[::-1]]


def forward_settings(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float,
    centered: bool,
    mixed: bool = False,
    memory_efficient: bool = False,
) -> Settings:
    shape, dtype = as_shape(normalized_shape), output_dtype(x, weight, mixed)
    check_arguments(x, weight, bias, None, shape, eps)
    if 0 in shape:
        raise RuntimeError(
            f"normalized_shape must have elements to take statistics of, got {shape}"
        )
    return Settings(shape, math.prod(shape), eps, centered, dtype, False, memory_efficient)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float,
    centered: bool,
    mixed: bool = False,
) -> list[Tensor]:
    """Return y, the mean if `centered`, and rstd. Autograd does not record it."""
    settings = forward_settings(x, weight, bias, normalized_shape, eps, centered, mixed)
    with torch.no_grad():
        return unpacked(operators.FORWARD[centered](x, weight, bias, None, settings))


def backward(
    dy: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    saved: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float,
    centered: bool,
    memory_efficient: bool,
    parameter_types: tuple[torch.dtype | None, torch.dtype | None] | None = None,
) -> list[Tensor]:
    """Return dx, and the gradient of each parameter: in its dtype, or in `parameter_types`."""
    arguments = backward_arguments(
        dy, mean, rstd, saved, weight, bias, normalized_shape, eps, centered, memory_efficient
    )
    if parameter_types is not None:
        arguments = (*arguments[:-1], (saved.dtype, None, *parameter_types))
    with torch.no_grad():
        return operators.present(operators.BACKWARD[centered](*arguments))


def backward_arguments(
    dy: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    saved: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float,
    centered: bool,
    memory_efficient: bool,
) -> tuple[Any, ...]:
    """Check them, and put them as `launch.backward` takes them."""
    settings = forward_settings(
        saved, weight, bias, normalized_shape, eps, centered, False, memory_efficient
    )
    check_like("the output's gradient", dy, saved.shape, saved)
    rows = saved.numel() // settings.cols
    statistics = check_statistic("invvar", rstd, rows, saved)[None]
    if centered and not memory_efficient:
        statistics = torch.cat([statistics, check_statistic("mean", mean, rows, saved)[None]])
    wanted = (saved.dtype, None, *launch.dtypes_of(weight, bias))
    return saved, dy, None, weight, bias, statistics, settings, wanted


class PublicFunction(torch.autograd.Function):
    """The base of Apex's autograd functions, whose `forward` calls `function_forward`.

    `apply` takes the way of the modules, and so offers all that they do. Only torch.compile and
    subclasses, which both need a real `ctx`, go through autograd's own `apply`.
    """

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__module__.startswith("apex."):
            return cls.forward(None, *args, **kwargs)
        return super().apply(*args, **kwargs)


def function_forward(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float,
    centered: bool,
    mixed: bool,
    memory_efficient: bool,
) -> Tensor:
    if ctx is None:
        shape, dtype = as_shape(normalized_shape), output_dtype(x, weight, mixed)
        return normalize(
            x, weight, bias, None, shape, eps, centered, dtype, False, memory_efficient
        )
    settings = forward_settings(
        x, weight, bias, normalized_shape, eps, centered, mixed, memory_efficient
    )
    y, _, statistics = operators.FORWARD[centered](x, weight, bias, None, settings)
    if compat.is_compiling():
        # Dynamo can lose the gradient of an output that a no-op, such as `contiguous`, returned.
        y = y.clone()
    ctx.save_for_backward(y if memory_efficient else x, weight, bias, statistics)
    ctx.settings, ctx.wanted = tuple(settings), (x.dtype, None, *launch.dtypes_of(weight, bias))
    return y


def function_backward(ctx: Any, dy: Tensor, tensors: int) -> tuple[Tensor | None, ...]:
    """Return a gradient for each argument, of which the first `tensors` are x and parameters."""
    saved, weight, bias, statistics = ctx.saved_tensors
    settings = Settings(*ctx.settings)
    run: Any = operators.BACKWARD[settings.centered]
    if torch.is_grad_enabled() and not compat.is_compiling():
        if settings.memory_efficient:
            raise RuntimeError(
                "a subclass of this autograd function has second derivatives only with "
                "memory_efficient=False, got True"
            )
        # For a second derivative, the statistics must be functions of the input.
        run, statistics = reference.backward, None
    dx, _, dweight, dbias = run(saved, dy, None, weight, bias, statistics, settings, ctx.wanted)
    return (*(dx, dweight, dbias)[:tensors], *[None] * (len(ctx.needs_input_grad) - tensors))
