"""Apex's low-level rotary embedding, without autograd.

`apex.transformer.functional.fused_rope` describes the layouts. Each backward takes its forward's
arguments with the output's gradient in place of the input, and returns the input's gradient.
"""

from __future__ import annotations

from torch import Tensor

from apex._core.checks import check_floating
from apex._transformer.adapters import without_autograd
from apex._transformer.rotary.op import cached, image, packed, rotary, sequence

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
    return without_autograd(rotary, *sequence(input, freqs, transpose_output))


def backward(grads: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    return without_autograd(rotary, *sequence(grads, freqs, transpose_output, transpose=True))


def forward_cached(input: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return without_autograd(rotary, *cached(input, cos, sin, transpose_output))


def backward_cached(grads: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return without_autograd(rotary, *cached(grads, cos, sin, transpose_output, transpose=True))


def forward_thd(input: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    return without_autograd(rotary, *packed(input, cu_seqlens, freqs))


def backward_thd(grads: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    return without_autograd(rotary, *packed(grads, cu_seqlens, freqs, transpose=True))


def forward_2d(input: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    """Takes [batch, height, width, heads, channels], and returns height and width merged."""
    return _image(input, cos_h, sin_h, cos_w, sin_w, transpose=False)


def backward_2d(
    grads: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Has the shapes of `forward_2d`."""
    return _image(grads, cos_h, sin_h, cos_w, sin_w, transpose=True)


def _image(x: Tensor, *tables: Tensor, transpose: bool) -> Tensor:
    check_floating("input", x, "batch", "height", "width", "heads", "channels")
    call = image(x.flatten(1, 2), x.shape[1], x.shape[2], *tables, transpose=transpose)
    return without_autograd(rotary, *call)
