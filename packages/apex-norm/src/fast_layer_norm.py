"""The low-level functions of Apex's `FastLayerNorm`: no autograd and no autocast."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._norm import adapters as _adapters

__all__ = ["ln_bwd", "ln_fwd"]


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> list[Tensor]:
    """Return y in gamma's dtype, and each row's mean and inverse standard deviation."""
    options = _adapters.options_of(gamma.shape, epsilon, centered=True, mixed=True)
    return _adapters.forward(options, x, gamma, beta)


def ln_bwd(
    dy: Tensor,
    saved: Tensor,
    mu: Tensor | None,
    rsigma: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Return dx, dgamma and dbeta, then the last two unrounded, as one row of partial sums each.

    `saved` is the input; or the output if `memory_efficient`, which needs `beta` and not `mu`.
    """
    if memory_efficient and beta is None:
        raise RuntimeError("memory_efficient needs beta to recover the input, got None")
    wide = torch.promote_types(gamma.dtype, torch.float32)
    options = _adapters.options_of(gamma.shape, 0.0, memory_efficient, centered=True)
    dx, dgamma, dbeta = _adapters.backward(
        options, dy, mu, rsigma, saved, gamma, beta, (wide, wide)
    )
    rounded = [gradient.to(gamma.dtype, copy=True) for gradient in (dgamma, dbeta)]
    return [dx, *rounded, dgamma.view(1, -1), dbeta.view(1, -1)]
