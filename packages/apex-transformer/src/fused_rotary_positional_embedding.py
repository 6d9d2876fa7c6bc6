"""Apex's low-level rotary embedding, without autograd.

`apex.transformer.functional.fused_rope` describes the layouts. Each backward takes its forward's
arguments with the output's gradient in place of the input, and returns the input's gradient.
"""

from __future__ import annotations

from torch import Tensor

from apex._transformer import rotary

__all__ = [
    "backward",
    "backward_2d",
    "backward_cached",
    "backward_thd",
    "forward",
    "forward_2d",
    "forward_cached",
    "forward_thd",
]


def forward(input: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    return rotary.low_level(input, rotary.sbhd(input, freqs, transpose_output), False)


def backward(grads: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    return rotary.low_level(grads, rotary.sbhd(grads, freqs, transpose_output), True)


def forward_cached(input: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return rotary.low_level(input, rotary.cached(input, cos, sin, transpose_output), False)


def backward_cached(grads: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return rotary.low_level(grads, rotary.cached(grads, cos, sin, transpose_output), True)


def forward_thd(input: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    return rotary.low_level(input, rotary.packed(input, cu_seqlens, freqs), False)


def backward_thd(grads: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    return rotary.low_level(grads, rotary.packed(grads, cu_seqlens, freqs), True)


def forward_2d(input: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    """Takes [batch, height, width, heads, channels], and returns height and width merged."""
    rotation = rotary.image(input, cos_h, sin_h, cos_w, sin_w)
    return rotary.low_level(input, rotation, False).flatten(1, 2)


def backward_2d(
    grads: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Has the shapes of `forward_2d`."""
    rotation = rotary.image(grads, cos_h, sin_h, cos_w, sin_w)
    return rotary.low_level(grads, rotation, True).flatten(1, 2)
