"""Scaled, masked and causal softmax: the one implementation behind every public name."""

from __future__ import annotations

from typing import Any, Union

import torch
from torch import Tensor

from apex._transformer import softmax_launch, softmax_reference
from apex._transformer.checks import check_floating, refuse
from apex._transformer.operators import needs_function, operation

Scale = Union[float, Tensor]
MASK_TYPES = (torch.bool, torch.uint8)
DIMS = ("batch", "heads", "queries", "keys")
SQUARE_DIMS = ("batch", "length", "length")

_TAIL = "float scale, Tensor? scale_tensor, bool causal) -> Tensor"
FORWARD = operation(
    "softmax",
    f"(Tensor x, Tensor? mask, {_TAIL}",
    softmax_launch.forward,
    softmax_reference.forward,
    lambda x, *_: x.new_empty(x.shape),
)
BACKWARD = operation(
    "softmax_backward",
    f"(Tensor dy, Tensor y, {_TAIL}",
    softmax_launch.backward,
    softmax_reference.backward,
    lambda dy, *_: dy.new_empty(dy.shape),
)


def mask_fits(mask: Tensor, shape: Any) -> bool:
    """Whether `mask` has a mask's dtype, and broadcasts to `shape`."""
    if mask.dtype not in MASK_TYPES or mask.dim() > len(shape):
        return False
    pairs = zip(mask.shape, shape[len(shape) - mask.dim() :])
    return all(size == 1 or size == full for size, full in pairs)


def check_masked(x: Tensor, mask: Tensor | None) -> None:
    check_floating("input", x, *DIMS)
    if mask is not None and (mask.device != x.device or not mask_fits(mask, x.shape)):
        wanted = f"a bool or uint8 tensor on {x.device} that broadcasts to {tuple(x.shape)}"
        refuse("mask", wanted, mask)


def check_square(name: str, x: Tensor) -> None:
    check_floating(name, x, *SQUARE_DIMS)
    if x.shape[1] != x.shape[2]:
        refuse(name, "square in its last two dimensions", x)


def _split(scale: Scale) -> tuple[float, Tensor | None]:
    if not isinstance(scale, Tensor):
        return float(scale), None
    if scale.numel() != 1:
        refuse("scale", "a float or a tensor of one element", scale)
    if scale.requires_grad:  # Inside a Function, grad mode cannot tell whether it is expected.
        raise RuntimeError("scale requires a gradient, but gets none here; pass scale.detach()")
    return 1.0, scale.reshape(())


def forward(x: Tensor, mask: Tensor | None, scale: Scale, causal: bool) -> Tensor:
    """Apex's low-level forward, which has no autograd. `x` and `mask` are valid."""
    y: Tensor = FORWARD(x.detach(), mask, *_split(scale), causal)
    return y


def backward(dy: Tensor, y: Tensor, scale: Scale, causal: bool) -> Tensor:
    """Apex's low-level backward."""
    if causal:
        check_square("y", y)
    else:
        check_floating("y", y, *DIMS)
    if dy.shape != y.shape or dy.dtype != y.dtype or dy.device != y.device:
        refuse("dy", f"like y, {y.dtype} of shape {tuple(y.shape)} on {y.device}", dy)
    dx: Tensor = BACKWARD(dy.detach(), y.detach(), *_split(scale), causal)
    return dx


def forward_and_save(
    ctx: Any, x: Tensor, mask: Tensor | None, scale: Scale, causal: bool
) -> Tensor:
    number, tensor = _split(scale)
    y: Tensor = FORWARD(x, mask, number, tensor, causal)
    ctx.save_for_backward(y, tensor)
    ctx.scale, ctx.causal = number, causal
    return y


def differentiate(ctx: Any, dy: Tensor) -> Tensor:
    y, scale_tensor = ctx.saved_tensors
    # A second derivative needs differentiable operations.
    run = softmax_reference.backward if torch.is_grad_enabled() else BACKWARD
    return run(dy, y, ctx.scale, scale_tensor, ctx.causal)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, scale: Scale, causal: bool) -> Tensor:
        return forward_and_save(ctx, x, mask, scale, causal)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return differentiate(ctx, dy), None, None, None


def softmax(x: Tensor, mask: Tensor | None, scale: Scale, causal: bool) -> Tensor:
    """The differentiable softmax of a 4-D `x`."""
    check_masked(x, mask)
    y: Tensor
    if needs_function(x):
        y = _Softmax.apply(x, mask, scale, causal)
    else:
        y = FORWARD(x, mask, *_split(scale), causal)
    return y


def batch_per_block(keys: int) -> int:
    """The rows of a block in Apex's kernels. Clients test divisibility by it; ours need none."""
    for most, rows in ((1, 256), (2, 128), (4, 64), (8, 32), (16, 16), (128, 8)):
        if keys <= most:
            return rows
    return 4
