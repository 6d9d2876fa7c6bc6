"""Gives the linear layers that a module calls our kernel for their bias gradients."""

from __future__ import annotations

import ast
from typing import Any, Container

import torch
from torch import nn

from apex._core.linears import linear_of
from apex._core.swap import is_plain
from apex._models import source
from apex._models.others import public

KERNEL = "apex.fused_dense:fused_dense_function"
# Our node costs 45 us more host time than PyTorch's, which only a large output pays for.
LEAST_OUTPUT = 2**22


def project(layer: nn.Module, x: Any) -> Any:
    linear = linear_of(layer) if torch.is_grad_enabled() and is_plain(x) else None
    if linear is None or linear.bias is None or not linear.bias.requires_grad:
        return layer(x)
    if x.shape[:-1].numel() * len(linear.bias) < LEAST_OUTPUT:
        return layer(x)
    return public(KERNEL)(x, linear.weight, linear.bias, transposed=linear.transposed)


def rewrite(definition: ast.FunctionDef, biased: Container[str]) -> bool:
    """`biased` are the names of the module's linear layers that train a bias."""
    changed = False
    for call in list(ast.walk(definition)):
        found = source.match("self.LAYER(X)", call)
        if found and found["LAYER"] in biased and not isinstance(found["X"], ast.Starred):
            assert isinstance(call, ast.Call)
            call.func, call.args = source.fill("_apex_project", call), [call.func, *call.args]
            changed = True
    return changed


HELPERS = {"_apex_project": project}
