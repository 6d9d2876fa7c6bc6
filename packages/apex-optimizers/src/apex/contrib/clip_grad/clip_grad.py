"""A fused `torch.nn.utils.clip_grad_norm_`."""

from __future__ import annotations

from typing import Iterable

import torch
from torch import Tensor

from apex._optimizers import rules, shards
from apex._optimizers.arguments import untraced
from apex._optimizers.controls import CLIP_EPS, Controls
from apex._optimizers.engine import Batch

__all__ = ["clip_grad_norm_"]


@untraced
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Multiply all gradients in place by min(1, max_norm / (T + 1e-6)), where T is their norm.

    Returns T as a plain 0-dim tensor on the first GPU among them: fp32, or fp64 if a gradient is.
    For DTensors it is the norm over all shards. Only `error_if_nonfinite` waits for the device.
    Norms other than L2, and complex gradients, are left to PyTorch's function. A parameter
    that is listed twice counts once.
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    params = list(dict(zip(map(id, listed), listed)).values())
    grads = shards.reduced_gradients(params)
    if not grads:
        return torch.tensor(0.0, device="cpu")
    if float(norm_type) != 2 or any(map(Tensor.is_complex, grads)):
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite)
    batch, limit = Batch([grads], ("grads",)), float(max_norm)
    batch.require_writable("u")
    norm = rules.total_norm(batch)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the gradients' norm is non-finite ({norm.item()}), so they cannot be clipped; "
            "pass error_if_nonfinite=False to scale them all the same"
        )
    rules.CLIP(batch, Controls(norm=norm, max_norm=limit, clip_eps=CLIP_EPS))
    return norm
