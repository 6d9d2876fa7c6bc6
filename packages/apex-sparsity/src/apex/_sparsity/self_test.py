"""The check that `python -m apex` runs on this family."""

from __future__ import annotations

import torch

from apex.contrib.sparsity import create_mask


def run(device: torch.device) -> None:
    """Raise unless a mask keeps the two largest of every four weights."""
    weight = torch.arange(128.0, device=device).view(8, 16)
    torch.testing.assert_close(create_mask(weight), (weight % 4 >= 2).float())
