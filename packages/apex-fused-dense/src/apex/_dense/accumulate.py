"""d_weight += d_output.T @ input, as one product that adds to d_weight where it lies."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core import compat
from apex._core.custom_operators import define_step
from apex._core.dispatch import Operation
from apex._dense import checks
from apex._dense.products.multiply import add_product
from apex._dense.steps.plain import as_matrix


def _by_cublaslt(dy: Tensor, x: Tensor, dweight: Tensor) -> None:
    if dweight.is_contiguous() or dweight.stride(1) == 1:
        add_product(dy.t(), x, dweight)
    else:
        add_product(x.t(), dy, dweight.t())
    compat.mark_written((dweight,))


@torch.no_grad()
def _by_pytorch(dy: Tensor, x: Tensor, dweight: Tensor) -> None:
    # Not every CPU product of 16-bit factors accumulates in fp32.
    if dweight.dtype is torch.float32 or dweight.is_cuda:
        dweight.addmm_(dy.t().to(dweight.dtype), x.to(dweight.dtype))
    else:
        dweight.copy_(dweight.float().addmm_(dy.t().float(), x.float()))


_ACCUMULATE = define_step(
    "accumulate_weight_gradient",
    "(Tensor dy, Tensor x, Tensor(a!) dweight) -> ()",
    Operation("weight_gradient_accumulation", _by_cublaslt, _by_pytorch),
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
    left, right = as_matrix(dy), as_matrix(x)
    if left.shape[0] != right.shape[0] or dy.dtype is not x.dtype or dy.device != x.device:
        raise RuntimeError(
            f"d_output must be {x.dtype} on {x.device} with the {right.shape[0]} rows of input, "
            f"got {checks.describe(dy)}"
        )
    _ACCUMULATE(left, right, dweight)
