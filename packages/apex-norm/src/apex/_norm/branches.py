"""The public functions of a branch that joins the residual stream."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.draws import draw_seed
from apex._norm.branch.op import branch


def _is_trained(gate: Tensor | None) -> bool:
    return gate is not None and gate.requires_grad


def add_branch(
    input: Tensor,
    residual: Tensor,
    *,
    gate: Tensor | None = None,
    dropout: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`residual + gate * dropout(input)`, in `dtype` or else the wider dtype of the two terms.

    `gate` broadcasts to `input`, and has its last dimension. `dropout` is a probability, and
    applies whenever it is not 0: pass 0 to evaluate.
    """
    seed = draw_seed(dropout, input) if dropout <= 1 else None
    options = False, dropout, dtype, _is_trained(gate)
    total: Tensor = branch(options, input, residual, gate, None, None, seed)[0]
    return total


def adaptive_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    dropout: float = 0.0,
    eps: float = 1e-5,
    centered: bool = True,
    zero_centered_gamma: bool = False,
    dtype: torch.dtype | None = None,
    sum_dtype: torch.dtype | None = None,
) -> Any:
    """`normalize` over the last dimension, with a `weight` and a `bias` that broadcast to `input`.

    So each sample or token may have its own. Given a `residual`, it returns the norm of
    `add_branch(input, residual, gate=gate, dropout=dropout, dtype=sum_dtype)`, and that sum.
    """
    options = True, dropout, sum_dtype, _is_trained(gate), eps, centered, zero_centered_gamma, dtype
    seed = draw_seed(dropout, input) if dropout <= 1 else None
    results = branch(options, input, residual, gate, weight, bias, seed)
    return results[0] if residual is None else results
