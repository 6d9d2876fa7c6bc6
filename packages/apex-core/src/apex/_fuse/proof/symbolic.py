"""Runs a function on symbols in place of tensors, to learn what it computes for any input.

A run sees all that the function does, or fails: it can reach only PyTorch's functions, plain
functions like itself, and attributes that cannot change in secret. It notes every value that it
took for granted, so that a later change to one of them is noticed.
"""

from __future__ import annotations

import dis
import functools
import math
import operator
from collections import OrderedDict
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Callable, Iterable, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._core.compat import call_is_observed
from apex._core.compat.modules import CHILDREN
from apex._fuse.proof.terms import Symbol, Term, term_of

MOST_PATHS = 32
CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
# Opcodes that write a global, or that catch what a symbol raises where a tensor would not.
_HIDING = ("STORE_GLOBAL", "DELETE_GLOBAL", "POP_EXCEPT")
# Steps that may serve only a test, or that the spelling of a later step absorbs.
_DROPPABLE = {"dtype", "shape", "ndim", "dim", "size", "getitem", "eq", "ne", "lt", "gt", "sqrt"}


class Opaque(Exception):
    """The function does something that a run cannot see."""


class Run:
    """What a function gave on every path through it, and what that rests on."""

    def __init__(
        self, function: Any, count: int, module: nn.Module | None = None, rank: int | None = None
    ) -> None:
        """Call `function` with `module`, if there is one, and with `count` symbols of `rank`."""
        self.rank = rank
        self.results: list[Term] = []
        self.casts = False  # Whether it changes dtypes, which its terms do not show.
        self._attributes: dict[str, Any] = {}
        self._contents: dict[str, Any] = {}  # Copies of the attributes that are lists or dicts.
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._untried: list[list[bool]] = [[]]
        try:
            while self._untried:
                self._follow_path(function, count, module)
        except Exception:  # Whatever needs real values is no formula.
            self.results = []
            # Any other object may lead back to the module, which it would then keep alive.
            # If one is replaced unnoticed, the module only stays unproven.
            self._attributes = {p: v for p, v in self._attributes.items() if _is_inert(v)}
            self._contents = {p: v for p, v in self._contents.items() if _is_inert(v)}
        self._values, self._copies = list(self._attributes.values()), list(self._contents.values())
        self._read, self._read_contents = _reader(self._attributes), _reader(self._contents)

    def holds(self, module: nn.Module | None = None) -> bool:
        """Whether what the function read is still the same object, or an equal list or dict."""
        for namespace, name, value in self._globals.values():
            found = namespace.get(name)
            if found is not value and (type(found) is not list or found != value):
                return False
        try:
            if self._copies and not all(
                map(operator.eq, self._read_contents(module), self._copies)
            ):
                return False
            return all(map(operator.is_, self._read(module), self._values))
        except (AttributeError, RuntimeError):  # A tensor may have taken a number's place.
            return False

    def _follow_path(self, function: Any, count: int, module: nn.Module | None) -> None:
        self._planned, self._taken = self._untried.pop(), []  # type: ignore[var-annotated]
        self._steps: list[Term] = []
        inputs = [Symbol(Term(("input", place)), self) for place in range(count)]
        owner = [] if module is None else [_Object(module, "", self)]
        result = term_of(self.callable(function)(*owner, *inputs))
        used = set(Term(("result", result)).parts())
        if len(self.results) == MOST_PATHS or any(
            step not in used and step[0] not in _DROPPABLE for step in self._steps
        ):
            raise Opaque  # A step whose result is dropped is there for its effect.
        self.results.append(result)

    def note(self, name: str, step: Term) -> None:
        self.casts = self.casts or name in ("to", "float", "type_as")
        # A sum or product may be merged into a longer one, and has no effect of its own.
        if step[0] == name and name not in ("add", "mul"):
            self._steps.append(step)

    def decide(self) -> bool:
        """The outcome of a test on a symbol. Another path will take the other branch."""
        if len(self._taken) < len(self._planned):
            outcome = self._planned[len(self._taken)]
        elif len(self._taken) < MOST_PATHS:
            outcome = True
            self._untried.append([*self._taken, False])
        else:
            raise Opaque
        self._taken.append(outcome)
        return outcome

    def attribute(self, owner: _Object, name: str) -> Any:
        real, prefix = vars(owner)["_object"]
        value, path = getattr(real, name), prefix + name
        if isinstance(value, Tensor):
            return Symbol(Term(("attribute", path)), self)
        if isinstance(value, nn.Module):
            return _Object(value, f"{path}.", self)
        if isinstance(value, MethodType) and value.__self__ is real:
            self._attributes[f"{path}.__func__"] = value.__func__
            return functools.partial(self.callable(value.__func__), owner)
        if type(value) not in (list, dict, OrderedDict):
            self._attributes[path] = value
            return self.outside(value)
        self._contents[path] = value.copy()
        if isinstance(value, list):
            return self.outside(tuple(value))
        seen = {k: v if isinstance(v, CONSTANTS) else _Hidden() for k, v in value.items()}
        return MappingProxyType(seen)

    def members(self, owner: _Object) -> list[Any]:
        """Those of a list of modules."""
        real, prefix = vars(owner)["_object"]
        if type(real).__iter__ not in (nn.ModuleList.__iter__, nn.Sequential.__iter__):
            raise Opaque
        names = self._contents[prefix + CHILDREN] = _Names(getattr(real, CHILDREN))
        return [self.attribute(owner, name) for name in names.names]

    def global_value(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace[name]
        listed = type(value) is list
        if not isinstance(value, ModuleType):
            self._globals[id(namespace), name] = (
                namespace,
                name,
                value.copy() if listed else value,
            )
        return self.outside(tuple(value) if listed else value)

    def outside(self, value: Any) -> Any:
        """What the function gets in place of a value from outside it."""
        if isinstance(value, CONSTANTS) or value is math or value is Tensor:
            return value
        if isinstance(value, tuple) and all(isinstance(item, CONSTANTS) for item in value):
            return tuple(value)
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch":
            return _Library(value, self)
        if isinstance(value, dict) and type(value) is not dict:
            return _Factory(value, self)
        return self.callable(value)

    def made(self, table: dict[str, Any], name: str) -> Callable[..., Any]:
        """`table[name]`, if the table holds a class and hands out a new module of it."""
        kind, module = table.get(name), table[name]
        if type(module) is not kind or kind.__call__ is not nn.Module.__call__:
            raise Opaque
        if call_is_observed(module):
            raise Opaque
        for namespace, key in ((table, name), (vars(kind), "forward")):
            self._globals[id(table), f"{name}.{key}"] = (namespace, key, namespace.get(key))
        constants = {k: v for k, v in vars(module).items() if isinstance(v, CONSTANTS)}
        return functools.partial(self.callable(kind.forward), SimpleNamespace(**constants))

    def callable(self, function: Any) -> Callable[..., Any]:
        if isinstance(function, functools.partial) and not function.args:
            keywords = {name: self.outside(value) for name, value in function.keywords.items()}
            return functools.partial(self.callable(function.func), **keywords)
        if function is torch.jit.is_scripting:
            return lambda: False
        if function is torch.is_autocast_enabled:
            return lambda *device_type: self.decide()
        if not isinstance(function, (FunctionType, BuiltinFunctionType)):
            raise Opaque
        name = function.__name__
        if any(vars(library).get(name) is function for library in (torch, functional)):
            return functools.partial(_call_pytorch, name)
        if not isinstance(function, FunctionType) or function.__closure__:
            raise Opaque
        if not _is_transparent(function.__code__):
            raise Opaque
        twin = FunctionType(function.__code__, _Globals(function.__globals__, self))
        twin.__defaults__ = self.outside(function.__defaults__)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin


def _is_inert(value: Any) -> bool:
    """Whether `value` refers to nothing but constants, globals and the like of itself."""
    if isinstance(value, (tuple, list, dict)):
        return all(map(_is_inert, value.values() if isinstance(value, dict) else value))
    if isinstance(value, FunctionType):
        return not value.__closure__ and _is_inert(value.__defaults__)
    return isinstance(value, (*CONSTANTS, BuiltinFunctionType))


def _reader(paths: Iterable[str]) -> Callable[[Any], Any]:
    names = list(paths)
    # With two names or more, `attrgetter` gives a tuple.
    return operator.attrgetter(*names, *names[: len(names) == 1]) if names else lambda module: ()


def _call_pytorch(name: str, *args: Any, **kwargs: Any) -> Symbol:
    """Without a symbol among its arguments, a call would read or change PyTorch's state."""
    first = args[0][0] if args and isinstance(args[0], (tuple, list)) else args[0]
    if not isinstance(first, Symbol):
        raise Opaque
    return first.derive(name, *args, **kwargs)


@functools.lru_cache(maxsize=None)
def _is_transparent(code: CodeType) -> bool:
    """Whether a run sees all that `code` does. A symbol cannot answer `is`, but for `is None`."""
    steps = list(dis.get_instructions(code))
    for before, step in zip(steps, steps[1:]):
        identity = step.opname == "IS_OP" or (step.opname == "COMPARE_OP" and "is" in step.argrepr)
        if identity and (before.opname, before.argval) != ("LOAD_CONST", None):
            return False
        if step.opname in _HIDING:
            return False
    return all(_is_transparent(inner) for inner in code.co_consts if isinstance(inner, CodeType))


def _isinstance(value: Any, kind: Any) -> bool:
    is_tensor = isinstance(value, Symbol) and vars(value)["term"][0] in ("input", "attribute")
    if not is_tensor or kind is not Tensor:
        raise Opaque
    return True


def _getattr(owner: Any, name: str, default: Any = None) -> Any:
    """The default is never taken, since nothing would notice if the attribute came to exist."""
    return getattr(owner, name)


def _int(value: Any) -> Any:
    """A quotient of sizes is whole already."""
    term = term_of(value)
    is_size = isinstance(term, Term) and term[0] == "floordiv" and term[1][0] == "getitem"
    return value if is_size and term[1][1][0] == "shape" and type(term[2]) is int else int(value)


def _len(value: Any) -> int:
    is_shape = isinstance(value, Symbol) and value.term[0] == "shape"
    return len(list(value) if is_shape else value)


_BUILTINS = {
    "int": _int,
    "len": _len,
    "range": range,
    "tuple": tuple,
    "isinstance": _isinstance,
    "getattr": _getattr,
}


class _Names:
    """Equals a dict with the same keys in the same order, and keeps none of its values alive."""

    def __init__(self, table: Iterable[str]) -> None:
        self.names = list(table)

    def __eq__(self, table: Any) -> bool:
        return list(table) == self.names


class _Globals(dict):  # type: ignore[type-arg]
    def __init__(self, namespace: dict[str, Any], run: Run) -> None:
        super().__init__(__builtins__=_BUILTINS)
        self._namespace, self._run = namespace, run

    def __missing__(self, name: str) -> Any:
        return self._run.global_value(self._namespace, name)


class _Library:
    """Stands for one of PyTorch's Python modules."""

    def __init__(self, library: ModuleType, run: Run) -> None:
        self._library, self._run = library, run

    def __getattr__(self, name: str) -> Any:
        return self._run.outside(getattr(self._library, name))


class _Hidden:
    """Stands for a dict's value that is no constant, and tells nothing about it."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise Opaque

    __setattr__ = __delattr__ = __bool__ = __eq__ = _refuse


class _Factory(_Hidden):
    """Stands for a table that makes activations by their names."""

    def __init__(self, table: dict[str, Any], run: Run) -> None:
        vars(self).update(_table=table, _run=run)

    def __getitem__(self, name: str) -> Any:
        return vars(self)["_run"].made(vars(self)["_table"], name)


class _Object(_Hidden):
    """Stands for the module, or for one inside it, whose call is then a step of its own."""

    def __init__(self, real: nn.Module, prefix: str, run: Run) -> None:
        vars(self).update(_object=(real, prefix), _run=run)

    def __getattr__(self, name: str) -> Any:
        return self._run.attribute(self, name)

    def __call__(self, x: Symbol) -> Symbol:
        return x.derive("call", self._object[1][:-1], x)

    def __iter__(self) -> Any:
        return iter(self._run.members(self))

    def __getitem__(self, name: str) -> Any:
        real = self._object[0]
        if type(real) is not nn.ModuleDict or name not in real:
            raise Opaque
        return self._run.attribute(self, name)
