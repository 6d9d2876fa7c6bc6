"""Follows a tensor through a function's source, to list all that can read its values.

A reader is a call that gets the tensor or a slice of it, or the function's caller. Any other step
that could see the values or the dtype ends the proof.
"""

from __future__ import annotations

import ast
import functools
import inspect
from typing import Any, NamedTuple, Optional, Tuple

from apex._fuse.proof import source
from apex._fuse.rule import Unproven

_METADATA = ("device", "dim", "ndim", "shape", "size")
CHILD, HELPER, CALLER = "child", "helper", "caller"


class Reader(NamedTuple):
    """`slot` is the tensor's place or keyword in the call, or its place in a returned tuple."""

    kind: str
    name: str  # Of the module's attribute that is called, or of the global.
    slot: int | str
    passes_module: bool = False  # Whether the call's first argument is the module.


Readers = Optional[Tuple[Reader, ...]]  # None if there is no proof.


class _Flow:
    def __init__(self, module: str, start: Any) -> None:
        """`start` is the expression that makes the tensor, or the name that is bound to it."""
        self._module, self._start = module, start
        self.readers: list[Reader] = []
        self.holders: set[str] = set()  # All names that may ever hold it.

    def block(self, statements: list[Any], names: frozenset[str]) -> frozenset[str]:
        """Those of `names` and the new ones that may hold the tensor afterwards."""
        for statement in statements:
            self.holders |= names
            if isinstance(statement, ast.If):
                self._forbid(statement.test, names)
                names = self.block(statement.body, names) | self.block(statement.orelse, names)
            elif isinstance(statement, ast.Assign):
                names = self._assign(statement, names)
            elif isinstance(statement, ast.Return) and isinstance(statement.value, ast.Tuple):
                self._hand(CALLER, "", statement.value.elts, names)
            else:
                self._forbid(statement, names)
        self.holders |= names
        return names

    def _assign(self, statement: ast.Assign, names: frozenset[str]) -> frozenset[str]:
        holds, name = self._is_tensor(statement.value, names), source.assigned(statement)
        if holds and name is None:
            raise Unproven
        parts = [part for each in statement.targets for part in getattr(each, "elts", [each])]
        for part in parts:
            if not isinstance(part, ast.Name):
                self._forbid(part, names)
        bound = [part for part in parts if isinstance(part, ast.Name)]
        new = {part.id for part in bound if holds or part is self._start}
        return names.difference(part.id for part in bound) | new

    def _forbid(self, node: Any, names: frozenset[str]) -> None:
        if self._is_tensor(node, names):
            raise Unproven

    def _hand(self, kind: str, name: str, values: list[Any], names: Any, *more: Any) -> None:
        for place, value in enumerate(values):
            is_keyword = isinstance(value, ast.keyword)
            if self._is_tensor(value.value if is_keyword else value, names):
                is_moved = any(isinstance(each, ast.Starred) for each in values[:place])
                if not kind or (value.arg is None if is_keyword else is_moved):
                    raise Unproven
                self.readers.append(Reader(kind, name, value.arg if is_keyword else place, *more))

    def _call(self, call: ast.Call, names: frozenset[str]) -> None:
        self._forbid(call.func, names)
        passes = bool(call.args) and getattr(call.args[0], "id", None) == self._module
        own = source.match("MODULE.NAME", call.func, MODULE=self._module)
        kind = CHILD if own else HELPER if passes and isinstance(call.func, ast.Name) else ""
        name = own["NAME"] if own else getattr(call.func, "id", "")
        self._hand(kind, name, [*call.args, *call.keywords], names, passes)

    def _is_tensor(self, node: Any, names: frozenset[str]) -> bool:
        if isinstance(node, ast.Name):
            return node is self._start or node.id in names
        if isinstance(node, ast.Call):
            self._call(node, names)
        elif isinstance(node, ast.IfExp):
            self._forbid(node.test, names)
            return self._is_tensor(node.body, names) | self._is_tensor(node.orelse, names)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            self._forbid(node.slice, names)
            return self._is_tensor(node.value, names)
        elif isinstance(node, ast.Attribute) and node.attr in _METADATA:
            self._is_tensor(node.value, names)
        elif source.match("X is None", node) or source.match("X is not None", node):
            self._is_tensor(node.left, names)
        elif isinstance(node, (ast.FunctionDef, ast.Lambda, ast.With)):
            # An inner function has its own names, but for cells. A `with` may switch autocast.
            inner = {getattr(part, "id", "") for part in ast.walk(node)}
            if self._start in ast.walk(node) or (isinstance(node, ast.With) and names & inner):
                raise Unproven
        else:
            for child in ast.iter_child_nodes(node):
                self._forbid(child, names)
        return node is self._start


def _follow(function: Any, owner: int, starts: Any) -> Readers:
    """`starts(definition, module)` lists the nodes or parameters from which to follow a tensor."""
    function = inspect.unwrap(function)
    definition = source.definition_of(function, False) if inspect.isfunction(function) else None
    if definition is None or owner >= function.__code__.co_argcount:
        return None
    code, readers = function.__code__, []
    module = code.co_varnames[owner]
    names = [node for node in ast.walk(definition) if isinstance(node, ast.Name)]
    bound = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
    found = starts(definition, module)
    for start in found:
        flow = _Flow(module, start)
        try:
            flow.block(definition.body, frozenset([start] if isinstance(start, str) else ()))
        except Unproven:
            return None
        if not flow.holders.isdisjoint(code.co_cellvars):
            return None
        readers += flow.readers
    is_local = any(each.kind == HELPER and each.name in code.co_varnames for each in readers)
    return None if is_local or module in bound or not found else tuple(dict.fromkeys(readers))


@functools.lru_cache(maxsize=1024)
def of_argument(function: Any, owner: int, slot: int | str) -> Readers:
    """`owner` is the module's place among the arguments."""

    def starts(definition: Any, module: str) -> list[str]:
        arguments = definition.args
        names = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
        if isinstance(slot, int):
            return names[slot : slot + 1]
        return [slot] * (slot in [each.arg for each in (*arguments.args, *arguments.kwonlyargs)])

    return _follow(function, owner, starts)


@functools.lru_cache(maxsize=1024)
def of_child(forward: Any, name: str) -> Readers:
    """Of the results of all calls of the child `name`."""

    def starts(definition: Any, module: str) -> list[Any]:
        calls = (node for node in ast.walk(definition) if isinstance(node, ast.Call))
        return [c for c in calls if source.match("M.NAME", c.func, M=module, NAME=name)]

    return _follow(forward, 0, starts)


@functools.lru_cache(maxsize=1024)
def of_statement(forward: Any, line: int, place: int | None = None) -> Readers:
    """Of what the assignment on that line binds, or binds in one `place` of a tuple."""

    def starts(definition: Any, module: str) -> list[Any]:
        found = [n for n in ast.walk(definition) if isinstance(n, ast.Assign) and n.lineno == line]
        if len(found) != 1 or len(found[0].targets) != 1:
            return []
        target = found[0].targets[0]
        parts = getattr(target, "elts", []) if place is not None else [target]
        is_simple = all(isinstance(part, ast.Name) for part in parts)
        return parts[place or 0 :][:1] * is_simple

    return _follow(forward, 0, starts)
