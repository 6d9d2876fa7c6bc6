"""What Apex's low-level modules share."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._core.checks import check_floating, refuse
from apex._core.declare import Operator
from apex._transformer.cross_entropy.op import check_labels
from apex._transformer.softmax.op import Scale, arguments, softmax


def check_rows(logits: Tensor, labels: Tensor) -> None:
    """Refuse what the operator would, by the names that Apex's cross entropy has for them."""
    check_floating("logits", logits, "rows", "classes")
    check_labels("labels", labels, logits.shape[:1], logits)


def without_autograd(operator: Operator, options: Any, *inputs: Any) -> Tensor:
    detached = [t.detach() if t is not None and t.requires_grad else t for t in inputs]
    result: Tensor = operator(options, *detached)
    return result


def softmax_backward(dy: Tensor, y: Tensor, scale: Scale, square: bool) -> Tensor:
    options, _, _, tensor = arguments(y, None, scale, square, square)
    options = softmax.checked(options, (y, None, tensor))
    if dy.shape != y.shape or dy.dtype != y.dtype or dy.device != y.device:
        refuse("dy", f"like y, {y.dtype} of shape {tuple(y.shape)} on {y.device}", dy)
    tensors = (dy.detach(), y.detach(), None if tensor is None else tensor.detach())
    dx: Tensor = softmax.backward(options, (y.dtype, None, None), tensors)[0]
    return dx


def batch_per_block(keys: int) -> int:
    """The rows of a block in Apex's kernels. Clients test divisibility by it; ours need none."""
    for most, rows in ((1, 256), (2, 128), (4, 64), (8, 32), (16, 16), (128, 8)):
        if keys <= most:
            return rows
    return 4
