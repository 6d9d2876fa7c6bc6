"""LayerNorm and RMSNorm of a DTensor: each rank normalizes the rows that it holds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core import compat
from apex._core.declare import Operator


def normalize_sharded(
    operator: Operator, options: Any, x: Any, weight: Any, bias: Any, residual: Any
) -> tuple[Any, ...]:
    """Rows that are split or partial are gathered first. Plain tensors count as replicated."""
    shape = operator.checked(options, (x, weight, bias, residual)).shape
    api = compat.dtensor_api()
    mesh, leading = x.device_mesh, x.dim() - len(shape)
    whole = [api.Replicate()] * mesh.ndim
    rows = [
        place if hasattr(place, "dim") and place.dim < leading else api.Replicate()
        for place in x.placements
    ]
    # Ranks that hold different rows each find a part of a parameter's gradient.
    summed = [place if place.is_replicate() else api.Partial() for place in rows]

    def local(tensor: Any, placements: list[Any], gradient: list[Any]) -> Tensor | None:
        if tensor is None:
            return None
        if not isinstance(tensor, api.DTensor):
            tensor = api.DTensor.from_local(tensor, mesh, whole, run_check=False)
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(mesh, placements)
        return _arrived(tensor.to_local(grad_placements=gradient))

    results = operator(
        options,
        local(x, rows, rows),
        local(weight, whole, summed),
        local(bias, whole, summed),
        local(residual, rows, rows),
    )
    stride = torch.empty(x.shape, device="meta").stride()
    return tuple(
        api.DTensor.from_local(output, mesh, rows, run_check=False, shape=x.shape, stride=stride)
        for output in results[: 1 if residual is None else 2]
    )


def _arrived(tensor: Tensor) -> Tensor:
    """A collective's result is a wrapper, which any operator but a view waits for and removes."""
    return tensor.clone() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor
