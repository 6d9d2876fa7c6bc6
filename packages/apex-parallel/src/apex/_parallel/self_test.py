"""The quick check behind `python -m apex`."""

from __future__ import annotations

import torch

from apex.parallel import SyncBatchNorm


def run(device: torch.device) -> None:
    """Compare SyncBatchNorm in one process with its formula. Opens no connection."""
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
    y = SyncBatchNorm(8, fuse_relu=True).to(device)(x.to(device))
    expected = ((x - x.mean(0)) / (x.var(0, unbiased=False) + 1e-5).sqrt()).relu()
    torch.testing.assert_close(y.detach().cpu(), expected, rtol=1e-4, atol=1e-4)
