"""Skips for what some PyTorch versions lack."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"),
    reason="this PyTorch has no torch.jit.script or torch.jit.trace",
)
