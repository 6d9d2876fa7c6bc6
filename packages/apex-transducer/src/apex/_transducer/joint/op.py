"""The joint of [batch, frames, width] and [batch, steps, width], padded or packed."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from apex._core.checks import check_floating, check_integers, refuse
from apex._core.declare import Operator
from apex._transducer.joint import launch, reference
from apex._transducer.joint.reference import Options


def check_lengths(batch: int, x: Tensor, f_len: Tensor, g_len: Tensor, ends: Tensor | None) -> None:
    check_integers("f_len", f_len, (batch,), x)
    check_integers("g_len", g_len, (batch,), x)
    if ends is not None:
        check_integers("batch_offset", ends, (batch,), x)


def check(options: Options, f: Tensor, g: Tensor, *rest: Any) -> Options:
    relu, dropout, rows = options.relu, options.dropout, options.rows
    check_floating("f", f, "batch", "frames", "width")
    batch, frames, width = f.shape
    alike = g.dim() == 3 and g.dtype == f.dtype and g.device == f.device
    if not alike or g.shape[0] != batch or g.shape[2] != width:
        refuse("g", f"{f.dtype} of shape [{batch}, steps, {width}] on {f.device}", g)
    check_lengths(batch, f, *rest[:3])
    if not 0 <= dropout <= 1:
        raise RuntimeError(f"dropout_prob must be between 0 and 1, got {dropout}")
    if rows < 0 or (rows > 0 and batch * frames * g.shape[1] == 0):
        raise RuntimeError(f"packed_batch must be the sum of f_len * g_len, got {rows}")
    scale = 1 / (1 - dropout) if dropout < 1 else 0.0
    return Options(relu, dropout, rows, frames, g.shape[1], scale)


def run_with_mask(options: Any, inputs: tuple[Any, ...]) -> list[Tensor]:
    """The result and its uint8 mask, outside autograd. Without ReLU or dropout, all cells stay."""
    f, needs = inputs[0], (inputs[0].dtype, None, None, None, None, None)
    options = joint.checked(options, inputs)
    h, kept = joint.forward(options, needs, inputs)
    if kept is None:
        return [h, torch.ones_like(h, dtype=torch.uint8)]
    return [h, reference.unpack_mask(kept, f.shape[2]).to(torch.uint8)]


def examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    f_len, g_len, ends = torch.tensor([[3, 2], [2, 4], [6, 14]], device=sample.device)
    yield Options(), sample(2, 3, 8), sample(2, 4, 8), f_len, g_len, None, None
    seed = sample.integers(2**32, 2)
    yield Options(True, 0.25, 14), sample(2, 3, 6), sample(2, 4, 6), f_len, g_len, ends, seed


joint = Operator(
    "transducer_joint",
    Options,
    inputs="f g f_len g_len batch_offset seed",
    results="h",
    constants="f_len g_len batch_offset seed",
    check=check,
    reference=reference.reference,
    extras=reference.extras,
    forward=launch.Forward,
    backward=launch.Backward,
    saves=lambda options, inputs, outputs: (*inputs[2:5], outputs[1]),
    reference_backward=reference.backward,
    examples=examples,
)
