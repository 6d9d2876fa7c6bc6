"""The check that `python -m apex` runs on this family."""

from __future__ import annotations

import torch

from apex.optimizers import FusedAdam


def run(device: torch.device) -> None:
    """Take clipped AdamW steps, and raise unless they match PyTorch's."""
    start = torch.linspace(-1, 1, 10_000, device=device)
    ours, theirs = start.clone(), start.clone()
    optimizers = (
        FusedAdam([ours], lr=0.01, weight_decay=0.1, max_grad_norm=1.0),
        torch.optim.AdamW([theirs], lr=0.01, weight_decay=0.1),
    )
    for step in range(1, 3):
        ours.grad, theirs.grad = (start * step).cos(), (start * step).cos()
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
