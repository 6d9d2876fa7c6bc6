"""Moves a residual add into the norm that follows it in the same layer.

`h = a + b` comes to compute the norm of its sum too, and the later `self.norm(h)` takes that result
if it still has the same module and the same, unchanged tensor. So no rewriting can change a value.
In autograd that norm no longer follows from `h`, so a sum that leaves the layer is not joined.
"""

from __future__ import annotations

import ast
from typing import Any, Container, NamedTuple

from torch import Tensor, nn

from apex._core.compat.tensors import version_of
from apex._fuse.parts.norm import KERNEL, is_fused_norm, norm_of
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, is_plain, names_of, public, why_not_plain
from apex._fuse.swap import count

_NAME = "residual add"
_METADATA = ("device", "dtype", "shape", "size")


class Ready(NamedTuple):
    """The result of `module` for `total`, as that was at `version`."""

    module: nn.Module
    total: Tensor
    version: int
    result: Tensor


def add(owner: nn.Module, module: nn.Module, a: Any, b: Any) -> tuple[Any, Ready | None]:
    if is_plain(a) and is_plain(b) and a.shape == b.shape and a.device == b.device:
        wider = b if b.element_size() > a.element_size() else a
        alike = a.dtype is b.dtype or (wider.element_size() == 4 and wider.is_floating_point())
        # An inference tensor does not count its versions.
        norm = norm_of(module, wider) if alike and not b.is_inference() else None
        if norm is not None and a.is_floating_point() and b.is_floating_point():
            weight, bias, shape, eps, centered, zero_centered, dtype = norm
            y, total = public(KERNEL)(
                a, weight, bias, b, eps, centered, zero_centered, dtype, shape
            )
            count(owner, _NAME)
            ready = None if total.is_inference() else Ready(module, total, version_of(total), y)
            return total, ready
    misfit = "its norm has a hook, or the two terms differ in shape or dtype"
    count(owner, _NAME, misfit if is_plain(a) and is_plain(b) else why_not_plain(a, b))
    return a + b, None


def normalize(module: nn.Module, x: Any, ready: Ready | None) -> Any:
    if ready and ready.module is module and ready.total is x and ready.version == version_of(x):
        return ready.result
    return module(x)


def _rewrite(
    definition: ast.FunctionDef, namespace: Any, norms: Container[str], others: Container[str]
) -> bool:
    """`norms` are the names of the layer's fused norms, and `others` all its other attributes."""
    changed = False
    for block in source.blocks(definition):
        for place, statement in enumerate(block):
            for call in list(ast.walk(statement)):
                found = source.match("self.NORM(A + B)", call)
                if found and found["NORM"] in norms:
                    template = "_apex_normalize(self.NORM, *_apex_add(self, self.NORM, A, B))"
                    source.replace(statement, call, source.fill(template, call, **found))
                    changed = True
            found = source.match("H = A + B", statement)
            if found and isinstance(found["H"], ast.Name):
                inside = _follow(definition.body, set(), statement, others) is not None
                changed |= inside and _join(block, place, found, norms)
    return changed


def _follow(block: list[Any], names: set[str], total: Any, others: Container[str]) -> Any:
    """Which names may hold the sum that `total` assigns, after `block`. None if it may get out."""
    for statement in block:
        alias = source.match("R = H", statement)
        is_alias = alias and all(isinstance(side, ast.Name) for side in alias.values())
        steps = ast.walk(statement.test if isinstance(statement, ast.If) else statement)
        if not is_alias and any(_lets_out(node, names, others) for node in steps):
            return None
        if isinstance(statement, ast.If):
            branches = [
                _follow(b, names, total, others) for b in (statement.body, statement.orelse)
            ]
            if None in branches:
                return None
            names = branches[0] | branches[1]
        elif isinstance(statement, ast.Assign):
            parts = [part for each in statement.targets for part in getattr(each, "elts", [each])]
            bound = {part.id for part in parts if isinstance(part, ast.Name)}
            holds = statement is total or (is_alias and statement.value.id in names)  # type: ignore[attr-defined]
            names = names | bound if holds else names - bound
    return names


def _lets_out(node: ast.AST, holders: Container[str], others: Container[str]) -> bool:
    """Whether `node` may hand on one of `holders`, and not only a value that is made from it."""
    norm = source.match("self.NORM(X)", node)
    if isinstance(node, ast.BinOp) or (norm and norm["NORM"] not in others):
        return False
    if isinstance(node, ast.Attribute) and node.attr in _METADATA:
        return False
    return any(
        isinstance(part, ast.Name) and part.id in holders and isinstance(part.ctx, ast.Load)
        for part in ast.iter_child_nodes(node)
    )


def _join(block: list[Any], place: int, found: source.Holes, norms: Container[str]) -> bool:
    """Join the sum in `block[place]` with a norm in the next statement that computes with it."""
    for statement in block[place + 1 :]:
        alias = source.match("R = H", statement)
        if alias and all(isinstance(side, ast.Name) for side in alias.values()):
            continue
        # The kernel saves the sum for backward, so a branch in between must not write to it.
        if isinstance(statement, ast.If) and not source.may_write(statement):
            continue
        for call in ast.walk(statement) if isinstance(statement, (ast.Assign, ast.Return)) else ():
            used = source.match("self.NORM(H)", call, H=found["H"])
            if used and used["NORM"] in norms:
                holes = {**found, **used, "READY": f"_apex_ready_{block[place].lineno}"}
                template = "H, READY = _apex_add(self, self.NORM, A, B)"
                block[place] = source.fill(template, block[place], **holes)
                taken = source.fill("_apex_normalize(self.NORM, H, READY)", call, **holes)
                source.replace(statement, call, taken)
                return True
        break
    return False


def _offer(module: nn.Module) -> Edit | None:
    norms = names_of(module, is_fused_norm)
    return (
        Edit(_rewrite, (norms, frozenset(dir(module)) - norms), (add, normalize)) if norms else None
    )


RULE = Rule(_NAME, _offer, [KERNEL])
