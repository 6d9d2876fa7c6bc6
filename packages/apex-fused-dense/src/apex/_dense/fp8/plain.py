"""What each FP8 step computes, in PyTorch. Its rounding is the kernels', bit for bit.

Autograd passes through a rounding as if nothing had happened.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex._dense.four_bit import FourBitWeight
from apex._dense.fp8.rounded import Rounded
from apex._dense.steps import plain

_LEAST, _HEADROOM = 2.0**-119, 128.0


def _power_below(sizes: Tensor) -> Tensor:
    return (sizes.view(torch.int32) & 0x7F800000).view(torch.float32)


def _to_fp8(x: Tensor, dtype: torch.dtype, coarse: bool = False) -> Tensor:
    """The nearest FP8 numbers to those of x, which is fp32, in a dtype that can multiply them."""
    bits, least, most = (2, 2.0**-14, 57344.0) if coarse else (3, 2.0**-6, 448.0)
    values = x.detach().clamp(-most, most)
    step = _power_below(values).clamp(min=least) / 2**bits
    values = (values / step).round() * step
    values = x + (values - x.detach()) if x.requires_grad else values
    return values.bfloat16() if dtype is torch.bfloat16 else values


def _numbers(source: Any, dtype: torch.dtype) -> Tensor:
    is_coded = isinstance(source, FourBitWeight)
    return (plain.decode(source, dtype) if is_coded else source.to(dtype)).float()


def _rounded(x: Tensor, largest: Tensor, dtype: torch.dtype) -> Rounded:
    scales = _power_below(largest.clamp(min=_LEAST)) / 128
    scales = scales.masked_fill(~largest.isfinite(), float("nan"))
    return Rounded(_to_fp8(x / scales, dtype), scales.reshape(-1).clone())


def _largest(x: Tensor) -> Tensor:
    return x.detach().abs().amax(-1, keepdim=True).float()


def rounded(source: Any, dtype: torch.dtype) -> Rounded:
    """A tensor or a four-bit weight, rounded to `dtype` and then to e4m3.

    The largest value of each row comes to lie between 128 and 256.
    """
    x = _numbers(source, dtype)
    return _rounded(x, _largest(x), dtype)


def _common_scale(scales: Tensor) -> Tensor:
    largest = scales.amax().clamp(min=_LEAST)
    return largest.masked_fill(largest >= 2.0**127, float("nan"))


def turned_weight(source: Any, scales: Tensor, dtype: torch.dtype) -> Rounded:
    """The transpose of a matrix whose rows have these `scales`, all rounded with the largest."""
    common = _common_scale(scales)
    values = _to_fp8(_numbers(source, dtype) / common, dtype).t()
    return Rounded(values, common.expand(values.shape[0]))


def turned_input(source: Any, scales: Tensor, dtype: torch.dtype) -> Rounded:
    """The transpose of the values that `rounded` gave with these `scales`, which it leaves out."""
    if isinstance(source, Rounded):
        values = plain.as_matrix(source.values)
    else:
        values = _to_fp8(plain.as_matrix(_numbers(source, dtype)) / scales.unsqueeze(1), dtype)
    return Rounded(values.t(), scales.new_ones(values.shape[1]))


def turned_gradient(dz: Rounded, input_scales: Tensor) -> Rounded:
    """The transpose of dz, times the scales that `turned_input` left out.

    Each token now has the weight of its share in the sum, and e5m2 has the range for that.
    """
    shares = dz.scales * input_scales
    common = _common_scale(shares)
    values = plain.as_matrix(dz.values).float() * (shares / common * _HEADROOM).unsqueeze(1)
    values = _to_fp8(values, dz.values.dtype, coarse=True).t()
    return Rounded(values, (common / _HEADROOM).expand(values.shape[0]), coarse=True)


def linear(
    x: Rounded, weight: Rounded, dtype: torch.dtype, bias: Any = None, onto: Any = None
) -> Tensor:
    """x @ weight.T in `dtype`, plus either a bias or `onto`, which is not used again."""
    sums = functional.linear(x.values, weight.values).float()
    y = sums * x.scales.reshape(*sums.shape[:-1], 1) * weight.scales
    for term in (bias, onto):
        y = y if term is None else y + term
    return y.to(dtype)


def gate(both: Sequence[Tensor], activation: int, *, wide: bool) -> tuple[Tensor, Rounded]:
    """The gate's output, and that rounded. Only if it is wanted `wide` may the first be read."""
    h = plain.gate(both, activation)
    return h, rounded(h, h.dtype)


def gate_backward(
    dh: Tensor, both: Sequence[Tensor], activation: int, *, wide: bool, again: bool, h_scales: Any
) -> tuple[list[Tensor], list[Rounded], Any, Any]:
    """The gradients of `both` in the same two forms, whose rows share their scales.

    Then come the gate's output if it is wanted `again`, and that rounded if `h_scales` is given.
    """
    grads, h = plain.gate_backward(dh, both, activation, again=again or h_scales is not None)
    largest = torch.maximum(_largest(grads[0]), _largest(grads[-1]))
    narrow = None
    if h_scales is not None:
        narrow = Rounded(_to_fp8(plain.as_matrix(h) / h_scales.unsqueeze(1), h.dtype), h_scales)
    return grads, [_rounded(dz.float(), largest, dz.dtype) for dz in grads], h, narrow
