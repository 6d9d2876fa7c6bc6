"""The quick check behind `python -m apex`."""

from __future__ import annotations

import torch

import fused_adam_cuda


def run(device: torch.device) -> None:
    """Adam's first step moves each weight by the rate."""
    p, m, v, g = (torch.full((8,), value, device=device) for value in (1.0, 0.0, 0.0, 4.0))
    fused_adam_cuda.adam(p, p, m, v, g, 0.25, 0.9, 0.999, 1e-8, 2.0, 1, 1, 1, 0.0)
    torch.testing.assert_close(p, torch.full_like(p, 0.75), rtol=0, atol=1e-4)
