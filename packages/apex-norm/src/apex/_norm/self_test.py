"""The quick check behind `python -m apex`."""

from __future__ import annotations

import torch
from torch.nn import functional

from apex.normalization import FusedLayerNorm


def run(device: torch.device) -> None:
    """Compare LayerNorm and its gradient with PyTorch's in fp64."""
    x, dy = torch.randn(2, 8, 768, generator=torch.Generator().manual_seed(0))
    ours, exact = x.to(device, copy=True).requires_grad_(), x.double().requires_grad_()
    y = FusedLayerNorm(768, device=device, dtype=torch.float32)(ours)
    expected = functional.layer_norm(exact, (768,))
    y.backward(dy.to(device))
    expected.backward(dy.double())
    for found, wanted in ((y, expected), (ours.grad, exact.grad)):
        torch.testing.assert_close(
            found, wanted, rtol=1e-4, atol=1e-4, check_device=False, check_dtype=False
        )
