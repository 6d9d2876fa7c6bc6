"""Apex's other spellings of LayerNorm and RMSNorm: Functions, low-level calls and operators."""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import modes
from apex._core.checks import check_like
from apex._core.custom_operators import define_adapter
from apex._core.declare import Operator, Tensors
from apex._core.functions import differentiate, record
from apex._norm import rows
from apex._norm.checks import as_shape
from apex._norm.row_norm.op import Options, check, layer_norm, rms_norm


def _operator(centered: bool) -> Operator:
    return layer_norm if centered else rms_norm


def options_of(
    shape: Any, eps: float, memory_efficient: bool = False, *, centered: bool, mixed: bool = False
) -> Options:
    return Options(as_shape(shape), eps, centered, False, memory_efficient, None, mixed)


def function_forward(
    ctx: Any, options: Options, x: Tensor, weight: Any = None, bias: Any = None
) -> Any:
    if ctx is None:
        return rows.call(options, x, weight, bias, None)
    ctx.centered, ctx.memory_efficient = options.centered, options.memory_efficient
    return record(ctx, _operator(options.centered), options, x, weight, bias, None)[0]


def function_backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    """A gradient for each argument, of which x and the parameters are the first."""
    if ctx.memory_efficient and torch.is_grad_enabled() and not modes.is_traced():
        raise RuntimeError(
            "a subclass of this autograd function has second derivatives only with "
            "memory_efficient=False, got True"
        )
    gradients = differentiate(ctx, _operator(ctx.centered), dy, None, None)
    count = len(ctx.needs_input_grad)
    return (*gradients, *[None] * count)[:count]


def _checked(options: Options, x: Tensor, weight: Any, bias: Any) -> Any:
    settled: Any = check(options, x, weight, bias, None)
    if 0 in settled.shape:
        raise RuntimeError(
            f"normalized_shape must have elements to take statistics of, got {settled.shape}"
        )
    return settled


def forward(
    options: Options, x: Tensor, weight: Any = None, bias: Any = None, recorded: bool = False
) -> list[Tensor]:
    """y, the mean if there is one, and rstd. Autograd sees the call only if it is `recorded`."""
    operator, options = _operator(options.centered), _checked(options, x, weight, bias)
    run = operator.custom.forward if recorded else operator.forward
    inputs = (x, weight, bias, None)
    # Forward makes the statistics only if some gradient is due.
    y, _, as_result, as_extra = run(options, (x.dtype, *operator.needs(inputs)[1:]), inputs)
    statistics = as_extra if as_result is None else as_result.detach()
    return [y, *statistics.unbind()[::-1]]


def _statistic(name: str, tensor: Tensor | None, count: int, x: Tensor) -> Tensor:
    """Require what forward returned for `count` rows. Returns it as one row in fp32, or fp64."""
    dtypes = (torch.float64,) if x.dtype is torch.float64 else (torch.float32, torch.float64)
    if tensor is None or tensor.dtype not in dtypes:
        found = None if tensor is None else tensor.dtype
        raise RuntimeError(f"{name} must be the {dtypes[0]} tensor that forward gave, got {found}")
    check_like(name, tensor, (count,), x)
    return tensor.to(dtypes[0])[None]


def backward(
    options: Options,
    dy: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    saved: Tensor,
    weight: Any = None,
    bias: Any = None,
    parameter_types: Sequence[Any] = (),
) -> list[Tensor]:
    """dx, and the gradient of each parameter: in its dtype, or in `parameter_types`."""
    settled = _checked(options, saved, weight, bias)
    check_like("the output's gradient", dy, saved.shape, saved)
    count = saved.numel() // math.prod(settled.shape)
    statistics = _statistic("invvar", rstd, count, saved)
    if options.centered and not options.memory_efficient:
        statistics = torch.cat([statistics, _statistic("mean", mean, count, saved)])
    types = parameter_types or [None if t is None else t.dtype for t in (weight, bias)]
    needs, tensors = (saved.dtype, *types, None), (dy, None, None, saved, weight, bias, statistics)
    with torch.no_grad():
        return _present(_operator(options.centered).backward(settled, needs, tensors))


def _present(tensors: Tensors) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _named_forward(centered: bool, count: int, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    shape, eps, *flag = args[count:]  # A default is not passed on.
    options = options_of(shape, eps, any(flag), centered=centered)
    weight, bias = (*args[:count], None, None)[:2]
    return tuple(forward(options, x, weight, bias, recorded=True))


def _named_backward(centered: bool, count: int, dy: Tensor, *args: Any) -> Any:
    args = args if centered else (None, *args)
    mean, rstd, saved, shape, *rest = args
    options = options_of(shape, rest[count], any(rest[count + 1 :]), centered=centered)
    gradients = backward(options, dy, mean, rstd, saved, *rest[:count])
    return tuple(gradients) if count else gradients[0]


def _define_named(name: str, centered: bool, *names: str) -> dict[str, Any]:
    parameters, shape = "".join(f"Tensor {each}, " for each in names), "SymInt[] normalized_shape, "
    statistics = "Tensor? mean, " * centered + "Tensor invvar"
    gradient = f"Tensor grad_output, {statistics}, Tensor input_or_output, {shape}{parameters}"
    defined = {}
    for end, arguments, results, run in (
        ("fwd", f"Tensor input, {parameters}{shape}", 2 + centered, _named_forward),
        ("bwd", gradient, 1 + len(names), _named_backward),
    ):
        returns = ", ".join(["Tensor"] * results)
        schema = f"({arguments}float eps, bool memory_efficient=False) -> ({returns})"
        bound = functools.partial(run, centered, len(names))  # type: ignore[arg-type]
        defined[f"{name}_{end}"] = define_adapter(f"{name}_{end}", schema, bound)
    return {name: operator for name, operator in defined.items() if operator is not None}


NAMED_OPERATORS = {
    **_define_named("fused_layer_norm_affine", True, "weight", "bias"),
    **_define_named("fused_layer_norm", True),
    **_define_named("fused_rms_norm_affine", False, "weight"),
    **_define_named("fused_rms_norm", False),
}
