"""Apex's operators `torch.ops.apex.fused_*_norm*_fwd` and `_bwd`.

Each decomposes into the operators of `operators.py`, and so has their autograd and their shapes.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from apex._core import compat
from apex._norm import direct, operators

# The name of each function, whether it is centered, and its parameters.
FUNCTIONS = {
    "fused_layer_norm_affine": (True, ["weight", "bias"]),
    "fused_layer_norm": (True, []),
    "fused_rms_norm_affine": (False, ["weight"]),
    "fused_rms_norm": (False, []),
}


def _pair(parameters: tuple[Tensor, ...]) -> tuple[Any, ...]:
    return (*parameters, None, None)[:2]


def _forward(centered: bool, count: int, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    weight, bias = _pair(args[:count])
    shape, eps, *flag = args[count:]  # A default is not passed on.
    settings = direct.forward_settings(x, weight, bias, shape, eps, centered, False, any(flag))
    return tuple(direct.unpacked(operators.forward(x, weight, bias, None, settings)))


def _backward(centered: bool, count: int, dy: Tensor, *args: Any) -> Any:
    mean = args[0] if centered else None
    rstd, saved, shape, *rest = args[int(centered) :]
    weight, bias = _pair(tuple(rest[:count]))
    eps, *flag = rest[count:]
    arguments = direct.backward_arguments(
        dy, mean, rstd, saved, weight, bias, shape, eps, centered, any(flag)
    )
    gradients = operators.present(operators.backward(*arguments))
    return tuple(gradients) if count else gradients[0]


def _define(name: str, arguments: str, results: int, run: Any) -> Any:
    returns = ", ".join(["Tensor"] * results)
    schema = f"({arguments}float eps, bool memory_efficient=False) -> ({returns})"
    torch.library.define(f"apex::{name}", schema)
    torch.library.impl(f"apex::{name}", "CompositeImplicitAutograd", run)
    return getattr(torch.ops.apex, name)


def _define_all() -> dict[str, Any]:
    defined = {}
    for name, (centered, names) in FUNCTIONS.items():
        count, parameters = len(names), "".join(f"Tensor {each}, " for each in names)
        shape = "SymInt[] normalized_shape, "
        statistics = "Tensor? mean, Tensor invvar" if centered else "Tensor invvar"
        defined[f"{name}_fwd"] = _define(
            f"{name}_fwd",
            f"Tensor input, {parameters}{shape}",
            2 + centered,
            functools.partial(_forward, centered, count),
        )
        defined[f"{name}_bwd"] = _define(
            f"{name}_bwd",
            f"Tensor grad_output, {statistics}, Tensor input_or_output, {shape}{parameters}",
            1 + count,
            functools.partial(_backward, centered, count),
        )
    return defined


OPERATORS = _define_all() if compat.HAS_CUSTOM_OP else {}
