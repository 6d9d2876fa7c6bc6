"""Finds a layer, its activation and the next layer among the statements of a longer `forward`."""

from __future__ import annotations

import ast
from typing import Any, Collection

from torch import nn
from torch.nn import functional

from apex._fuse.parts.activation import activation_name
from apex._fuse.parts.linear import is_dense
from apex._fuse.parts.mlp import Dropout, Mlp
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, Unproven, is_plain, names_of, why_not_plain
from apex._fuse.rules import mlp
from apex._fuse.swap import count

_NAME = "inline MLP"
# The kinds of steps. A run of them is spelt as a string, from the innermost on.
_DENSE, _ACTIVATION, _DROPOUT = "lad"
_OPEN = ("l", "la", "lad")  # The next statement may add to these.
_WHOLE = ("la", "lad", "lal", "ladl")


def feed_forward(owner: nn.Module, x: Any, first: Any, activation: Any, *rest: Any) -> Any:
    name = activation_name(activation)
    try:
        if not is_plain(x):
            raise Unproven(why_not_plain(x))
        if name is None:
            raise Unproven("its activation has changed, or has a hook")
        y = mlp.run(Mlp(first, name, rest), x)
    except Unproven as reason:
        count(owner, _NAME, str(reason))
    else:
        count(owner, _NAME)
        return y
    for step in (first, activation, *rest):
        x = step(x)
    return x


def dropping(function: Any, p: Any, training: Any) -> Any:
    if function is functional.dropout:
        return Dropout(p, training)
    return lambda x: function(x, p=p, training=training)


def _is_name(node: Any) -> bool:
    """Whether it is a dotted name or a constant, which may be read a few steps earlier."""
    if isinstance(node, ast.Attribute):
        return _is_name(node.value)
    return isinstance(node, (ast.Name, ast.Constant))


def _global(node: Any, namespace: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _global(node.value, namespace)
        return vars(owner).get(node.attr) if isinstance(owner, type(ast)) else None
    return namespace.get(node.id) if isinstance(node, ast.Name) else None


class _Reader:
    def __init__(self, namespace: dict[str, Any], kinds: dict[str, str]) -> None:
        self._namespace, self._kinds = namespace, kinds

    def _kind(self, call: Any) -> str | None:
        if not isinstance(call, ast.Call) or not call.args or isinstance(call.args[0], ast.Starred):
            return None
        own, function = source.match("self.PART(X)", call), _global(call.func, self._namespace)
        if own:
            return self._kinds.get(own["PART"])
        drops = source.match("FUNCTION(X, p=P, training=T)", call)
        if drops and function is functional.dropout:
            return _DROPOUT if _is_name(drops["P"]) and _is_name(drops["T"]) else None
        is_simple = function is not None and source.match("FUNCTION(X)", call)
        return _ACTIVATION if is_simple and activation_name(function) in mlp.PLAIN_NAMES else None

    def steps(self, node: Any) -> tuple[str, list[Any]]:
        """The kinds and the calls of those that are nested in `node`, the innermost first."""
        kind = self._kind(node)
        kinds, calls = self.steps(node.args[0]) if kind else ("", [])
        return (kinds + kind, [*calls, node]) if kind else ("", [])


def _is_read_after(definition: Any, statement: Any, name: ast.Name) -> bool:
    """An inner function may run at any time."""
    end = statement.end_lineno, statement.end_col_offset
    return any(
        source.mentions(node, name)
        for top in definition.body
        for node in ast.walk(top)
        if isinstance(node, (ast.Lambda, ast.FunctionDef, ast.GeneratorExp))
        or (isinstance(node, ast.Name) and (node.lineno, node.col_offset) >= end)
    )


def _join(definition: Any, block: list[Any], place: int, reader: _Reader) -> bool:
    """Put the value of one statement into the next, if that carries an MLP on."""
    first, second = (source.match("H = VALUE", statement) for statement in block[place : place + 2])
    if not (first and second and isinstance(first["H"], ast.Name)):
        return False
    name, before, (after, calls) = (
        first["H"],
        reader.steps(first["VALUE"])[0],
        reader.steps(second["VALUE"]),
    )
    if not calls or not source.match("H", calls[0].args[0], H=name):
        return False
    if source.mentions(second["VALUE"], name) != 1 or not isinstance(second["H"], ast.Name):
        return False
    if not any(before.endswith(run) and (run + after[0]) in _WHOLE for run in _OPEN):
        return False
    is_rebound = source.match("H", second["H"], H=name)
    if not is_rebound and _is_read_after(definition, block[place + 1], name):
        return False
    calls[0].args[0] = first["VALUE"]
    del block[place]
    return True


def _step(call: Any) -> Any:
    drops = source.match("FUNCTION(X, p=P, training=T)", call)
    return source.fill("_apex_dropping(FUNCTION, P, T)", call, **drops) if drops else call.func


def _rewrite(definition: Any, namespace: dict[str, Any], kinds: Collection[Any]) -> bool:
    reader, changed = _Reader(namespace, dict(kinds)), False
    for block in source.blocks(definition):
        place = 0
        while place + 1 < len(block):
            place += not _join(definition, block, place, reader)
    node: Any
    for node in ast.walk(definition):  # It reaches the outer calls first.
        spelt, calls = reader.steps(node)
        run = next((run for run in reversed(_WHOLE) if spelt.endswith(run)), "")
        if run:
            calls = calls[-len(run) :]
            node.args = [source.fill("self", node), calls[0].args[0], *map(_step, calls)]
            node.func, node.keywords = source.fill("_apex_feed_forward", node), []
            changed = True
    return changed


def _offer(module: nn.Module) -> Edit | None:
    kinds = dict.fromkeys(names_of(module, is_dense), _DENSE)
    if not kinds or mlp.is_whole(module):
        return None
    functions = [item for item in vars(module).items() if callable(item[1])]
    for name, part in (*module.named_children(), *functions):
        if name not in kinds and activation_name(part) in mlp.PLAIN_NAMES:
            kinds[name] = _ACTIVATION
        elif type(part) is nn.Dropout:
            kinds[name] = _DROPOUT
    return Edit(_rewrite, (frozenset(kinds.items()),), (feed_forward, dropping))


RULE = Rule(_NAME, _offer, mlp.KERNELS)
