"""Products that cuBLASLt finishes itself. Each may raise `Declined`, having changed nothing."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core.tensors import addressable
from apex._dense import cublaslt
from apex._dense.settings import RELU

# The library needs the rows of a stored z to be a multiple of this, and may not say so in time.
_AUX_MULTIPLE = 8


def linear_activation(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: int, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """Return ReLU or tanh GELU of z = x @ weight.T + bias, and z if `keep`."""
    cols = weight.shape[0]
    epilogue = cublaslt.RELU if activation == RELU else cublaslt.GELU
    if activation != RELU and cols % _AUX_MULTIPLE:
        raise cublaslt.Declined  # Also without `keep`, so that evaluation rounds as training does.
    a, z = x.new_empty(x.shape[0], cols), None
    if keep:
        epilogue, z = epilogue | cublaslt.AUX, torch.empty_like(a)
    if bias is not None:
        epilogue, bias = epilogue | cublaslt.BIAS, addressable(bias)
    cublaslt.matmul(addressable(x), addressable(weight).t(), a, epilogue, bias, z)
    return a, z


def gelu_gradient(
    dy: Tensor, weight: Tensor, z: Tensor, bias_type: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """Return dz = (dy @ weight) * GELU'(z), and its column sums if they have a type."""
    cols = z.shape[1]
    # The weight's `.data` may have been replaced since forward. The plain product says so.
    intact = (weight.shape, weight.dtype, weight.device) == ((dy.shape[1], cols), z.dtype, z.device)
    if cols % _AUX_MULTIPLE or not intact:
        raise cublaslt.Declined
    z = addressable(z)
    dz, dbias, epilogue = torch.empty_like(z), None, cublaslt.DGELU
    if bias_type is not None:
        epilogue, dbias = epilogue | cublaslt.BGRAD, z.new_empty(cols)
    cublaslt.matmul(addressable(dy), addressable(weight), dz, epilogue, dbias, z)
    return dz, None if dbias is None else dbias.to(bias_type)


def parameter_gradients(
    dz: Tensor, x: Tensor, weight_type: torch.dtype, bias_type: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """Return dz.T @ x, and the column sums of dz if they have a type. fp32 is stored unrounded."""
    dtype = weight_type if weight_type is torch.float32 else x.dtype
    cols = dz.shape[1]
    dweight, dbias, epilogue = x.new_empty(cols, x.shape[1], dtype=dtype), None, cublaslt.PLAIN
    if bias_type is not None:
        epilogue, dbias = cublaslt.BGRAD_LEFT, dweight.new_empty(cols)
    cublaslt.matmul(addressable(dz).t(), addressable(x), dweight, epilogue, dbias)
    if dtype is not weight_type:
        dweight = dweight.to(weight_type)
    return dweight, None if dbias is None else dbias.to(bias_type)
