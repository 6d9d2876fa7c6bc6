"""Recognizes how experts turn their first layer's outputs into their second layer's inputs."""

from __future__ import annotations

import math
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from apex._fuse.parts.activation import activation_name, spellings
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Term, given, match, term_of, unknown
from apex._fuse.rule import Unproven

_GATE, _UP = unknown("gate"), unknown("up")
_PRODUCTS = [
    (_GATE.derive("call", unknown("module"), _GATE) * _UP, None),
    (_GATE * (_GATE * unknown("alpha")).sigmoid() * _UP, "silu"),
    *((formula * _UP, name) for formula, name in spellings(_GATE)),
]
_INTERLEAVED = {
    term_of(tuple(given().chunk(2, -1))): False,
    term_of((given()[..., ::2], given()[..., 1::2])): True,
}


class Gate(NamedTuple):
    """The arguments of `fused_experts` of these names."""

    activation: Any
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _clamped(term: Any) -> tuple[Any, Any, Any]:
    """What a term clamps, if anything, and from which side to which."""
    if not isinstance(term, Term) or term[0] != "clamp":
        return term, None, None
    sides: dict[str, Any] = {}
    for name, side in zip(("min", "max"), term[2:]):
        sides.update(
            [side[1:]] if isinstance(side, Term) and side[0] == "keyword" else [(name, side)]
        )
    return term[1], sides.get("min"), sides.get("max")


def _interpret(term: Term) -> tuple[Gate, str | None] | None:
    """With the path of the module that is the activation, if one is."""
    for formula, name in _PRODUCTS:
        found = match(formula, term)
        if found is None:
            continue
        up, offset, alpha = found["up"], 0.0, found.get("alpha", 1.0)
        if isinstance(up, Term) and up[0] == "add" and len(up) == 3:
            up, offset = sorted(up[1:], key=_is_number)
        (gate, floor, limit), (up, low, high) = _clamped(found["gate"]), _clamped(up)
        interleaved = _INTERLEAVED.get(term_of((gate, up)))
        if limit is not None and not (_is_number(limit) and limit >= 0):
            continue
        alike = (floor, low, high) == (None, None if limit is None else -limit, limit)
        if interleaved is not None and alike and _is_number(offset) and _is_number(alpha):
            gate = Gate(name, interleaved, limit, alpha, offset)
            return (gate, found.get("module")) if alpha > 0 else None
    return None


_formula = Recognizer(_interpret, casts=True)


def plain_gate(activation: Any) -> Gate:
    """`activation(gate) * up`, of the two halves."""
    name = activation_name(activation)
    if name is None:
        raise Unproven("its act_fn is none of our kernels' activations, or has a hook")
    return Gate(name)


def gate_of(module: nn.Module, method: Any) -> Gate | None:
    """What `method(module, both)` computes, if it is a gate of ours."""
    gate, path = _formula(module, method) or (None, None)
    if gate is None or path is None:
        return gate
    return gate._replace(activation=plain_gate(attrgetter(path)(module)).activation)
