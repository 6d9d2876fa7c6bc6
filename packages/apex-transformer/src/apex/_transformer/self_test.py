"""The quick check behind `python -m apex`."""

from __future__ import annotations

import torch
from torch.nn import functional

from apex.contrib.xentropy import FusedCrossEntropyLoss


def run(device: torch.device) -> None:
    """Compare cross entropy and its gradient with PyTorch's in fp64."""
    logits = torch.randn(4, 50257, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([0, 50256, -100, 1234])
    ours, exact = logits.to(device, copy=True).requires_grad_(), logits.double().requires_grad_()
    loss = FusedCrossEntropyLoss()(ours, labels.to(device))
    expected = functional.cross_entropy(exact, labels)
    loss.backward()
    expected.backward()
    for found, wanted in ((loss, expected), (ours.grad, exact.grad)):
        torch.testing.assert_close(
            found, wanted, rtol=1e-4, atol=1e-9, check_device=False, check_dtype=False
        )
