"""Scaled, masked and causal softmax: the one operator behind every public name."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence, Union

import torch
from torch import Tensor

from apex._core.checks import check_floating, refuse
from apex._core.declare import Operator
from apex._core.tensors import compute_type
from apex._transformer.softmax import launch

Scale = Union[float, Tensor]
MASK_TYPES = (torch.bool, torch.uint8)


class Options(NamedTuple):
    scale: float  # Unless a tensor holds it, which a compiled graph cannot turn into a float.
    causal: bool
    square: bool = False  # The scores are [batch, length, length].


def arguments(
    x: Tensor, mask: Tensor | None, scale: Scale, causal: bool = False, square: bool = False
) -> tuple[Any, ...]:
    """The operator's options and inputs."""
    if isinstance(scale, Tensor):
        return (1.0, causal, square), x, mask, scale
    return (float(scale), causal, square), x, mask, None


def mask_fits(mask: Tensor, shape: Sequence[int]) -> bool:
    """Whether `mask` has a mask's dtype, and broadcasts to `shape`."""
    if mask.dtype not in MASK_TYPES or mask.dim() > len(shape):
        return False
    for size, full in zip(mask.shape, shape[len(shape) - mask.dim() :]):
        if size != 1 and size != full:  # PyTorch 2.1 cannot compile `all` of symbolic sizes.
            return False
    return True


def check(options: Options, x: Tensor, mask: Tensor | None, scale: Tensor | None) -> Options:
    if options.square:
        check_floating("input", x, "batch", "length", "length")
        if x.shape[1] != x.shape[2]:
            refuse("input", "square in its last two dimensions", x)
    else:
        check_floating("input", x, "batch", "heads", "queries", "keys")
    if mask is not None and (mask.device != x.device or not mask_fits(mask, x.shape)):
        wanted = f"a bool or uint8 tensor on {x.device} that broadcasts to {tuple(x.shape)}"
        refuse("mask", wanted, mask)
    if scale is not None and scale.numel() != 1:
        refuse("scale", "a float or a tensor of one element", scale)
    return options


def future(x: Tensor) -> Tensor:
    """What causality hides. The last query sees every key, and each earlier one a key less."""
    queries, keys = x.shape[-2:]
    last_seen = torch.arange(queries, device=x.device) + (keys - queries)
    return torch.arange(keys, device=x.device) > last_seen[:, None]


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Softmax, but zeros for a row that is all -inf."""
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def reference(options: Options, x: Tensor, mask: Tensor | None, scale: Tensor | None) -> Tensor:
    scores = x.to(compute_type(x.dtype)) * (options.scale if scale is None else scale.reshape(()))
    if mask is not None:
        scores = scores.masked_fill(mask if mask.dtype is torch.bool else mask == 1, -math.inf)
    if options.causal:
        y = softmax_or_zeros(scores.masked_fill(future(x), -math.inf)).masked_fill(future(x), 0)
    else:
        y = softmax_or_zeros(scores)
    # Inside a Function, PyTorch 2.11 compiles a zero gradient if the last step changes nothing.
    return y.to(x.dtype, memory_format=torch.contiguous_format, copy=True)


def reference_backward(
    options: Options, needs: Any, dy: Tensor, y: Tensor, scale: Tensor | None
) -> tuple[Tensor | None, ...]:
    dtype, wide = y.dtype, compute_type(y.dtype)
    dy, y = dy.to(wide), y.to(wide)
    if options.causal:
        dy, y = dy.masked_fill(future(y), 0), y.masked_fill(future(y), 0)
    dx = y * (dy - (dy * y).sum(-1, keepdim=True))
    dx = dx * (options.scale if scale is None else scale.reshape(()))
    dx = dx.masked_fill(future(y), 0) if options.causal else dx
    return dx.to(dtype).contiguous(), None, None


def examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    yield arguments(sample(2, 2, 3, 24), sample(2, 1, 3, 24) > 0.5, 0.5)
    yield arguments(sample(2, 24, 24), None, torch.tensor(0.5), causal=True, square=True)


softmax = Operator(
    "softmax",
    Options,
    inputs="input mask scale",
    results="y",
    constants="mask scale",
    check=check,
    reference=reference,
    forward=launch.Forward,
    backward=launch.Backward,
    saves=lambda options, inputs, outputs: (outputs[0], inputs[2]),
    reference_backward=reference_backward,
    examples=examples,
)
