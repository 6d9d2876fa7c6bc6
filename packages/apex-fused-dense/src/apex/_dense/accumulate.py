"""d_weight += d_output.T @ input, as one product that adds to d_weight where it lies."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core import compat
from apex._core.dispatch import Operation
from apex._core.operators import define
from apex._dense import checks, cublaslt, steps


def _readable(matrix: Tensor) -> Tensor:
    rows, cols = matrix.shape
    return matrix if cublaslt.storage_order(rows, cols, matrix.stride()) else matrix.contiguous()


def _by_cublaslt(dy: Tensor, x: Tensor, dweight: Tensor) -> None:
    if dweight.is_contiguous() or dweight.stride(1) == 1:
        cublaslt.matmul(_readable(dy).t(), _readable(x), dweight, add=True)
    else:
        cublaslt.matmul(_readable(x).t(), _readable(dy), dweight.t(), add=True)
    compat.mark_written((dweight,))


def _by_pytorch(dy: Tensor, x: Tensor, dweight: Tensor) -> None:
    with torch.no_grad():
        if dweight.dtype is torch.float32 or dweight.is_cuda:
            dweight.addmm_(dy.t().to(dweight.dtype), x.to(dweight.dtype))
        else:  # Not every CPU product of 16-bit factors accumulates in fp32.
            with steps.in_own_dtype(wide := x.float()):
                dweight.add_(dy.t().float().mm(wide))


def _by_operator(dy: Tensor, x: Tensor, dweight: Tensor) -> None:
    with torch.no_grad():
        torch.ops.apex.accumulate_weight_gradient(dy, x, dweight)


_ACCUMULATE = Operation("weight_gradient_accumulation", _by_cublaslt, _by_pytorch, _by_operator)

if compat.HAS_CUSTOM_OP:
    define(
        "accumulate_weight_gradient",
        "(Tensor dy, Tensor x, Tensor(a!) dweight) -> ()",
        lambda dy, x, dweight: _ACCUMULATE(dy, x, dweight),
        lambda dy, x, dweight: None,
    )


def accumulate(x: Tensor, dy: Tensor, dweight: Tensor, dtype: torch.dtype) -> None:
    """`x` has been checked, and `dweight` must have `dtype`."""
    checks.check_input("d_output", dy)
    shape = (dy.shape[-1], x.shape[-1])
    fits = isinstance(dweight, Tensor) and dweight.shape == shape
    if not fits or dweight.dtype is not dtype or dweight.device != x.device:
        raise RuntimeError(
            f"d_weight must be {dtype} of shape {shape} on {x.device}, "
            f"got {checks.describe(dweight)}"
        )
    left, right = steps.as_matrix(dy), steps.as_matrix(x)
    if left.shape[0] != right.shape[0] or dy.dtype is not x.dtype or dy.device != x.device:
        raise RuntimeError(
            f"d_output must be {x.dtype} on {x.device} with the {right.shape[0]} rows of input, "
            f"got {checks.describe(dy)}"
        )
    _ACCUMULATE(left, right, dweight)
