"""The loss of each utterance, from [batch, frames, steps, classes] or packed [rows, classes]."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from apex._core.checks import check_floating, check_integers, refuse
from apex._core.declare import Operator
from apex._core.tensors import compute_type
from apex._transducer.loss import launch, reference
from apex._transducer.loss.reference import Options


def check(options: Options, x: Tensor, label: Tensor, *lengths: Any) -> Options:
    blank, frames, dtype, logits = options
    f_len, y_len, ends = lengths
    if ends is None:
        check_floating("x", x, "batch", "frames", "labels + 1", "classes")
        batch, frames, steps, _ = x.shape
        if frames == 0 or steps == 0:
            refuse("x", "at least one frame by one step", x)
    else:
        check_floating("a packed x", x, "rows", "classes")
        if label.dim() != 2 or (label.shape[0] == 0 and x.shape[0] > 0):
            refuse("label", "integers of shape [batch, labels]", label)
        if frames < 1:
            raise RuntimeError(f"max_f_len must be the greatest of f_len, got {frames}")
        batch, steps = label.shape[0], label.shape[1] + 1
        check_integers("batch_offset", ends, (batch,), x)
    check_integers("label", label, (batch, steps - 1), x)
    check_integers("f_len", f_len, (batch,), x)
    check_integers("y_len", y_len, (batch,), x)
    if not 0 <= blank < x.shape[-1]:
        raise RuntimeError(f"blank_idx must be between 0 and {x.shape[-1] - 1}, got {blank}")
    return Options(blank, frames, x.dtype if dtype is None else dtype, logits)


def shapes(options: Options, needs: Any, x: Tensor, label: Tensor, *lengths: Any) -> Any:
    cells = (label.shape[0], options.frames, label.shape[1] + 1)
    alpha, beta, log_sums = [x.new_empty(cells, dtype=compute_type(x.dtype)) for _ in range(3)]
    losses = x.new_empty(cells[0], dtype=options.dtype)
    return losses, alpha, beta, log_sums if options.logits else None


def examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    f_len, y_len, ends = torch.tensor([[3, 2], [0, 1], [3, 7]], device=sample.device)
    label = 1 + sample.integers(10, 2, 1)
    yield Options(0), sample(2, 3, 2, 11), label, f_len, y_len, None
    yield Options(11, 3), sample(7, 12), label.int(), f_len.int(), y_len.int(), ends


loss = Operator(
    "transducer_loss",
    Options,
    inputs="x label f_len y_len batch_offset",
    results="loss",
    constants="label f_len y_len batch_offset",
    check=check,
    reference=reference.reference,
    extras=reference.extras,
    forward=launch.Forward,
    backward=launch.Backward,
    shapes=shapes,
    examples=examples,
)
