"""The quick check behind `python -m apex`."""

from __future__ import annotations

import torch
from torch.nn.functional import gelu, linear

from apex.fused_dense import fused_dense_gelu_dense_function


def run(device: torch.device) -> None:
    """Compare the GELU pair and its gradients with PyTorch's in fp64. The bound allows TF32."""
    generator = torch.Generator().manual_seed(0)
    shapes = ((8, 32), (64, 32), (64,), (16, 64), (16,))
    values = [torch.randn(shape, generator=generator) / 4 for shape in shapes]
    ours = [value.to(device, copy=True).requires_grad_() for value in values]
    x, weight1, bias1, weight2, bias2 = exact = [v.double().requires_grad_() for v in values]
    y = fused_dense_gelu_dense_function(*ours)
    expected = linear(gelu(linear(x, weight1, bias1), approximate="tanh"), weight2, bias2)
    torch.testing.assert_close(
        (y, *torch.autograd.grad(y.sum(), ours)),
        (expected, *torch.autograd.grad(expected.sum(), exact)),
        rtol=1e-2,
        atol=1e-2,
        check_device=False,
        check_dtype=False,
    )
