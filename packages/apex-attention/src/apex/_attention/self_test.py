"""The check that `python -m apex` runs on this family."""

from __future__ import annotations

import torch

from apex.contrib.openfold_triton.fused_adam_swa import FusedAdamSWA


def run(device: torch.device) -> None:
    """Raise unless Adam's first step moves each weight by the learning rate."""
    start = torch.linspace(-1, 1, 10_000, device=device)
    weight, copy, average = start.clone(), start.bfloat16(), start.clone()
    copy.grad = torch.ones_like(copy)
    FusedAdamSWA([weight], [copy], [average], 0.9, lr=0.5).step()
    torch.testing.assert_close(average, start - 0.5)
