"""The tensors of an operator's examples, and the doctor's check that runs one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Sample:
    """Makes seeded random tensors. Their values are the same in every dtype and on every device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Normal values, rounded so that both 16-bit dtypes hold them."""
        values = scale * torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return values.half().bfloat16().to(self.device, self.dtype)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator).to(self.device)


def check_first_example(operator: Any, device: torch.device) -> None:
    """Compare results and gradients in fp32 on `device` with those in fp64 on the CPU."""
    outcomes = []
    for sample in (Sample(device, torch.float32), Sample(torch.device("cpu"), torch.float64)):
        options, *inputs = next(iter(operator.examples(sample)))
        leaves = [
            tensor.requires_grad_()
            for place, tensor in enumerate(inputs)
            if tensor is not None and not operator.is_constant(place)
        ]
        found = operator(options, *inputs)
        results = operator.differentiable((found,) if len(operator.results) == 1 else found)
        results = [result for result in results if result is not None]
        grads = [sample(*result.shape) for result in results]
        outcomes.append((*results, *torch.autograd.grad(results, leaves, grads)))
    for found, exact in zip(*outcomes):
        # TF32 products keep three digits.
        error = 1e-2 * exact.abs().max().item()
        torch.testing.assert_close(found.to(exact), exact, rtol=0, atol=error)
