"""The custom operators through which torch.compile runs LayerNorm and RMSNorm.

An operator cannot return None, so each returns a list of just the tensors that exist.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.dispatch import Operation
from apex._core.operators import define
from apex._norm import autograd, launch, reference
from apex._norm.launch import Gradients, GradientTypes, Outputs
from apex._norm.settings import Settings

_SETTINGS = (
    "SymInt[] shape, float eps, bool centered, ScalarType dtype, bool zero_centered, "
    "bool memory_efficient"
)


def _flatten(settings: Settings) -> tuple[Any, ...]:
    return (list(settings.shape), *settings[2:])


def _unflatten(shape: Sequence[int], *rest: Any) -> Settings:
    return Settings(tuple(shape), math.prod(shape), *rest)


def present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _spread(tensors: Sequence[Tensor], *exists: bool) -> Any:
    return tuple(tensors[sum(exists[:at])] if there else None for at, there in enumerate(exists))


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
) -> Outputs:
    """`launch.forward`, as an operator."""
    outputs = torch.ops.apex.norm_forward(x, weight, bias, residual, *_flatten(settings))
    return _spread(outputs, True, residual is not None, True)


def _forward(*args: Any) -> list[Tensor]:
    settings = _unflatten(*args[4:])
    return present(FORWARD[settings.centered](*args[:4], settings))


def _fake_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *flat: Any
) -> list[Tensor]:
    settings = _unflatten(*flat)
    outputs = [x.new_empty(x.shape, dtype=settings.dtype)]
    if residual is not None:
        outputs.append(x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype)))
    rows = x.numel() // settings.cols
    dtype = reference.compute_type(x if residual is None else outputs[-1])
    return [*outputs, x.new_empty((2 if settings.centered else 1, rows), dtype=dtype)]


def _backward(*args: Any) -> list[Tensor]:
    settings = _unflatten(*args[6:-4])
    return present(BACKWARD[settings.centered](*args[:6], settings, args[-4:]))


def _fake_backward(saved: Tensor, *args: Any) -> list[Tensor]:
    shapes = (saved.shape, saved.shape, args[5], args[5])
    wanted = zip(shapes, args[-4:])
    return [saved.new_empty(shape, dtype=dtype) for shape, dtype in wanted if dtype is not None]


def backward(*args: Any) -> Gradients:
    """`launch.backward`, as an operator."""
    wanted: GradientTypes = args[-1]
    gradients = torch.ops.apex.norm_backward(*args[:6], *_flatten(args[6]), *wanted)
    result: Gradients = _spread(gradients, *(dtype is not None for dtype in wanted))
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, residual = inputs[:4]
    settings = _unflatten(*inputs[4:])
    outputs: Outputs = _spread(output, True, residual is not None, True)
    autograd.save(ctx, x, weight, bias, settings, outputs)
    ctx.mark_non_differentiable(output[-1])
    ctx.settings, ctx.types = settings, launch.dtypes_of(x, weight, bias, residual)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    saved, weight, bias, statistics = ctx.saved_tensors
    has_residual = ctx.types[3] is not None
    dy = torch.zeros_like(saved, dtype=ctx.settings.dtype) if grads[0] is None else grads[0]
    dstream = grads[1] if has_residual else None
    wanted = autograd.wanted_types(ctx.types, ctx.needs_input_grad)
    dx, dresidual, dweight, dbias = backward(
        saved, dy, dstream, weight, bias, statistics, ctx.settings, wanted
    )
    dresidual = dx if has_residual and dresidual is None else dresidual
    return (dx, dweight, dbias, dresidual, *[None] * 6)


# `launch.forward` and `launch.backward` for any tensors, by `Settings.centered`.
FORWARD = {
    centered: Operation(name, launch.forward, reference.forward, forward)
    for centered, name in autograd.NAMES.items()
}
BACKWARD = {
    centered: Operation(f"{name}_backward", launch.backward, reference.backward, backward)
    for centered, name in autograd.NAMES.items()
}


if compat.HAS_CUSTOM_OP:
    define(
        "norm_forward",
        f"(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, {_SETTINGS}) -> Tensor[]",
        _forward,
        _fake_forward,
    ).register_autograd(_differentiate, setup_context=_save)
    define(
        "norm_backward",
        "(Tensor saved, Tensor dy, Tensor? dstream, Tensor? weight, Tensor? bias, "
        f"Tensor statistics, {_SETTINGS}, ScalarType dx, ScalarType? dresidual, "
        "ScalarType? dweight, ScalarType? dbias) -> Tensor[]",
        _backward,
        _fake_backward,
    )
