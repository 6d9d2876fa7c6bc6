"""Moves a residual add into the norm that follows it in the same layer.

`h = a + b` comes to compute the norm of its sum too, and the later `self.norm(h)` takes that result
if it still has the same module and the same, unchanged tensor. So no rewriting can change a value.
"""

from __future__ import annotations

import ast
from typing import Any, Container, NamedTuple

from torch import Tensor, nn

from apex._core.compat.tensors import version_of
from apex._core.swap import is_plain
from apex._models import source
from apex._models.norms import norm_of
from apex._models.others import public


class Ready(NamedTuple):
    """The result of `module` for `total`, as that was at `version`."""

    module: nn.Module
    total: Tensor
    version: int
    result: Tensor


def add(module: nn.Module, a: Any, b: Any) -> tuple[Any, Ready | None]:
    if is_plain(a) and is_plain(b) and a.shape == b.shape and a.device == b.device:
        wider = b if b.element_size() > a.element_size() else a
        alike = a.dtype is b.dtype or (wider.element_size() == 4 and wider.is_floating_point())
        # An inference tensor does not count its versions.
        norm = norm_of(module, wider) if alike and not b.is_inference() else None
        if norm is not None and a.is_floating_point() and b.is_floating_point():
            weight, bias, shape, eps, centered, zero_centered, dtype = norm
            normalize = public("apex.normalization:normalize")
            y, total = normalize(a, weight, bias, b, eps, centered, zero_centered, dtype, shape)
            return total, None if total.is_inference() else Ready(
                module, total, version_of(total), y
            )
    return a + b, None


def normalize(module: nn.Module, x: Any, ready: Ready | None) -> Any:
    if ready and ready.module is module and ready.total is x and ready.version == version_of(x):
        return ready.result
    return module(x)


def rewrite(definition: ast.FunctionDef, norms: Container[str]) -> bool:
    """`norms` are the names of the layer's swapped norms."""
    changed = False
    for block in source.blocks(definition):
        for place, statement in enumerate(block):
            for call in list(ast.walk(statement)):
                found = source.match("self.NORM(A + B)", call)
                if found and found["NORM"] in norms:
                    template = "_apex_norm(self.NORM, *_apex_add(self.NORM, A, B))"
                    source.replace(statement, call, source.fill(template, call, **found))
                    changed = True
            found = source.match("H = A + B", statement)
            if found and isinstance(found["H"], ast.Name):
                changed |= _join(block, place, found, norms)
    return changed


def _join(block: list[Any], place: int, found: source.Holes, norms: Container[str]) -> bool:
    """Join the sum in `block[place]` with a norm in the next statement that computes with it."""
    for statement in block[place + 1 :]:
        alias = source.match("R = H", statement)
        if alias and all(isinstance(side, ast.Name) for side in alias.values()):
            continue
        # The kernel saves the sum for backward, so a branch in between must not write to it.
        if isinstance(statement, ast.If) and not any(map(_may_write, ast.walk(statement))):
            continue
        for call in ast.walk(statement) if isinstance(statement, (ast.Assign, ast.Return)) else ():
            used = source.match("self.NORM(H)", call, H=found["H"])
            if used and used["NORM"] in norms:
                holes = {**found, **used, "READY": f"_apex_ready_{block[place].lineno}"}
                template = "H, READY = _apex_add(self.NORM, A, B)"
                block[place] = source.fill(template, block[place], **holes)
                taken = source.fill("_apex_norm(self.NORM, H, READY)", call, **holes)
                source.replace(statement, call, taken)
                return True
        break
    return False


def _may_write(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Store)
    in_place_method = isinstance(node, ast.Attribute) and node.attr.endswith("_")
    return in_place_method or isinstance(node, ast.AugAssign)


HELPERS = {"_apex_add": add, "_apex_norm": normalize}
