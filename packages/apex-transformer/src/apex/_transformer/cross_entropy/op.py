"""Cross entropy of [rows, classes] logits: the one operator behind every public name."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core.checks import check_like, refuse
from apex._core.declare import Operator
from apex._core.ranges import in_range
from apex._core.tensors import compute_type
from apex._transformer.cross_entropy import launch

_NARROW = (torch.int32, torch.int16, torch.int8, torch.uint8)
_INTEGERS = (torch.int64, *_NARROW)


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    reduction: str = "none"
    dtype: torch.dtype | None = None  # Of the loss. By default it is that of the arithmetic.


def check_options(smoothing: float, reduction: str) -> None:
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"label smoothing must be between 0 and 1, got {smoothing}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def check_labels(name: str, labels: Tensor, shape: Sequence[int], x: Tensor) -> None:
    if labels.dtype not in _INTEGERS or labels.shape != shape or labels.device != x.device:
        refuse(name, f"integer class indices of shape {tuple(shape)} on {x.device}", labels)


def widened(labels: Tensor) -> Tensor:
    """Narrow labels as an int64 copy, so that the caller may refill them before backward."""
    return labels.long() if labels.dtype in _NARROW else labels


def check(options: Options, input: Tensor, target: Tensor, weight: Tensor | None) -> Options:
    ignore_index, smoothing, reduction, dtype = options
    if input.dim() != 2 or not input.is_floating_point() or input.shape[1] == 0:
        refuse("input", "floating-point logits of shape [rows, classes], with a class", input)
    if dtype is not None and not dtype.is_floating_point:
        raise RuntimeError(f"dtype must be a floating-point dtype or None, got {dtype}")
    check_options(smoothing, reduction)
    check_labels("target", target, input.shape[:1], input)
    if weight is not None:
        check_like("weight", weight, input.shape[1:], input)
    dtype = compute_type(input.dtype) if dtype is None else dtype
    return Options(ignore_index, smoothing, reduction, dtype)


def parts(
    logits: Tensor, labels: Tensor, weights: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Each row's wide logits, class, whether it is ignored, weight and share."""
    x, labels = logits.to(compute_type(logits.dtype)).contiguous(), labels.long().contiguous()
    classes = labels.clamp(0, x.shape[1] - 1)
    ignored = labels == ignore_index
    weight = x.new_ones(labels.shape) if weights is None else weights.to(x.dtype)[classes]
    shares = weight.masked_fill(ignored, 0)
    return x.masked_fill(ignored[:, None], 0), classes[:, None], ignored, weight, shares


def reference(options: Options, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    last = logits.shape[1] - 1
    labels = in_range("a label that is not ignored", labels, 0, last, exempt=options.ignore_index)
    x, classes, ignored, weight, shares = parts(logits, labels, weights, options.ignore_index)
    surprises = -x.log_softmax(1)
    losses = (1 - options.smoothing) * weight * surprises.gather(1, classes)[:, 0]
    if options.smoothing:
        spread = surprises if weights is None else surprises * weights.to(x.dtype)
        losses = losses + options.smoothing * spread.mean(1)
    loss = launch.reduce(losses.masked_fill(ignored, 0), shares, options.reduction)[0]
    return loss.to(options.dtype or loss.dtype)


def extras(options: Options, needs: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp as two terms, and the shares as `launch.reduce` returns them."""
    x, _, _, _, shares = parts(inputs[0], inputs[1], inputs[2], options.ignore_index)
    maximum = x.amax(1, keepdim=True)
    statistics = torch.cat((maximum, (x - maximum).logsumexp(1, keepdim=True)), 1)
    return statistics, shares.sum() if options.reduction == "mean" else shares


def examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    yield Options(-100, 0.0, "mean"), sample(3, 8209), sample.integers(8209, 3), None
    yield Options(2, 0.1), sample(9, 5), sample.integers(5, 9).int(), sample(5).abs()


cross_entropy = Operator(
    "cross_entropy",
    Options,
    inputs="input target weight",
    results="loss",
    constants="target weight",
    check=check,
    reference=reference,
    extras=extras,
    forward=launch.Forward,
    backward=launch.Backward,
    examples=examples,
)
