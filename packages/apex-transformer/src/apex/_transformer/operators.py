"""How this family's launchers meet torch.compile and autograd."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex._core import compat, operators
from apex._core.dispatch import Operation


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register and return `torch.ops.apex.<name>`, or None where PyTorch is too old for it."""
    if not compat.HAS_CUSTOM_OP:
        return None
    operators.define(name, schema, run, fake)
    return getattr(torch.ops.apex, name).default


def operation(
    name: str,
    schema: str,
    kernel: Callable[..., Any],
    fallback: Callable[..., Any],
    fake: Callable[..., Any],
) -> Operation[Any]:
    """An `Operation` that a compiled graph calls back through its custom operator."""

    def run(*args: Any) -> Any:
        return joined(*args)

    joined = Operation(name, kernel, fallback, define(name, schema, run, fake))
    return joined


def wants_standard_operators() -> bool:
    """Whether export, tracing or torch.func is watching, which need differentiable PyTorch."""
    if compat.is_compiling():
        return compat.is_exporting()
    return torch.jit.is_tracing() or compat.in_function_transform()


def needs_function(tensor: Tensor) -> bool:
    """Whether the gradient of `tensor` is to come from our autograd Function."""
    return tensor.requires_grad and torch.is_grad_enabled() and not wants_standard_operators()
