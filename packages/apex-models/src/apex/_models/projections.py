"""Runs the linear layers that a module calls on our kernels, where that is faster.

A trained bias gets its gradient from our kernel. Three layers that share their input, as q, k and v
do, become one autograd node. Each call takes its result only if it still has the same module and
the same, unchanged tensor.
"""

from __future__ import annotations

import ast
from typing import Any, Container, NamedTuple

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._core.compat.tensors import version_of
from apex._core.linears import linear_of
from apex._core.swap import is_plain
from apex._models import lora, source
from apex._models.others import public

KERNEL = "apex.fused_dense:fused_dense_function"
# Our node costs 45 us more host time than PyTorch's, which only a large output pays for.
LEAST_OUTPUT = 2**22
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension)


def project(layer: nn.Module, x: Any) -> Any:
    linear = linear_of(layer) if torch.is_grad_enabled() and is_plain(x) else None
    if linear is None or linear.bias is None or not linear.bias.requires_grad:
        return layer(x)
    if x.shape[:-1].numel() * len(linear.bias) < LEAST_OUTPUT:
        return layer(x)
    return public(KERNEL)(x, linear.weight, linear.bias, transposed=linear.transposed)


class Shared(NamedTuple):
    """The results of some layers for `x`, as that was at `version`."""

    x: Tensor
    version: int
    results: dict[nn.Module, Tensor]  # Those that no call has taken yet.


def share(x: Any, *layers: nn.Module) -> Shared | None:
    if not (torch.is_grad_enabled() and is_plain(x)) or x.is_inference():
        return None
    cast, found, trained = modes.autocast_dtype(x), [], False
    for layer in layers:
        linear = linear_of(layer)
        if linear is not None and not linear.transposed:
            found.append(linear[:2])
            trained = trained or linear.weight.requires_grad
        else:
            adapted = lora.parameters(layer, x.dtype, cast)
            if adapted is None:
                return None
            found.append(adapted)
            trained = trained or adapted[0].requires_grad or adapted[2].requires_grad
    if not trained:  # PyTorch's layers then do not keep x for backward.
        return None
    results = public("apex.fused_dense:fused_projections")(x, found)
    return Shared(x, version_of(x), dict(zip(layers, results)))


def take(layer: nn.Module, x: Any, shared: Shared | None) -> Any:
    if shared and shared.x is x and shared.version == version_of(x) and layer in shared.results:
        return shared.results.pop(layer)
    return project(layer, x)


def _only_call(statement: Any, layers: Container[str]) -> tuple[ast.Call, str, str] | None:
    """The call of one of `layers` on a name, which an assignment always makes, and both names."""
    parts = list(ast.walk(statement)) if isinstance(statement, ast.Assign) else []
    if any(isinstance(part, _CONDITIONAL) for part in parts):
        return None
    calls: list[Any] = [
        (part, found["LAYER"], found["X"].id)
        for part in parts
        for found in [source.match("self.LAYER(X)", part)]
        if found and found["LAYER"] in layers and isinstance(found["X"], ast.Name)
    ]
    return calls[0] if len(calls) == 1 else None


def rewrite_shared(definition: ast.FunctionDef, layers: Container[str]) -> bool:
    """`layers` are the names of the module's linear layers, with or without adapters."""
    changed = False
    for block in source.blocks(definition):
        for place in reversed(range(len(block) - 2)):
            statements = block[place : place + 3]
            found = [call for call in (_only_call(s, layers) for s in statements) if call]
            names, inputs = [name for _, name, _ in found], {x for _, _, x in found}
            if len(set(names)) != 3 or len(inputs) != 1:
                continue
            holes = {"X": inputs.pop(), "SHARED": f"_apex_shared_{statements[0].lineno}"}
            rebound = [target for statement in statements[:2] for target in statement.targets]
            if any(source.mentions(target, ast.Name(holes["X"])) for target in rebound):
                continue
            for statement, (call, name, _) in zip(statements, found):
                taken = source.fill("_apex_take(self.LAYER, X, SHARED)", call, LAYER=name, **holes)
                source.replace(statement, call, taken)
            template = "SHARED = _apex_share(X, self.Q, self.K, self.V)"
            block.insert(
                place, source.fill(template, statements[0], **dict(zip("QKV", names)), **holes)
            )
            changed = True
    return changed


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


HELPERS = {"_apex_project": project, "_apex_share": share, "_apex_take": take}
