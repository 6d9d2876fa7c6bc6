"""Spares the passes that a module makes over its heads for PyTorch's attention, which needs none.

That takes heads in the layout of their projection, and scales the queries itself.
"""

from __future__ import annotations

import ast
from typing import Any

from torch import nn

from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, is_plain
from apex._fuse.swap import count
from apex._models.libraries import transformers

_NAME = "attention without copies"
_COPY = "HEADS = X.view(SHAPE).transpose(1, 2).contiguous()"


def is_lean(module: nn.Module, x: Any) -> bool:
    """A proof on tensors without values sees the original steps, which give the same."""
    lean = is_plain(x) and transformers.takes_sdpa(module)
    count(module, _NAME, None if lean else "it is not PyTorch's attention on an NVIDIA GPU")
    return lean


def _readers(definition: ast.FunctionDef, name: ast.Name) -> list[ast.AST]:
    """The nodes that take its value as it is."""
    return [
        node
        for node in ast.walk(definition)
        for part in ast.iter_child_nodes(node)
        if isinstance(part, ast.Name) and part.id == name.id and isinstance(part.ctx, ast.Load)
    ]


def _is_cache_update(node: Any) -> bool:
    return isinstance(node, ast.Call) and source.match("CACHE.update", node.func) is not None


def _fold_scale(definition: ast.FunctionDef, call: ast.Call, found: source.Holes) -> None:
    product, queries = source.match("Y * self.SCALE", found["X"]), found["HEADS"]
    units = [k for k in call.keywords if k.arg == "scaling" and source.match("1.0", k.value) == {}]
    is_only = source.mentions(definition, queries) == 2 and source.mentions(call.args[1], queries)
    if product and units and is_only:
        folds = "_apex_folds = _apex_lean and type(self.SCALE) is float and self.SCALE > 0"
        definition.body.insert(1, source.fill(folds, definition, **product))
        template = "Y if _apex_folds else Y * self.SCALE"
        source.replace(definition, found["X"], source.fill(template, call, **product))
        units[0].value = source.fill("self.SCALE if _apex_folds else 1.0", call, **product)


def _spare_copies(definition: ast.FunctionDef) -> bool:
    nodes, copies = list(ast.walk(definition)), []
    calls = [n for n in nodes if isinstance(n, ast.Call) and transformers.calls_attention(n)]
    if len(calls) != 1 or len(calls[0].args) < 4 or len(definition.args.args) < 2:
        return False
    for statement in nodes:
        found = source.match(_COPY, statement)
        if found and isinstance(found["HEADS"], ast.Name):
            readers = _readers(definition, found["HEADS"])
            if calls[0] in readers and all(r is calls[0] or _is_cache_update(r) for r in readers):
                copies.append((statement, found))
    if copies:
        first = definition.args.args[1].arg
        lean = source.fill("_apex_lean = _apex_is_lean(self, X)", definition, X=first)
        definition.body.insert(0, lean)
    for statement, found in copies:
        view = statement.value.func.value  # type: ignore[attr-defined]
        statement.value = source.fill("_apex_laid_out(_apex_lean, X)", statement, X=view)  # type: ignore[attr-defined]
        _fold_scale(definition, calls[0], found)
    return bool(copies)


def apart(module: nn.Module, heads: Any) -> Any:
    """The same views, whose gradients backward then stacks in the layout of `heads`."""
    is_usual = is_plain(heads) and heads.dim() == 4
    count(module, _NAME, None if is_usual else "its heads are not a plain tensor on an NVIDIA GPU")
    return heads.unbind(1) if is_usual else heads.permute(1, 0, 2, 3).unbind(0)


def _rewrite(definition: ast.FunctionDef, namespace: Any) -> bool:
    changed = _spare_copies(definition)
    for node in list(ast.walk(definition)):
        found = source.match("X.permute(1, 0, 2, 3).unbind(0)", node)
        if found:
            source.replace(definition, node, source.fill("_apex_apart(self, X)", node, **found))
            changed = True
    return changed


def laid_out(lean: bool, heads: Any) -> Any:
    return heads if lean else heads.contiguous()


def _offer(module: nn.Module) -> Edit | None:
    is_composite = next(module.children(), None) is not None
    return Edit(_rewrite, (), (is_lean, laid_out, apart)) if is_composite else None


RULE = Rule(_NAME, _offer)
