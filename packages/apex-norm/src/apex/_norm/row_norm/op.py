"""Declares LayerNorm and RMSNorm."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._core.checks import check_like, refuse
from apex._core.declare import Operator, Tensors
from apex._norm.checks import check_parameters
from apex._norm.row_norm import launch, reference


class Options(NamedTuple):
    shape: tuple[int, ...] | None  # Of one row. None means the last dimension.
    eps: float
    centered: bool  # LayerNorm, not RMSNorm.
    zero_centered: bool = False  # The gain is 1 + weight.
    memory_efficient: bool = False
    dtype: torch.dtype | None = None  # Of y. If it is None, the two below decide.
    mixed: bool = False
    autocast: torch.dtype | None = None
    passes: bool = False  # Without a residual, `total` is x, in its memory. For eager calls alone.


def check(options: Options, x: Tensor, weight: Any, bias: Any, residual: Any) -> Options:
    shape = tuple(x.shape[-1:] if options.shape is None else options.shape)
    if not shape:
        raise RuntimeError("normalized_shape must have at least one dimension, got none")
    if x.shape[-len(shape) :] != shape or not x.is_floating_point():
        refuse("input", f"a floating-point tensor whose shape ends in {shape}", x)
    check_parameters(x, weight, bias, shape, options.eps)
    if residual is not None:
        check_like("residual", residual, x.shape, x)
    dtype = _apex_dtype(options, x, weight) if options.dtype is None else options.dtype
    if not dtype.is_floating_point:
        raise RuntimeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
    zero_centered = bool(options.zero_centered) and weight is not None
    efficient = bool(options.memory_efficient)
    return Options(
        shape, options.eps, options.centered, zero_centered, efficient, dtype, passes=options.passes
    )


def _apex_dtype(options: Options, x: Tensor, weight: Tensor | None) -> torch.dtype:
    """An fp32 input follows a 16-bit weight, which T5 needs. Autocast leaves fp64 alone."""
    dtype = x.dtype
    if weight is not None and (
        options.mixed or (dtype is torch.float32 and weight.dtype is not torch.float64)
    ):
        dtype = weight.dtype
    return dtype if options.autocast is None or dtype is torch.float64 else options.autocast


def saves(options: Options, inputs: Tensors, outputs: Tensors) -> Tensors:
    """What was normalized, or else y; the weight; the bias if it is needed; the statistics."""
    if options.memory_efficient:
        return outputs[0], inputs[1], inputs[2], outputs[2]
    return inputs[0] if outputs[1] is None else outputs[1], inputs[1], None, outputs[3]


def examples(centered: bool, sample: Any) -> list[tuple[Any, ...]]:
    weight, bias = 1 + sample(768, scale=0.125), sample(768) if centered else None
    plain = Options(None, 1e-5, centered), sample(3, 768), weight, bias, None
    # The second example of each operator has what that of the other lacks.
    options = Options((3, 8), 0.1, centered, zero_centered=True, memory_efficient=not centered)
    bias = None if centered else sample(3, 8, scale=0.125)
    return [plain, (options, sample(5, 3, 8), sample(3, 8, scale=0.125), bias, sample(5, 3, 8))]


def _declare(name: str, centered: bool) -> Operator:
    """`total` is x + residual. The statistics are a row of rstd, and for LayerNorm one of means.

    They are an extra, unless `memory_efficient` makes them a result: backward cannot find them
    again from y, so a second derivative has to pass through them.
    """
    return Operator(
        name,
        Options,
        inputs="x weight bias residual",
        results="y total statistics",
        first_only="weight bias",
        check=check,
        reference=reference.forward,
        extras=reference.extras,
        forward=launch.Forward,
        backward=launch.Backward,
        saves=saves,
        reference_backward=reference.backward,
        examples=functools.partial(examples, centered),
    )


layer_norm = _declare("layer_norm", centered=True)
rms_norm = _declare("rms_norm", centered=False)
