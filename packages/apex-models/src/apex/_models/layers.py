"""Swaps a module whose `forward` has steps that our kernels can join, and keeps the rest."""

from __future__ import annotations

import ast
import contextlib
import functools
from typing import Any

from torch import nn

from apex._core.linears import is_linear, linear_of
from apex._core.swap import Swap, Unproven, class_forward
from apex._models import lora, masks, projections, residuals, rotary, source, windows
from apex._models.loss import has_head
from apex._models.norms import is_swapped_norm
from apex._models.others import public

_REWRITERS = (masks, projections, residuals, rotary, windows)
_HELPERS = {name: helper for part in _REWRITERS for name, helper in part.HELPERS.items()}


@functools.lru_cache(maxsize=None)
def _swap(
    forward: Any,
    norms: frozenset[str],
    biased: frozenset[str],
    linear: frozenset[str],
    window: bool,
) -> Swap | None:
    gains = []

    def edit(definition: ast.FunctionDef, namespace: dict[str, Any]) -> bool:
        if residuals.rewrite(definition, norms):
            gains.append("residual add")
        with contextlib.suppress(Unproven):  # Its kernel's family is not installed.
            if public(rotary.KERNEL) and rotary.rewrite(definition, namespace, norms):
                gains.append("rotary embedding")
        with contextlib.suppress(Unproven):
            if public(projections.KERNEL) and projections.rewrite_shared(definition, linear):
                gains.append("joint projections")
            if projections.rewrite(definition, biased):
                gains.append("bias gradients")
        if masks.rewrite(definition, namespace):
            gains.append("mask without a wait")
        if window and windows.rewrite(definition):
            gains.append("sliding window")
        return bool(gains)

    twin = source.rewritten(forward, edit, _HELPERS)
    return None if twin is None else Swap(", ".join(gains), twin, any_arguments=True)


def _trains_bias(layer: nn.Module) -> bool:
    linear = linear_of(layer)
    return linear is not None and linear.bias is not None and linear.bias.requires_grad


def choose(module: Any) -> Swap | None:
    children = {name: child for name, child in module.named_children() if class_forward(child)}
    forward = class_forward(module)
    # PyTorch's own layers choose among fast paths of their own.
    if not children or getattr(forward, "__module__", "").startswith("torch."):
        return None
    if has_head(module):
        return None  # A module holds one swap, and this one's is that of its loss.
    norms = frozenset(name for name, child in children.items() if is_swapped_norm(child))
    biased = frozenset(name for name, child in children.items() if _trains_bias(child))
    linear = frozenset(
        n for n, child in children.items() if lora.is_swapped(child) or is_linear(child)
    )
    return _swap(forward, norms, biased, linear, windows.has_window(module))
