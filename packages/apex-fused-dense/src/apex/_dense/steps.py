"""The steps that blocks are made of, each by the best means at hand. All tensors are matrices."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Optional, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from apex._core import compat
from apex._core.dispatch import Operation
from apex._dense import epilogues, launch, reference, rule
from apex._dense.settings import GELU_TANH, NONE, RELU

Tensors = Sequence[Optional[Tensor]]
# For x and then each parameter: the dtype of its gradient, or None where that is not wanted.
Wanted = Sequence[Optional[torch.dtype]]


def _declined(*args: Any) -> None:
    return None


ACTIVATION = Operation("bias_activation", launch.activation_forward, reference.activation_forward)
ACTIVATION_BACKWARD = Operation(
    "bias_activation_backward", launch.activation_backward, reference.activation_backward
)
GATE = Operation("silu_gate_forward", launch.gate_forward, reference.gate_forward)
GATE_BACKWARD = Operation("silu_gate_backward", launch.gate_backward, reference.gate_backward)
CAST = Operation("cast_parameters", launch.cast_parameters, reference.cast_parameters)
# These return None where cuBLASLt is absent or declines, which `apex.paths()` counts as "pytorch".
LT_FORWARD = Operation("cublaslt_activation", epilogues.linear_activation, _declined)
LT_GELU_GRADIENT = Operation("cublaslt_gelu_gradient", epilogues.gelu_gradient, _declined)
LT_PARAMETERS = Operation("cublaslt_parameter_gradients", epilogues.parameter_gradients, _declined)

_UNCHANGED = contextlib.nullcontext()


def in_own_dtype(x: Tensor) -> ContextManager[Any]:
    """Keeps autocast from changing the dtype of products with `x`."""
    kind = "cuda" if x.is_cuda else x.device.type
    dtype = compat.autocast_dtype(kind)
    return _UNCHANGED if dtype is None or dtype is x.dtype else torch.autocast(kind, enabled=False)


def as_matrix(tensor: Tensor) -> Tensor:
    rank = tensor.dim()
    return tensor if rank == 2 else tensor.flatten(0, -2) if rank > 2 else tensor.reshape(1, -1)


def shaped_like(matrix: Tensor, x: Tensor) -> Tensor:
    """Give the rows of `matrix` the leading dimensions of `x`."""
    if x.dim() == 2:
        return matrix
    # Autograd forbids changing a view in place if a Function made it.
    return matrix.view(*x.shape[:-1], matrix.shape[1]).detach()


def cast(x: Tensor, parameters: Tensors) -> Tensors:
    """The parameters in the dtype of `x`. Those in fp32 share one launch."""
    dtype, result, wide = x.dtype, list(parameters), []
    for index, parameter in enumerate(parameters):
        if parameter is None or parameter.dtype is dtype:
            continue
        if parameter.dtype is torch.float32:
            wide.append(index)
        else:
            result[index] = parameter.to(dtype).contiguous()
    if wide:
        for index, narrow in zip(wide, CAST(x, *[parameters[index] for index in wide])):
            result[index] = narrow
    return result


def linear_activation(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: int, keep: bool, whole: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the layer's output. If `keep`, also z and the bias that z still lacks.

    The plain path leaves the bias to its kernel, unless z must be `whole`.
    """
    if activation == NONE:
        return linear(x, weight, bias), None, None
    if activation in (RELU, GELU_TANH) and rule.activation_epilogue(x, activation):
        result = LT_FORWARD(x, weight, bias, activation, keep)
        if result is not None:
            return result[0], result[1], None
    z, lacking = (linear(x, weight, bias), None) if whole else (linear(x, weight), bias)
    a = ACTIVATION(z, lacking, activation, not keep)
    return (a, z, lacking) if keep else (a, None, None)


def through_activation(
    dy: Tensor,
    weight: Tensor,
    saved: Tensor | None,
    lacking: Tensor | None,
    activation: int,
    bias_type: torch.dtype | None,
    recompute: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Carry `dy` through `weight` and the activation below it, as `activation_backward` does.

    The bias gradient may be left out, for `parameter_gradients` to make.
    """
    if activation == GELU_TANH and lacking is None and rule.gelu_gradient_epilogue(weight):
        result = LT_GELU_GRADIENT(
            dy, weight, saved, bias_type if rule.bias_gradient_epilogue() else None
        )
        if result is not None:
            a = ACTIVATION(saved, None, activation, False) if recompute else None
            return result[0], result[1], a
    da = dy.mm(weight)
    return ACTIVATION_BACKWARD(da, saved, lacking, activation, bias_type, recompute, True)


def parameter_gradients(
    dz: Tensor, x: Tensor | None, weight_type: torch.dtype | None, bias_type: torch.dtype | None
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of a layer's weight and bias, for those that have a type."""
    if weight_type is not None and bias_type is not None and rule.bias_gradient_epilogue():
        both = LT_PARAMETERS(dz, x, weight_type, bias_type)
        if both is not None:
            return both
    dweight = dbias = None
    if x is not None and weight_type is not None:
        direct = None if weight_type is dz.dtype else LT_PARAMETERS(dz, x, weight_type, None)
        dweight = dz.t().mm(x).to(weight_type) if direct is None else direct[0]
    if bias_type is not None:  # After the product, which leaves the last rows of dz in L2.
        dbias = ACTIVATION_BACKWARD(dz, None, None, NONE, bias_type, False, False)[1]
    return dweight, dbias
