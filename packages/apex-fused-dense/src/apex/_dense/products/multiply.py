"""The one place that issues matrix products: to cuBLASLt, or to PyTorch where that declines."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core import compat
from apex._core.tensors import pointer
from apex._dense.products import cublaslt
from apex._dense.steps.program import Array, Program


def _by_pytorch(
    left: Tensor, right: Tensor, out: Tensor, bias: Any, scale: float, add: bool
) -> None:
    if out.dtype is not left.dtype:
        out.copy_(left.mm(right)).mul_(scale)
    elif bias is not None:
        torch.addmm(bias[0], left, right, out=out)
    elif add:
        out.addmm_(left, right, alpha=scale)
    else:
        torch.mm(left, right, out=out)
        if scale != 1:
            out.mul_(scale)


def product(
    program: Program,
    device: int,
    left: Array,
    right: Array,
    out: Array,
    *,
    bias: Array | None = None,
    scale: float = 1.0,
    add: bool = False,
    epilogue: int = 0,
    aux: Array | None = None,
) -> bool:
    """Add the step out = epilogue(scale * left @ right + bias), or out += scale * left @ right.

    `out` has the factors' dtype, or is fp32. Without an algorithm for an `epilogue`, which reads or
    writes `aux`, this adds nothing and returns False.
    """
    code = (epilogue if bias is None else epilogue | cublaslt.BIAS) or cublaslt.PLAIN
    problem = (code, out.rows, out.cols, left.cols, left.strides, right.strides, out.strides, 16)
    choices = (False, True) if left.dtype is torch.float32 else (False,)
    plans: list[Any] = [
        cublaslt.plan(device, left.dtype, out.dtype, tf32, *problem) for tf32 in choices
    ]
    if None in plans:
        if not epilogue:
            program.add(_by_pytorch, (left, right, out, bias), scale, add, on_tensors=True)
        return not epilogue

    def by_precision(*args: Any) -> None:
        plans[compat.matmul_uses_tf32()].run(*args)

    size = max(plan.workspace_bytes for plan in plans)
    workspace = program.new((size,), torch.uint8) if size else None
    run = plans[0].run if len(plans) == 1 else by_precision
    program.add(run, (left, right, out, workspace, bias, aux), scale, add)
    return True


def _readable(matrix: Tensor) -> Tensor:
    rows, cols = matrix.shape
    return matrix if cublaslt.storage_order(rows, cols, matrix.stride()) else matrix.contiguous()


def add_product(left: Tensor, right: Tensor, out: Tensor) -> None:
    """out += left @ right at once, on matrices wherever they lie. May raise `NoAlgorithm`."""
    left, right, dtype = _readable(left), _readable(right), left.dtype
    addresses = left.data_ptr(), right.data_ptr(), out.data_ptr()
    bits = addresses[0] | addresses[1] | addresses[2] | 16
    plan = cublaslt.plan(
        left.get_device(), dtype, out.dtype, dtype is torch.float32 and compat.matmul_uses_tf32(),
        cublaslt.PLAIN, *out.shape, left.shape[1], left.stride(), right.stride(), out.stride(),
        bits & -bits,
    )  # fmt: skip
    if plan is None:
        raise cublaslt.NoAlgorithm
    # From PyTorch's allocator, which knows about streams and graph capture.
    size = plan.workspace_bytes
    workspace = out.new_empty(size, dtype=torch.uint8) if size else None
    plan.run(*addresses, pointer(workspace), bias=0, aux=0, scale=1.0, add=True)
