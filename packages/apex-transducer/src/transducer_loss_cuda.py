"""Apex's low-level transducer loss, of log-probabilities, without autograd. `opt` has no effect."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.checks import check_like
from apex._core.tensors import compute_type
from apex._transducer.loss.op import loss

__all__ = ["backward", "forward"]


def forward(
    x: Tensor,
    label: Tensor,
    f_len: Tensor,
    y_len: Tensor,
    batch_offset: Tensor,
    max_f_len: int,
    blank_idx: int,
    opt: int,
    packed_input: bool,
) -> list[Tensor]:
    """[alpha, beta, the losses]."""
    inputs = (x, label, f_len, y_len, batch_offset if packed_input else None)
    options = loss.checked((int(blank_idx), int(max_f_len), None, False), inputs)
    losses, alpha, beta, _ = loss.forward(options, (None,) * 5, inputs)
    return [alpha, beta, losses]


def backward(
    x: Tensor,
    loss_grad: Tensor,
    alpha: Tensor,
    beta: Tensor,
    f_len: Tensor,
    y_len: Tensor,
    label: Tensor,
    batch_offset: Tensor,
    max_f_len: int,
    blank_idx: int,
    opt: int,
    fuse_softmax_backward: bool,
    packed_input: bool,
) -> Tensor:
    """The gradient of x, or with `fuse_softmax_backward` that of the logits behind it."""
    inputs = (x.detach(), label, f_len, y_len, batch_offset if packed_input else None)
    logits, wide = bool(fuse_softmax_backward), compute_type(x.dtype)
    options = loss.checked((int(blank_idx), int(max_f_len), wide, logits), inputs)
    shape = (label.shape[0], options.frames, label.shape[1] + 1)
    check_like("loss_grad", loss_grad, shape[:1], x)
    check_like("alpha", alpha, shape, x)
    check_like("beta", beta, shape, x)
    extras: list[Any] = [sums.detach().to(wide) for sums in (alpha, beta)]
    # Log-probabilities are logits whose log-sum-exp is zero.
    extras.append(torch.zeros_like(extras[0]) if logits else None)
    tensors = (loss_grad.detach().to(wide), *inputs, *extras)
    with torch.no_grad():
        dx: Tensor = loss.backward(options, (x.dtype, None, None, None, None), tensors)[0]
    return dx
