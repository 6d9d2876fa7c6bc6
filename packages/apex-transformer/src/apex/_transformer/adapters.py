"""What Apex's low-level modules share, and the names in `torch.ops.apex`.

Importing this module registers those names.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._core.checks import check_floating, refuse
from apex._core.custom_operators import define_adapter
from apex._core.declare import Operator
from apex._transformer.cross_entropy.op import check_labels, cross_entropy
from apex._transformer.linear_cross_entropy.launch import sweep
from apex._transformer.linear_cross_entropy.op import linear_cross_entropy
from apex._transformer.rotary.op import rotary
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


def _forward(operator: Operator, options: tuple[Any, ...], inputs: tuple[Any, ...]) -> Any:
    needs = (operator.needs(inputs[:1])[0], *[None] * (len(inputs) - 1))
    return operator.custom.forward(operator.Options(*options), needs, inputs)


def _backward(operator: Operator, options: tuple[Any, ...], like: Tensor, *tensors: Any) -> Any:
    return operator.backward(operator.Options(*options), (like.dtype, None, None), tensors)[0]


def _cross_entropy(*args: Any) -> tuple[Tensor, ...]:
    options = cross_entropy.checked(args[3:], args[:3])
    losses, statistics, shares = _forward(cross_entropy, options, args[:3])
    return losses, shares, statistics


def _cross_entropy_backward(*args: Any) -> Any:
    options = cross_entropy.checked(args[5:], args[:3])
    return _backward(cross_entropy, options, args[0], args[4], *args[:4], None)


def _linear_cross_entropy(*args: Any) -> list[Tensor]:
    options = linear_cross_entropy.Options(args[7], args[8], "none", *args[9:])
    out, *gradients = sweep(
        options, args[6], *[t if t is None else t.detach() for t in (args[5], *args[:5])]
    )
    return [out[0], out[1], *[gradient for gradient in gradients if gradient is not None]]


_TARGETS = "Tensor labels, Tensor? weights"
_SMOOTHING = "int ignore_index, float smoothing"
_SCALE = "float scale, Tensor? scale_tensor, bool causal) -> Tensor"
define_adapter(
    "cross_entropy",
    f"(Tensor logits, {_TARGETS}, {_SMOOTHING}) -> (Tensor, Tensor, Tensor)",
    _cross_entropy,
)
define_adapter(
    "cross_entropy_backward",
    f"(Tensor logits, {_TARGETS}, Tensor statistics, Tensor dlosses, {_SMOOTHING}) -> Tensor",
    _cross_entropy_backward,
)
define_adapter(
    "linear_cross_entropy",
    f"(Tensor x, Tensor weight, Tensor? bias, {_TARGETS}, Tensor? dlosses, bool[] wanted,"
    f" {_SMOOTHING}, ScalarType dtype, ScalarType accumulator, SymInt chunk_size) -> Tensor[]",
    _linear_cross_entropy,
)
define_adapter(
    "softmax",
    f"(Tensor x, Tensor? mask, {_SCALE}",
    lambda x, mask, scale, tensor, causal: _forward(softmax, (scale, causal), (x, mask, tensor))[0],
)
define_adapter(
    "softmax_backward",
    f"(Tensor dy, Tensor y, {_SCALE}",
    lambda dy, y, scale, tensor, causal: _backward(softmax, (scale, causal), y, dy, y, tensor),
)
define_adapter(
    "rotary",
    "(Tensor x, Tensor cos, Tensor? sin, Tensor? inner_cos, Tensor? inner_sin, Tensor? starts,"
    " bool transpose, bool inner_major) -> Tensor",
    lambda *args: _forward(rotary, ("general", *args[6:]), args[:6])[0],
)
