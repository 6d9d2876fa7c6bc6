"""Scaled dot-product attention, and the masks that the adapters give it."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from apex._core.checks import refuse


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, p: float = 0.0) -> Tensor:
    """dropout(softmax(q kT / sqrt(d) + bias)) v, for [batch, heads, positions, d]."""
    if not 0 <= p <= 1:
        raise ValueError(f"the probability of dropout must be from 0 to 1, got {p}")
    if hasattr(functional, "scaled_dot_product_attention"):
        return functional.scaled_dot_product_attention(q, k, v, bias, p)
    scores = q / math.sqrt(q.shape[-1]) @ k.transpose(-1, -2)
    return functional.dropout((scores if bias is None else scores + bias).softmax(-1), p) @ v


def as_bias(mask: Tensor, additive: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What to add to the scores, and which rows are fully hidden.

    Those rows get a bias of 0, so that no NaN arises, and the caller zeroes their results. Shifting
    each row's largest bias to 0 changes no softmax, and keeps large ones from swamping the scores.
    """
    if not additive:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(mask != 0, -math.inf)
    elif not mask.is_signed():
        refuse("an additive mask", "of a signed dtype, with negative numbers for hidden keys", mask)
    elif not mask.is_floating_point():
        mask = mask.float()
    largest = mask.detach().amax(-1, keepdim=True)
    hidden = largest == -math.inf
    return (mask - largest).masked_fill(hidden, 0).to(dtype), hidden
