"""Apex's indexed product, in plain PyTorch, which has every derivative."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

import apex._vision  # noqa: F401  The import checks the guards of the family.
from apex._core.checks import check_floating, check_integers, refuse
from apex._core.tensors import compute_type

__all__ = ["index_mul_2d"]


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """`in1[idx1] * in2`, of [M, F], [N, F] and N indices from 0 to M - 1. Gradients sum in fp32."""
    check_floating("in1", in1, "M", "F")
    if in2.shape[1:] != in1.shape[1:] or in2.dtype != in1.dtype or in2.device != in1.device:
        refuse("in2", f"{in1.dtype} of shape [N, {in1.shape[1]}] on {in1.device}", in2)
    if idx1.dim() == 1 and idx1.shape[0] != in2.shape[0]:
        raise AssertionError(f"idx1 must have the {in2.shape[0]} rows of in2, got {idx1.shape[0]}")
    check_integers("idx1", idx1, in2.shape[:1], in1)
    # PyTorch sums an embedding's gradient in fp32 only on CUDA, and for more than 3072 indices.
    sums_in_fp32 = in1.is_cuda and in2.shape[0] > 3072
    table = in1 if sums_in_fp32 else in1.to(compute_type(in1.dtype))
    return (functional.embedding(idx1.long(), table) * in2).to(in1.dtype)
