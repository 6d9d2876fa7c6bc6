"""The functions of `amp_C` that scale tensors and take their norms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._optimizers import rules
from apex._optimizers.arguments import batch_of, choice, first, scalar, untraced
from apex._optimizers.controls import Controls
from apex._optimizers.engine import Batch, Rule
from apex._optimizers.layout import Lists


@untraced
def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: Any) -> None:
    """For lists [in, out]: out = in * scale. Sets the flag if `in` is not finite.

    An overflow that only scaling or narrowing makes does not set it.
    """
    batch = batch_of(noop_flag, tensor_lists, "in, out")
    rules.SCALE(batch, Controls(scale=scalar("scale", scale), flag=first(noop_flag)))


@untraced
def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, a: float, b: float, arg_to_check: int
) -> None:
    """For lists [x, y, out]: out = a * x + b * y.

    Sets the flag if x (`arg_to_check` 0), y (1) or either (-1) is not finite.
    """
    batch = batch_of(noop_flag, tensor_lists, "x, y, out")
    checked = choice("arg_to_check", arg_to_check, -1, 0, 1)
    controls = Controls(flag=first(noop_flag))
    rules.AXPBY(batch, controls, float(a), float(b), checked != 1, checked != 0)


@untraced
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """For lists [x]: the L2 norm of all tensors, shaped [1], and of each if `per_tensor`.

    Sets the flag if a tensor's sum of squares is not finite.
    """
    batch = batch_of(noop_flag, tensor_lists, "x")
    return _norms(rules.L2_NORMS, batch, noop_flag, 1.0, per_tensor)


def multi_tensor_l2norm_mp(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The same as `multi_tensor_l2norm`."""
    return multi_tensor_l2norm(chunk_size, noop_flag, tensor_lists, per_tensor)


@untraced
def multi_tensor_unscale_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    inv_scale: Tensor,
    per_tensor: bool | None = False,
) -> tuple[Tensor, Tensor]:
    """`multi_tensor_l2norm` of x * inv_scale. Leaves x as it is."""
    batch = batch_of(noop_flag, tensor_lists, "x")
    return _norms(rules.L2_NORMS, batch, noop_flag, scalar("inv_scale", inv_scale), per_tensor)


@untraced
def multi_tensor_l2norm_scale(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    scale: Any,
    per_tensor: bool | None = False,
) -> tuple[Tensor, Tensor]:
    """For lists [in, out]: out = in * scale. Returns `multi_tensor_l2norm` of `in`."""
    batch = batch_of(noop_flag, tensor_lists, "in, out")
    return _norms(rules.SCALE_WITH_NORMS, batch, noop_flag, scalar("scale", scale), per_tensor)


def _norms(
    rule: Rule, batch: Batch, flag: Tensor, scale: Any, per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    if not len(batch):
        return flag.new_zeros(1, dtype=torch.float32), flag.new_zeros(0, dtype=torch.float32)
    norms = rule.norms(batch, Controls(scale=scale, flag=first(flag)))
    return torch.linalg.vector_norm(norms, dim=1), norms[0] if per_tensor else norms.new_empty(0)
