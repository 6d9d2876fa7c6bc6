"""Dense layers with fused bias and GELU.

Inputs are [..., in_features] with any strides, and weights are [out, in]. All tensors share one
dtype, except under autocast, where products and the output have the autocast dtype and each
gradient has that of its tensor.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from apex._core import casts
from apex._core.functions import PublicFunction, differentiate, record
from apex._dense.activations import NONE, gelu_code
from apex._dense.block import op
from apex._dense.block.calls import call_block, under_autocast
from apex._dense.checks import FLOATS
from apex._dense.fp8.weight import AnyWeight, as_asked, checked_keyword, in_repr

__all__ = [
    "DenseNoBiasFunc",
    "FusedDense",
    "FusedDenseFunc",
    "FusedDenseGeluDense",
    "FusedDenseGeluDenseFunc",
    "dense_no_bias_function",
    "fused_dense_function",
    "fused_dense_gelu_dense_function",
    "fused_dense_gelu_function",
]


class FusedDenseFunc(PublicFunction):
    """`apply(input, weight, bias)`, which ignores autocast."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return record(ctx, op.dense, op.ONE_LAYER, input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return tuple(differentiate(ctx, op.dense, grad_output))


class DenseNoBiasFunc(PublicFunction):
    """`apply(input, weight)`, which ignores autocast."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        return record(ctx, op.dense, op.ONE_LAYER, input, weight, None)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return tuple(differentiate(ctx, op.dense, grad_output)[:2])


class FusedDenseGeluDenseFunc(PublicFunction):
    """`apply(input, weight1, bias1, weight2, bias2)`, which ignores autocast."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight1: Tensor,
        bias1: Tensor | None,
        weight2: Tensor,
        bias2: Tensor | None,
    ) -> Tensor:
        parameters = (weight1, bias1, weight2, bias2)
        return record(ctx, op.dense_gelu_dense, op.TANH_PAIR, input, *parameters)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return tuple(differentiate(ctx, op.dense_gelu_dense, grad_output))


def _plainly_fits(x: Any, weight: Tensor, bias: Any, out: int) -> bool:
    """A quick test that most valid calls pass. `out` is the weight's axis of outputs."""
    dtype, device, shape = weight.dtype, weight.device, weight.shape
    for tensor in (x,) if bias is None else (x, bias):
        if not isinstance(tensor, Tensor) or tensor.dtype is not dtype or tensor.device != device:
            return False
    fits = dtype in FLOATS and len(shape) == 2 and x.shape[-1:] == (shape[1 - out],)
    return fits and (bias is None or bias.shape == (shape[out],))


def fused_dense_function(
    input: Tensor,
    weight: AnyWeight,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
) -> Tensor:
    """`input @ weight.T + bias`, or `input @ weight + bias` if the weight is `transposed`."""
    x, casting = under_autocast(input)
    options = op.ONE_LAYER
    if casting or transposed:
        options = op.Options((NONE,), casting, transposed=bool(transposed))
    if isinstance(weight, Tensor) and not (torch.is_grad_enabled() and weight.requires_grad):
        # PyTorch's own does the same then, and does not keep the input.
        copy = casts.copy_of(weight, x.dtype) if casting and casts.any_open() else None
        weight = weight if copy is None else copy
        if not _plainly_fits(x, weight, bias, int(transposed)):
            op.dense.checked(options, (x, weight, bias))
        return nn.functional.linear(x, weight.t() if transposed else weight, bias)
    y: Tensor = call_block(op.dense, options, x, weight, bias)
    return y


def dense_no_bias_function(input: Tensor, weight: Tensor) -> Tensor:
    """`input @ weight.T`."""
    return fused_dense_function(input, weight)


def fused_dense_gelu_function(
    input: Tensor,
    weight: AnyWeight,
    bias: Tensor | None = None,
    *,
    approximate: str = "tanh",
    transposed: bool = False,
) -> Tensor:
    """GELU of `fused_dense_function`: the first half of a `FusedDenseGeluDense`."""
    x, casting = under_autocast(input)
    options = op.Options((gelu_code(approximate),), casting, transposed=bool(transposed))
    h: Tensor = call_block(op.dense_gelu_dense, options, x, weight, bias)
    return h


def fused_dense_gelu_dense_function(
    input: Tensor,
    weight1: AnyWeight,
    bias1: Tensor | None,
    weight2: AnyWeight,
    bias2: Tensor | None,
    *,
    approximate: str = "tanh",
    recompute: bool = False,
    transposed: bool = False,
) -> Tensor:
    """`GELU(input @ weight1.T + bias1) @ weight2.T + bias2`. See `FusedDenseGeluDense`.

    With `transposed`, both weights are stored as [in, out].
    """
    x, casting = under_autocast(input)
    options = op.Options(
        (gelu_code(approximate), NONE),
        casting,
        recompute=bool(recompute),
        transposed=bool(transposed),
    )
    y: Tensor = call_block(op.dense_gelu_dense, options, x, weight1, bias1, weight2, bias2)
    return y


# Apex's names for these since September 2022.
_fused_dense = fused_dense_function
_dense_no_bias = dense_no_bias_function
_fused_dense_gelu_dense = fused_dense_gelu_dense_function


def _new_layer(
    fan_in: int, fan_out: int, bias: bool, **factory: Any
) -> tuple[nn.Parameter, nn.Parameter | None]:
    weight = nn.Parameter(torch.empty(fan_out, fan_in, **factory))
    return weight, nn.Parameter(torch.empty(fan_out, **factory)) if bias else None


def _reset_layer(weight: Tensor, bias: Tensor | None) -> None:
    """Draw what `nn.Linear` draws: uniform within 1 / sqrt(fan_in)."""
    nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
    if bias is not None:
        bound = 1 / math.sqrt(weight.shape[1]) if weight.shape[1] else 0.0
        nn.init.uniform_(bias, -bound, bound)


class FusedDense(nn.Module):
    """`nn.Linear`, with its parameters and initialisation, and a faster backward pass.

    With `fp8=True` or `"always"`, the weight acts as an `Fp8Weight`.
    """

    bias: nn.Parameter | None
    fp8: bool | str = False  # For modules that were pickled whole without it.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        fp8: bool | str = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.fp8 = checked_keyword(fp8)
        self.weight, offset = _new_layer(
            in_features, out_features, bias, device=device, dtype=dtype
        )
        self.register_parameter("bias", offset)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_layer(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_function(input, as_asked(self.weight, self.fp8), self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}{in_repr(self.fp8)}"
        )


class FusedDenseGeluDense(nn.Module):
    """`GELU(input @ weight1.T + bias1) @ weight2.T + bias2`, initialised as two `nn.Linear` are.

    As in Apex, GELU is the tanh approximation; `approximate="none"` gives PyTorch's default, the
    exact form. With `recompute`, backward computes GELU's output again, so that forward keeps one
    [..., intermediate_features] tensor and not two. `fp8` is as in `FusedDense`.
    """

    bias1: nn.Parameter | None
    bias2: nn.Parameter | None
    # For modules that Apex pickled whole.
    approximate = "tanh"
    recompute = False
    fp8: bool | str = False

    def __init__(
        self,
        in_features: int,
        intermediate_features: int,
        out_features: int,
        bias: bool = True,
        *,
        approximate: str = "tanh",
        recompute: bool = False,
        fp8: bool | str = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        gelu_code(approximate)
        self.in_features, self.out_features = in_features, out_features
        self.fp8 = checked_keyword(fp8)
        self.intermediate_features = intermediate_features
        self.approximate, self.recompute = approximate, recompute
        factory = {"device": device, "dtype": dtype}
        self.weight1, bias1 = _new_layer(in_features, intermediate_features, bias, **factory)
        self.register_parameter("bias1", bias1)
        self.weight2, bias2 = _new_layer(intermediate_features, out_features, bias, **factory)
        self.register_parameter("bias2", bias2)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_layer(self.weight1, self.bias1)
        _reset_layer(self.weight2, self.bias2)

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_gelu_dense_function(
            input, as_asked(self.weight1, self.fp8), self.bias1,
            as_asked(self.weight2, self.fp8), self.bias2,
            approximate=self.approximate, recompute=self.recompute,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, intermediate_features={self.intermediate_features}, "
            f"out_features={self.out_features}, bias={self.bias1 is not None}, "
            f"approximate={self.approximate!r}, recompute={self.recompute}{in_repr(self.fp8)}"
        )
