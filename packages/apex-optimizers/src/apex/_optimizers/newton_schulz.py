"""Muon's iteration, which moves the singular values of a batch of matrices towards 1.

One step is X = P X, where P = a + b R + c R^2 and R = X X^T. The next R is then P R P, so several
steps can run on the small square matrices alone, and X is multiplied once, by the product of their
P. This is known as the Gram form.
"""

from __future__ import annotations

from typing import Iterator, Sequence

import torch
from torch import Tensor

# X and R are held times this, which keeps a large matrix's elements out of fp16's subnormals.
SCALE = 32.0


def orthogonalize(x: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """Overwrites the [batch, rows, cols] `x`, whose norms are at most `SCALE`, as scratch."""
    a, b, c = coefficients
    tall = x.shape[1] > x.shape[2]
    side, length = sorted(x.shape[1:])
    spare = torch.empty_like(x)
    # A step in the Gram form costs three products of side^3, and saves two of side^2 * length.
    for run in _runs(steps) if 2 * length > 3 * side else [1] * steps:
        wide = x.transpose(1, 2) if tall else x
        # On a CPU, older PyTorch keeps a NaN of a small matrix despite beta=0.
        gram = (x.new_empty if x.is_cuda else x.new_zeros)((len(x), side, side))
        gram.baddbmm_(wide, wide.transpose(1, 2), beta=0, alpha=1 / SCALE)
        total = None
        for left in reversed(range(run)):
            factor = torch.baddbmm(gram, gram, gram, beta=b / SCALE, alpha=c / SCALE**2)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            total = factor if total is None else torch.bmm(factor, total)
            if left:
                torch.bmm(torch.bmm(factor, gram), factor.transpose(1, 2), out=gram)
        assert total is not None
        operands = (x, total.transpose(1, 2)) if tall else (total, x)
        x, spare = torch.bmm(*operands, out=spare), x
    return x


def _runs(steps: int) -> Iterator[int]:
    """How many steps follow each fresh R.

    Rounding gives R small negative eigenvalues, which each step multiplies by a^2, about 12. They
    must be dropped before they matter, and soonest at the start, where R is least even.
    """
    first = min(steps, 2)
    for run in (first, *[3] * ((steps - first) // 3), (steps - first) % 3):
        if run:
            yield run
