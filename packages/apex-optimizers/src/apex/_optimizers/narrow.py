"""The narrow formats of weights and moments, on 1-D tensors. `kernels/narrow.cuh` is their twin.

A format is known by its keys in a parameter's state, which end in its version.

Remainders. A bf16 weight with the bits h and a signed remainder r stand for the fp32 number with
the bits (h << 16) + r, or (h << 16) + (r << 8) if r has 8 bits.

8-bit moments. Each 32 elements share an int32 of scales. Bits 31 to 20 are the leading bits of
`base`, an fp32 number; bits 19 to 16 are `shift` - 16; bits 15 to 0 are `unit`, a bf16 number.

    v = the fp32 number with the bits base + (code << shift),    code from 0 to 255
    m = code * unit * sqrt(v),                                   code from -127 to 127

So v is a float with 3 to 7 bits of mantissa: as many as the spread of its group leaves room for.
The grids of all scales nest, so a change of scales adds no rounding error, which at beta2 = 0.999
would pile up over a thousand steps. m is held relative to sqrt(v), which is how Adam uses it, so a
small element is as exact as its large neighbour.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

GROUP = 32
SCALES = "scales_8bit_v1"
CODED_MOMENTS = ("exp_avg_8bit_v1", "exp_avg_sq_8bit_v1", SCALES)
REMAINDERS = {16: "remainder_16bit_v1", 8: "remainder_8bit_v1"}
DTYPES = {
    **dict(zip(CODED_MOMENTS, (torch.int8, torch.uint8, torch.int32))),
    REMAINDERS[16]: torch.int16,
    REMAINDERS[8]: torch.int8,
}


def piece(whole: Tensor, start: int, length: int) -> Tensor:
    """The part of a list's tensor that belongs to `length` weights from `start` on."""
    each = GROUP if whole.dtype is torch.int32 else 1
    return whole[start // each : (start + length) // each]


def round_to_bf16(values: Tensor, noise: Any) -> Tensor:
    """Add the 16 bits of `noise` to those of the fp32 `values` that bf16 drops, and cut them."""
    bits = (values.view(torch.int32) + noise) & -0x10000
    return torch.where(values.isfinite(), bits.view(torch.float32), values)


def join_weights(weights: Tensor, remainders: Tensor) -> Tensor:
    weights = weights.float()
    bits = weights.view(torch.int32) + (remainders.int() << _dropped(remainders.dtype))
    joined = bits.view(torch.float32)
    # A weight that was zeroed from outside, with a negative remainder, wraps around to NaN.
    return torch.where(joined.isnan(), weights, joined)


def split_weights(values: Tensor, dtype: torch.dtype, noise: Any = 0x80) -> tuple[Tensor, Tensor]:
    """Weights and remainders of fp32 `values`. With 8 bits, `noise` is added to the lost ones."""
    bits = values.view(torch.int32).masked_fill(values.isnan(), 0x7FC00000)
    bits = bits + noise if _dropped(dtype) else bits
    weights = (bits + 0x8000) & -0x10000
    return weights.view(torch.float32), ((bits - weights) >> _dropped(dtype)).to(dtype)


def masters_of(weights: Tensor, remainders: Tensor) -> Tensor:
    """Masters that PyTorch rounds to `weights`. It rounds ties to even, so those move one bit."""
    joined = join_weights(weights, remainders)
    moves = (joined.bfloat16() != weights) & joined.isfinite()
    return (joined.view(torch.int32) + moves).view(torch.float32)


def remainders_of(source: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest remainders to other ones, or to what PyTorch rounds away from masters."""
    if source.is_floating_point():
        lost = source.float().view(torch.int32) - source.bfloat16().float().view(torch.int32)
        lost.masked_fill_(~source.isfinite(), 0)
    else:
        lost = source.int() << _dropped(source.dtype)
    shift = _dropped(dtype)
    return ((lost + (1 << shift >> 1)) >> shift).clamp_(max=torch.iinfo(dtype).max).to(dtype)


def decode_moments(first: Tensor, second: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    words = scales.unsqueeze(1)
    shift, unit = (words >> 16 & 15) + 16, (words << 16).view(torch.float32)
    v = ((words & -0x100000) + (second.view(-1, GROUP).int() << shift)).view(torch.float32)
    return (first.view(-1, GROUP) * unit).mul_(v.sqrt()).view(-1), v.view(-1)


def encode_moments(m: Tensor, v: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """`noise` has 32 bits for each element, as int64. Without it, codes are the nearest."""
    m, v = m.view(-1, GROUP), v.view(-1, GROUP)
    high, low = (1 << 19, 128) if noise is None else (
        (noise >> 12).int().view_as(v), (noise & 255).int().view_as(v)
    )  # fmt: skip
    bits = v.nan_to_num(0.0).clamp_(2.0**-126, 2.0**127).view(torch.int32)
    top = bits.amax(1, keepdim=True)
    base = torch.maximum(bits.amin(1, keepdim=True), top - (254 << 20)) & -0x100000
    shift = sum(((top - base > 255 << at).int() for at in range(16, 20)), torch.full_like(top, 16))
    second = ((bits - base).clamp_(min=0) + (high >> (20 - shift))) >> shift
    ratio = (m * (base + (second << shift)).view(torch.float32).rsqrt()).nan_to_num_(0.0)
    largest = ratio.abs().amax(1, keepdim=True)
    unit = round_to_bf16((largest * (1 / 127)).clamp_(min=2.0**-100), 0xFFFF)
    first = (ratio.mul_(256 / unit).round_().int() + low) >> 8
    scales = base | (shift - 16) << 16 | unit.view(torch.int32) >> 16
    return first.to(torch.int8).view(-1), second.to(torch.uint8).view(-1), scales.view(-1)


def _dropped(dtype: torch.dtype) -> int:
    """How many of fp32's bits a remainder of `dtype` leaves out."""
    return 8 if dtype is torch.int8 else 0
