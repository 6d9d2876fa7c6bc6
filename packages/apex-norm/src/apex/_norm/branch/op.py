"""Declares `residual + gate * dropout(x)`, and a norm whose parameters may differ by sample."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from apex._core.checks import check_integers, check_like, refuse
from apex._core.declare import Operator, Tensors
from apex._norm.branch import launch, reference


class Options(NamedTuple):
    norm: bool  # Without it, the first result is the sum.
    dropout: float = 0.0
    sum_dtype: torch.dtype | None = None
    trains_gate: bool = True  # Only then does backward need x.
    eps: float = 1e-5
    centered: bool = True
    zero_centered: bool = False  # The gain is 1 + weight.
    dtype: torch.dtype | None = None  # Of the norm.


def _check_parameter(name: str, parameter: Tensor, x: Tensor) -> None:
    sizes = zip(parameter.shape[::-1], x.shape[::-1])
    unlike = [size for size, whole in sizes if size != 1 and size != whole]
    fits = 0 < parameter.dim() <= x.dim() and parameter.shape[-1] == x.shape[-1]
    if not fits or unlike or parameter.device != x.device or not parameter.is_floating_point():
        shape = f"whose shape ends in {x.shape[-1]} and broadcasts to {tuple(x.shape)}"
        refuse(name, f"a floating-point tensor on {x.device} {shape}", parameter)


def check(options: Options, x: Tensor, residual: Any, *others: Any) -> Options:
    gate, weight, bias, seed = others
    if x.dim() == 0 or not x.is_floating_point():
        refuse("input", "a floating-point tensor with at least one dimension", x)
    for name, parameter in (("gate", gate), ("weight", weight), ("bias", bias)):
        if parameter is not None:
            _check_parameter(name, parameter, x)
    if not options.eps >= 0:
        raise RuntimeError(f"eps must be zero or positive, got {options.eps}")
    if not 0 <= options.dropout <= 1:
        raise RuntimeError(f"dropout must be between 0 and 1, got {options.dropout}")
    if seed is not None:
        check_integers("seed", seed, (2,), x)
    sum_dtype, dtype = None, options.dtype or x.dtype
    if residual is not None:
        check_like("residual", residual, x.shape, x)
        sum_dtype = options.sum_dtype or reference.sum_type(x, residual)
    elif gate is not None or seed is not None or not options.norm:
        raise RuntimeError("residual must be given beside a gate or dropout, got None")
    for given in (dtype, sum_dtype or dtype):
        if not given.is_floating_point:
            raise RuntimeError(f"a dtype must be a floating-point torch.dtype, got {given!r}")
    trains_gate = gate is not None and options.trains_gate
    of_norm = options.eps, options.centered, options.zero_centered, dtype
    return Options(options.norm, options.dropout, sum_dtype, trains_gate, *of_norm)


def saves(options: Options, inputs: Tensors, outputs: Tensors) -> Tensors:
    """What was normalized, x if the gate's gradient needs it, the parameters and the seed."""
    h = None if not options.norm else inputs[0] if outputs[1] is None else outputs[1]
    return h, inputs[0] if options.trains_gate else None, *inputs[2:]


def examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    x, residual, seed = sample(2, 5, 24), sample(2, 5, 24), sample.integers(2**32, 2)
    gate, weight, bias = sample(2, 1, 24), sample(2, 1, 24, scale=0.125), sample(24)
    yield Options(True, 0.25, zero_centered=True), x, residual, gate, weight, bias, seed
    yield Options(False), x, residual, gate, None, None, None


branch = Operator(
    "branch",
    Options,
    inputs="x residual gate weight bias seed",
    results="y total",
    constants="seed",
    first_only="weight bias",
    check=check,
    reference=reference.forward,
    forward=launch.Forward,
    backward=launch.Backward,
    saves=saves,
    reference_backward=reference.backward,
    examples=examples,
)
