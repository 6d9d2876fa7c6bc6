"""Weight-gradient accumulation: `d_weight += d_output.T @ input`, in place and without autograd.

`input` is [..., in] and `d_output` [..., out], of one dtype and with equally many rows. `d_weight`
is [out, in], and may be a view into a larger buffer. Any strides and any device work.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apex._dense import accumulate, checks

__all__ = ["wgrad_gemm_accum_fp16", "wgrad_gemm_accum_fp32"]

_HALVES = (torch.float16, torch.bfloat16)


def _check_input(input: Tensor, *dtypes: torch.dtype) -> None:
    checks.check_input("input", input)
    if input.dtype not in dtypes:
        raise RuntimeError(f"input must be {' or '.join(map(str, dtypes))}, got {input.dtype}")


def wgrad_gemm_accum_fp32(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """Add to an fp32 `d_weight`. A product of 16-bit inputs is not rounded to 16 bits first."""
    _check_input(input, torch.float32, *_HALVES)
    accumulate.accumulate(input, d_output, d_weight, torch.float32)


def wgrad_gemm_accum_fp16(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """Add to a `d_weight` of the inputs' dtype, fp16 or bf16. The product accumulates in fp32."""
    _check_input(input, *_HALVES)
    accumulate.accumulate(input, d_output, d_weight, input.dtype)
