"""Moves a residual add into the norm that follows it in the same layer.

`h = a + b` comes to compute the norm of its sum too, and the later `self.norm(h)` takes that result
if it still has the same module and the same, unchanged tensor. So no rewriting can change a value.
In autograd that norm no longer follows from `h`, so a sum that leaves the layer is not joined.
"""

from __future__ import annotations

import ast
from typing import Any, Container, NamedTuple

import torch
from torch import Tensor, nn

from apex._core.compat.tensors import version_of
from apex._fuse.parts.norm import ADAPTIVE, ADD, KERNEL, is_fused_norm, norm_of
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, is_plain, names_of, public, why_not_plain
from apex._fuse.swap import count
from apex._models.rules.narrowing import dtype_for

_NAME, DROPOUT = "residual add", "dropout"
_MISFIT = "its norm has a hook, or the two terms differ in shape or dtype"
_METADATA = ("device", "dtype", "shape", "size")


class Ready(NamedTuple):
    """The result of `module` for `total`, as that was at `version`."""

    module: nn.Module
    total: Tensor
    version: int
    result: Tensor


class Dropped:
    """The dropout of a tensor that our kernel takes, put off until the sum."""

    __slots__ = ("p", "x")

    def __init__(self, x: Tensor, p: float) -> None:
        self.x, self.p = x, p


def _wider(a: Any, b: Any) -> Tensor | None:
    """The term whose dtype the sum has, if a kernel can add the two."""
    if not (is_plain(a) and is_plain(b) and a.shape == b.shape and a.device == b.device):
        return None
    wider: Tensor = b if b.element_size() > a.element_size() else a
    alike = a.dtype is b.dtype or wider.element_size() == 4
    return wider if alike and a.is_floating_point() and b.is_floating_point() else None


def _ready(module: nn.Module, y: Tensor, total: Tensor) -> tuple[Tensor, Ready | None]:
    return total, None if total.is_inference() else Ready(module, total, version_of(total), y)


def done(value: Any) -> Any:
    if type(value) is not Dropped:
        return value
    return public(ADD)(value.x, torch.zeros_like(value.x), dropout=value.p)


def add_dropped(owner: nn.Module, a: Any, b: Any) -> Any:
    if type(a) is not Dropped and type(b) is not Dropped:
        return a + b
    dropped, other = (a, b) if type(a) is Dropped else (b, a)
    if _wider(dropped.x, other) is None:
        count(owner, DROPOUT, "the two terms differ in shape or dtype")
        return done(a) + done(b)
    count(owner, DROPOUT)
    return public(ADD)(dropped.x, other, dropout=dropped.p)


def _add_and_drop(owner: nn.Module, module: nn.Module, dropped: Dropped, other: Any) -> Any:
    wider = _wider(dropped.x, other)
    norm = None if wider is None or other.is_inference() else norm_of(module, wider)
    if norm is None or norm.shape != other.shape[-1:]:
        count(owner, _NAME, _MISFIT)
        return add_dropped(owner, dropped, other), None
    count(owner, _NAME)
    count(owner, DROPOUT)
    dtype = dtype_for(owner, module, other, norm.dtype)
    y, total = public(ADAPTIVE)(
        dropped.x, norm.weight, norm.bias, other, dropout=dropped.p, eps=norm.eps,
        centered=norm.centered, zero_centered_gamma=norm.zero_centered, dtype=dtype,
    )  # fmt: skip
    return _ready(module, y, total)


def add(owner: nn.Module, module: nn.Module, a: Any, b: Any) -> tuple[Any, Ready | None]:
    if type(a) is Dropped or type(b) is Dropped:
        return _add_and_drop(owner, module, *((a, b) if type(a) is Dropped else (b, a)))  # type: ignore[no-any-return]
    wider = _wider(a, b)
    # An inference tensor does not count its versions.
    norm = None if wider is None or b.is_inference() else norm_of(module, wider)
    if norm is None:
        count(owner, _NAME, _MISFIT if is_plain(a) and is_plain(b) else why_not_plain(a, b))
        return a + b, None
    weight, bias, shape, eps, centered, zero_centered, dtype = norm
    count(owner, _NAME)
    dtype = dtype_for(owner, module, a, dtype)
    y, total = public(KERNEL)(a, weight, bias, b, eps, centered, zero_centered, dtype, shape)
    return _ready(module, y, total)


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
