"""GroupNorm's one entry point, its autograd, and the operators that torch.compile runs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core import compat
from apex._core.dispatch import Operation
from apex._core.operators import define
from apex._norm.checks import check_like
from apex._norm.group import launch, reference
from apex._norm.group.checks import check_arguments, wants_silu
from apex._norm.repeats import require_kernels

_FORWARD = Operation("group_norm", launch.forward, reference.forward)
_BACKWARD = Operation("group_norm_backward", launch.backward, reference.backward)


class _GroupNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any
    ) -> Tensor:
        y, statistics = launch.forward(x, weight, bias, *options)
        ctx.save_for_backward(x, weight, bias, statistics)
        ctx.options = options[:3]
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *others = ctx.saved_tensors
        # A saved tensor's `data` may have been replaced.
        check_like("the saved input", x, grads[0].shape, grads[0])
        check_arguments(x, others[0], others[1], *ctx.options[:2])
        backward: Any = reference.backward if torch.is_grad_enabled() else _BACKWARD
        parameter_grads = any(ctx.needs_input_grad[1:3])
        return (*backward(x, grads[0], *others, *ctx.options, parameter_grads), *[None] * 4)


def _by_kernels(*args: Any) -> Tensor:
    require_kernels(args[0])
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in args[:3]):
        return _GroupNormFunction.apply(*args)
    return launch.forward(*args)[0]


def _by_operator(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    dtype: torch.dtype,
) -> Tensor:
    act = "silu" if silu else None
    return torch.ops.apex.group_norm_nhwc_fprop(x, groups, weight, bias, eps, act, dtype=dtype)[0]


def _by_pytorch(*args: Any) -> Tensor:
    return reference.to_channels_last(reference.group_norm(*args))


_CHANNELS_LAST = Operation("group_norm", _by_kernels, _by_pytorch, _by_operator)


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    dtype: torch.dtype,
) -> Tensor:
    """GroupNorm, then SiLU if asked, into `dtype`. Ignores autocast.

    Only a channels-last x runs our kernels, and its result is channels-last.
    """
    if not torch.jit.is_tracing():  # Where sizes are tensors.
        check_arguments(x, weight, bias, groups, eps)
    fused = reference.is_channels_last(x) and (torch.jit.is_tracing() or x.numel() > 0)
    run = _CHANNELS_LAST if fused else reference.unfused
    return run(x, weight, bias, groups, eps, silu, dtype)


# The operators have Apex's names and arguments. `passes` and `use_group_norm_v2` have no effect.


def _fprop(
    x: Tensor,
    G: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    act: str | None = None,
    *_: Any,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    check_arguments(x, weight, bias, G, eps)
    forward = _FORWARD if x.numel() else reference.forward
    return forward(x, weight, bias, G, eps, wants_silu(act), dtype or x.dtype)


def _fake_fprop(
    x: Tensor, G: int, *_: Any, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    statistics = x.new_empty((x.shape[0], G, 2), dtype=reference.compute_type(x))
    return reference.empty_channels_last(x, dtype or x.dtype), statistics


def _bprop(
    dy: Tensor,
    statistics: Tensor,
    x: Tensor,
    G: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    act: str | None = None,
    *_: Any,
) -> tuple[Tensor, ...]:
    check_arguments(x, weight, bias, G, eps)
    check_like("grad_output", dy, x.shape, x)
    check_like("sums", statistics, (x.shape[0], G, 2), x)
    statistics = statistics.to(reference.compute_type(x)).contiguous()
    backward = _BACKWARD if x.numel() else reference.backward
    affine = weight is not None or bias is not None
    gradients = backward(x, dy, weight, bias, statistics, G, eps, wants_silu(act), affine)
    return tuple(x.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _fake_bprop(dy: Tensor, statistics: Tensor, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    parameters = [x.new_empty(0) if t is None else t.new_empty(t.shape) for t in args[1:3]]
    return (reference.empty_channels_last(x, x.dtype), *parameters)


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Any) -> None:
    x, groups, weight, bias, eps, act = inputs[:6]
    ctx.save_for_backward(output[1], x, weight, bias)
    ctx.mark_non_differentiable(output[1])
    ctx.options = groups, eps, act


def _differentiate(ctx: Any, dy: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    statistics, x, weight, bias = ctx.saved_tensors
    groups, eps, act = ctx.options
    dx, dweight, dbias = torch.ops.apex.group_norm_nhwc_bprop(
        dy, statistics, x, groups, weight, bias, eps, act
    )
    parameters = (None if weight is None else dweight, None if bias is None else dbias)
    return (dx, None, *parameters, None, None, None, None)


if compat.HAS_CUSTOM_OP:
    _ARGUMENTS = (
        "Tensor x, SymInt G, Tensor? weight, Tensor? bias, float eps, str? act=None, "
        "SymInt passes=1, bool use_group_norm_v2=False"
    )
    define(
        "group_norm_nhwc_fprop",
        f"({_ARGUMENTS}, *, ScalarType? dtype=None) -> (Tensor, Tensor)",
        _fprop,
        _fake_fprop,
    ).register_autograd(_differentiate, setup_context=_save)
    define(
        "group_norm_nhwc_bprop",
        f"(Tensor grad_output, Tensor sums, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
        _bprop,
        _fake_bprop,
    )
