"""The quick check behind `python -m apex`."""

from __future__ import annotations

import torch

from apex.fp16_utils import FP16_Optimizer


def run(device: torch.device) -> None:
    """Take one step through master weights, and skip one that overflows. Leaves amp itself off."""
    weight = torch.nn.Parameter(torch.ones(8, dtype=torch.float16, device=device))
    optimizer = FP16_Optimizer(
        torch.optim.SGD([weight], lr=1.0), dynamic_loss_scale=True, verbose=False
    )
    for slope in (0.25, float("inf")):
        optimizer.zero_grad()
        optimizer.backward(weight.float().sum() * slope)
        optimizer.step()
    torch.testing.assert_close(weight.detach(), torch.full_like(weight, 0.75), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.loss_scale, 2.0**15)
