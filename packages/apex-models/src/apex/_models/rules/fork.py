"""Lets the first norm of a layer add the gradient that comes around it, along the residual stream.

Autograd would add the two in a pass of its own. That pass is most of what there is to gain from
joining one layer's last sum to the next layer's norm, and this way nothing crosses between layers,
which are hooked, recomputed and replayed one by one.
"""

from __future__ import annotations

import ast
from typing import Any, Container

import torch
from torch import nn

from apex._fuse.parts.norm import is_fused_norm, norm_of
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, is_plain, names_of, public
from apex._fuse.swap import count
from apex._models.rules.narrowing import dtype_for, narrow

_NAME, _KERNEL = "residual gradient", "apex.normalization:normalize_and_pass"
_SUMS = ("A + B", "_apex_add(self, NORM, A, B)", "_apex_add_dropped(self, A, B)")


def fork(owner: nn.Module, module: nn.Module, x: Any) -> tuple[Any, Any]:
    """`module(x)`, and what stands for `x` in sums."""
    is_due = torch.is_grad_enabled() and is_plain(x) and x.requires_grad
    norm = norm_of(module, x) if is_due else None
    if norm is None:
        return narrow(owner, module, x), x
    weight, bias, shape, eps, centered, zero_centered, dtype = norm
    count(owner, _NAME)
    count(module, "LayerNorm" if centered else "RMSNorm")
    dtype = dtype_for(owner, module, x, dtype)
    return public(_KERNEL)(x, weight, bias, eps, centered, zero_centered, dtype, shape)  # type: ignore[no-any-return]


def _terms(statements: list[Any], name: ast.Name) -> list[Any] | None:
    """Where they add the present value of `name` to something. None if they do more with it."""
    terms: list[Any] = []
    for statement in statements:
        sums = [source.match(form, node) for node in ast.walk(statement) for form in _SUMS]
        both = [found[key] for found in filter(None, sums) for key in "AB"]
        own = [term for term in both if getattr(term, "id", None) == name.id]
        if len(own) != len(source.reads(statement, name)):
            return None
        terms += own
        if source.rebinds(statement, name):
            break
    return terms


def _innermost(node: Any) -> Any:
    """Of nested calls of the module's parts, the one that runs first."""
    while isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Call):
        if not source.match("self.PART", node.func):
            break
        node = node.args[0]
    return node


def _split(block: list[Any], place: int, norms: Container[str]) -> bool:
    """`H = H + f(self.NORM(H))`, in one statement."""
    statement = block[place]
    sums = (source.match(form, getattr(statement, "value", None)) for form in _SUMS)
    found = next(filter(None, sums), None)
    if not (found and isinstance(found["A"], ast.Name)):
        return False
    call = _innermost(found["B"])
    norm = source.match("self.NORM(H)", call, H=found["A"])
    if not (norm and norm["NORM"] in norms):
        return False
    holes = {**norm, "Y": f"_apex_normed_{call.lineno}", "R": f"_apex_around_{call.lineno}"}
    first = source.fill("Y, R = _apex_fork(self, self.NORM, H)", statement, **holes)
    source.replace(statement, call, source.fill("Y", call, **holes))
    source.replace(statement, found["A"], source.fill("R", call, **holes))
    block.insert(place, first)
    return True


def _rewrite(definition: Any, namespace: Any, norms: Container[str]) -> bool:
    block, changed = definition.body, False
    for place in reversed(range(len(block))):
        found = source.match("Y = self.NORM(H)", block[place])
        if not (found and found["NORM"] in norms):
            changed |= _split(block, place, norms)
            continue
        alias = place and source.match("R = H", block[place - 1], H=found["H"])
        holes = {**found, "R": alias["R"] if alias else found["H"]}
        if not all(isinstance(holes[key], ast.Name) for key in "YHR"):
            continue
        if holes["R"].id != holes["Y"].id and _terms(block[place + 1 :], holes["R"]):
            block[place] = source.fill(
                "Y, R = _apex_fork(self, self.NORM, H)", block[place], **holes
            )
            changed = True
    return changed


def _offer(module: nn.Module) -> Edit | None:
    norms = names_of(module, is_fused_norm)
    return Edit(_rewrite, (norms,), (fork,)) if norms else None


RULE = Rule(_NAME, _offer, [_KERNEL])
