"""Sees that a layer drops the weights which its attention returns, so that none need be made."""

from __future__ import annotations

import ast
import functools
import threading
from typing import Any, Container, Iterator

from torch import nn

from apex._core import compat
from apex._core.compat.modules import hooks_of
from apex._fuse.proof import source
from apex._fuse.swap import class_forward
from apex._models.libraries import transformers


class _Dropped(threading.local):
    module: Any = None  # The attention that is running, if nobody will see its weights.


_dropped = _Dropped()


def are_dropped(module: nn.Module, options: dict[str, Any]) -> bool:
    """Of the present call of `module`, whose attention gets these options."""
    return _dropped.module is module and not transformers.records_weights(module, options)


def without_weights(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    is_unseen = all(map(transformers.is_recorder, hooks_of(module)))
    is_unseen = is_unseen and not compat.has_global_module_hooks()
    outer = _dropped.module
    _dropped.module = module if is_unseen and _only_returns(class_forward(module)) else None
    try:
        return module(*args, **kwargs)
    finally:
        _dropped.module = outer


def _second_results(definition: ast.FunctionDef) -> Iterator[tuple[ast.Call, list[ast.AST]]]:
    """Each call in a statement `a, b = call`, and the places where a `b` is read."""
    for statement in ast.walk(definition):
        found = source.match("A, B = CALL", statement)
        if found and isinstance(found["B"], ast.Name) and isinstance(found["CALL"], ast.Call):
            names = (node for node in ast.walk(definition) if isinstance(node, ast.Name))
            reads = [n for n in names if n.id == found["B"].id and not isinstance(n.ctx, ast.Store)]
            yield found["CALL"], list(reads)


@functools.lru_cache(maxsize=256)
def _only_returns(forward: Any) -> bool:
    """Whether it does nothing with attention's weights but to return them as its second result."""

    def look(definition: ast.FunctionDef, namespace: Any) -> bool:
        nodes = list(ast.walk(definition))
        returned = [
            found["B"] for n in nodes for found in [source.match("return A, B", n)] if found
        ]
        calls = [n for n in nodes if isinstance(n, ast.Call) and transformers.calls_attention(n)]
        harmless = [
            c for c, reads in _second_results(definition) if all(r in returned for r in reads)
        ]
        return bool(calls) and all(call in harmless for call in calls)

    return source.rewritten(forward, look, {}) is not None


def rewrite(definition: ast.FunctionDef, namespace: Any, attentions: Container[str]) -> bool:
    changed = False
    for call, reads in list(_second_results(definition)):
        found = source.match("self.ATTENTION", call.func)
        if found and found["ATTENTION"] in attentions and not reads:
            call.func, call.args = (
                source.fill("_apex_without_weights", call),
                [call.func, *call.args],
            )
            changed = True
    return changed
