"""Proves that a module's `forward` computes a given formula, without running it on data."""

from __future__ import annotations

import dis
import functools
import inspect
from types import FunctionType, ModuleType
from typing import Any, Callable

from torch import fx

Formula = Callable[[Any, Any], Any]

_PLAIN_OPCODES = (
    "BINARY_", "BUILD_LIST", "BUILD_TUPLE", "CACHE", "CALL", "EXTENDED_ARG", "KW_NAMES",
    "LOAD_ATTR", "LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_METHOD", "LOAD_SMALL_INT", "NOP",
    "PRECALL", "PUSH_NULL", "RESUME", "RETURN_VALUE", "STORE_FAST", "UNARY_NEGATIVE",
)  # fmt: skip


def computes(forward: object, formula: Formula) -> bool:
    """Whether both functions of (module, x) apply the same operations to the same attributes.

    The module is traced as a symbol too, so the answer holds whatever its attributes are later.
    """
    if not isinstance(forward, FunctionType):
        return False
    found = _expression(forward)
    return found is not None and found == _expression(formula)


def _is_straight(function: FunctionType) -> bool:
    """A trace sees all of a function that has no branch or side effect, and uses only PyTorch."""
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if kinds != [inspect.Parameter.POSITIONAL_OR_KEYWORD] * 2:
        return False
    for instruction in dis.get_instructions(function):
        if not instruction.opname.startswith(_PLAIN_OPCODES):
            return False
        if instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("="):
            return False  # A trace would show `*=` as `*`.
        if instruction.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(instruction.argval)
            if not isinstance(value, ModuleType) or value.__name__.split(".")[0] != "torch":
                return False
    return True


@functools.lru_cache(maxsize=None)
def _expression(function: FunctionType) -> tuple[str, ...] | None:
    """Every operation, spelt out down to the arguments. The last one is the result."""
    if not _is_straight(function):
        return None
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    module, x = (fx.Proxy(graph.placeholder(name), tracer) for name in ("module", "x"))
    try:
        graph.output(function(module, x).node)
    except Exception:  # Whatever needs real values is no formula.
        return None
    spelt: dict[fx.Node, str] = {}
    for node in graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), spelt.__getitem__)
        spelt[node] = f"{node.target}({args}, {sorted(kwargs.items())})"
    *steps, result = spelt.values()
    return (*sorted(set(steps)), result)
