"""Recognizes an MLP by its formula, and tells which layers it has now."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Iterator, NamedTuple

from torch import Tensor, nn

from apex._fuse.parts.activation import activation_name, spellings
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, Term, given, match, unknown
from apex._fuse.swap import is_bare


class Dropout(NamedTuple):
    """A call of the function, as a step."""

    p: float
    training: bool

    def __call__(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, self.p, self.training)


class Mlp(NamedTuple):
    """Its layers are names in a formula, and modules in what `mlp_of` gives."""

    first: Any
    activation: Any  # The kernels' name for it.
    rest: tuple[Any, ...] = ()  # What follows the activation and the gate, in order.
    up: Any = None
    # Where the first layer makes both inputs of a gate, the half that is activated.
    half: int | None = None
    shape: tuple[tuple[str, float], ...] = ()  # More arguments of `gated_activation`.
    module: str | None = None  # In a formula, the module that is the activation, if one is.

    @property
    def is_gated(self) -> bool:
        return self.up is not None or self.half is not None


def _call(name: str, x: Symbol) -> Symbol:
    return x.derive("call", unknown(name), x)


def _activated(z: Symbol) -> Iterator[tuple[Symbol, str | None]]:
    yield _call("module", z), None
    yield from spellings(z)


@functools.lru_cache(maxsize=None)
def _starts() -> list[tuple[Symbol, str | None, int | None]]:
    """Each way to begin an MLP, its activation unless that is a module, and its `half`."""
    first, limit = _call("first", given()), unknown("limit")
    low, high = first.chunk(2, -1)
    starts: list[Any] = [(h, name, None) for h, name in _activated(first)]
    for gate, up, half in ((first, _call("up", given()), None), (low, high, 0), (high, low, 1)):
        starts += [(h * up, name, half) for h, name in _activated(gate)]
        gate, up = gate.clamp(None, limit), up.clamp(unknown("floor"), limit)
        scaled = gate * (gate * unknown("alpha")).sigmoid(), "silu"
        for (h, name), factor in itertools.product(
            (scaled, *_activated(gate)), (up, up + unknown("up_offset"))
        ):
            starts.append((h * factor, name, half))
    return starts


def _shape(found: dict[str, Any]) -> tuple[tuple[str, float], ...] | None:
    shape = {key: found[key] for key in ("limit", "alpha", "up_offset") if key in found}
    if not all(type(value) in (int, float) and math.isfinite(value) for value in shape.values()):
        return None
    is_even = not shape or found["floor"] == -shape["limit"] <= 0
    return tuple(shape.items()) if is_even and shape.get("alpha", 1) > 0 else None


@functools.lru_cache(maxsize=256)
def _interpret(term: Any) -> Mlp | None:
    for start, name, half in _starts():
        found = match(start, term)
        shape = _shape(found) if found else None
        if found and shape is not None and found["first"] != found.get("up"):
            return Mlp(found["first"], name, (), found.get("up"), half, shape, found.get("module"))
    if not isinstance(term, Term):
        return None
    if term[0] == "call":
        inner, step = _interpret(term[2]), term[1]
    elif term[0] == "dropout" and len(term) == 5 and Term not in map(type, term[2:]):
        inner, step = _interpret(term[1]), Dropout(*term[2:4])
    else:
        return None
    return inner and inner._replace(rest=(*inner.rest, step))


_exact = Recognizer(_interpret)


def _with_dtypes(term: Term) -> tuple[Mlp, dict[Any, Any]] | None:
    formula = _interpret(term)
    return formula and (formula, {})


# For an MLP that casts, its formula and a place for the dtypes of its results.
casting_formula_of = Recognizer(_with_dtypes, casts=True)


def formula_of(module: nn.Module) -> Mlp | None:
    """None for an MLP that casts."""
    return _exact(module)


def _part(module: nn.Module, name: Any) -> Any:
    if type(name) is not str:
        return name
    return getattr(module, name) if "." not in name else module.get_submodule(name)


def mlp_of(module: nn.Module, formula: Mlp) -> Mlp | None:
    """The layers behind a formula. None if the kernels lack its activation, or that has a hook."""
    first, called = _part(module, formula.first), _part(module, formula.module)
    activation = formula.activation or activation_name(called)
    rest = tuple([_part(module, name) for name in formula.rest])
    if activation is not None:
        return Mlp(first, activation, rest, _part(module, formula.up), *formula[4:6])
    # It may be a chain whose first link is a module with a layer and its activation.
    inner = None if formula.is_gated or not is_bare(first) else _exact(first)
    found = inner and mlp_of(first, inner)
    return found and found._replace(rest=(*found.rest, called, *rest))
