"""Apex's two operators for GroupNorm. `passes` and `use_group_norm_v2` have no effect."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._core.checks import check_like
from apex._core.custom_operators import define_adapter
from apex._core.tensors import compute_type
from apex._norm.group_norm.op import Options, check, group_norm, wants_silu


def _fprop(
    x: Tensor, G: int, weight: Any, bias: Any, eps: float, act: Any = None, *_: Any, **dtype: Any
) -> tuple[Tensor, ...]:
    inputs = (x, weight, bias)
    options = check(Options(G, eps, wants_silu(act), **dtype), *inputs)
    return tuple(group_norm.custom.forward(options, group_norm.needs(inputs), inputs))


def _bprop(dy: Tensor, sums: Tensor, x: Tensor, G: int, *args: Any) -> tuple[Tensor, ...]:
    weight, bias, eps, *optional = args  # A default is not passed on.
    act = optional[0] if optional else None
    options = check(Options(G, eps, wants_silu(act)), x, weight, bias)
    check_like("grad_output", dy, x.shape, x)
    shape = (x.shape[0], G, 2)
    check_like("sums", sums, (2 * x.shape[0] * G,) if sums.dim() == 1 else shape, x)
    statistics = sums.to(compute_type(x.dtype)).reshape(shape)
    needs = [None if tensor is None else tensor.dtype for tensor in (x, weight, bias)]
    gradients = group_norm.custom.backward(options, needs, (dy, x, weight, bias, statistics))
    return tuple(x.new_empty(0) if gradient is None else gradient for gradient in gradients)


_ARGUMENTS = (
    "Tensor x, SymInt G, Tensor? weight, Tensor? bias, float eps, str? act=None, "
    "SymInt passes=1, bool use_group_norm_v2=False"
)
group_norm_nhwc_fprop = define_adapter(
    "group_norm_nhwc_fprop",
    f"({_ARGUMENTS}, *, ScalarType? dtype=None) -> (Tensor, Tensor)",
    _fprop,
)
group_norm_nhwc_bprop = define_adapter(
    "group_norm_nhwc_bprop",
    f"(Tensor grad_output, Tensor sums, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _bprop,
)
