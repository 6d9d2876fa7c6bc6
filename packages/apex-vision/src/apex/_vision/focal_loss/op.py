"""Sigmoid focal loss of [..., columns] logits, summed and divided by the number of positives."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from apex._core.checks import check_integers, refuse
from apex._core.declare import Operator
from apex._core.ranges import in_range
from apex._core.tensors import compute_type
from apex._vision.focal_loss import launch

IGNORED = -2


class Options(NamedTuple):
    classes: int  # The columns after these are padding.
    alpha: float
    gamma: float
    smoothing: float = 0.0


def check_number(name: str, number: Tensor, x: Tensor) -> None:
    if not isinstance(number, Tensor):
        raise RuntimeError(f"{name} must be a tensor of one number on {x.device}, got {number!r}")
    if number.numel() != 1 or number.device != x.device or number.dtype.is_complex:
        refuse(name, f"one number on {x.device}", number)


def check(options: Options, x: Tensor, labels: Tensor, positives: Tensor) -> Options:
    if x.dim() == 0 or not x.is_floating_point():
        refuse("cls_output", "floating-point logits of shape [..., classes]", x)
    check_integers("cls_targets_at_level", labels, x.shape[:-1], x)
    check_number("num_positive_sum", positives, x)
    if not 1 <= options.classes <= x.shape[-1]:
        raise RuntimeError(
            f"num_real_classes must be between 1 and {x.shape[-1]}, got {options.classes}"
        )
    if not 0 <= options.smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0 and 1, got {options.smoothing}")
    return options


def divisor(positives: Tensor, dtype: torch.dtype) -> Tensor:
    """A batch without positives is divided by 1, so that its loss is finite."""
    positives = positives.to(dtype).reshape(())
    return positives.masked_fill(positives == 0, 1)


def reference(options: Options, x: Tensor, labels: Tensor, positives: Tensor) -> Tensor:
    classes, alpha, gamma, smoothing = options
    labels = labels.long().masked_fill(labels.long() < IGNORED, -1)
    labels = in_range("cls_targets_at_level", labels, IGNORED, classes - 1)[..., None]
    x = x[..., :classes].to(compute_type(x.dtype))
    positive, ignored = labels == torch.arange(classes, device=x.device), labels == IGNORED
    z = torch.where(positive, -x, x).masked_fill(ignored, 0)
    terms = (gamma * logsigmoid(z)).exp() * (-logsigmoid(-z) - smoothing / 2 * z)
    terms = torch.where(positive, alpha * terms, (1 - alpha) * terms).masked_fill(ignored, 0)
    return terms.sum() / divisor(positives, x.dtype)


def examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    positives = 1 + sample(1).abs()
    yield Options(16, 0.25, 2.0), sample(9, 16), sample.integers(18, 9) - 2, positives
    labels = sample.integers(5, 2, 5).int() - 2
    yield Options(3, 0.4, 1.5, 0.1), sample(2, 5, 5), labels, positives[0]


focal_loss = Operator(
    "focal_loss",
    Options,
    inputs="cls_output cls_targets_at_level num_positive_sum",
    results="loss",
    constants="cls_targets_at_level num_positive_sum",
    check=check,
    reference=reference,
    forward=launch.Forward,
    backward=launch.Backward,
    examples=examples,
)
