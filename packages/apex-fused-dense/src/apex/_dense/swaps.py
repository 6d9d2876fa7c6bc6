"""The MLPs that `apex.fuse` moves onto our kernels.

Adapters, quantizers and hooks may arrive after the swap, so every call looks at the layers again.
"""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple, Sequence

from torch import Tensor, nn

from apex._core import compat
from apex._core.activations import activation_name
from apex._core.equivalence import Recognizer
from apex._core.linears import Linear, is_linear, linear_of
from apex._core.swap import Swap, Unproven, is_plain, swap_of
from apex._core.terms import Symbol, Term, given, match, unknown
from apex.fused_dense import (
    fused_dense_gelu_dense_function,
    fused_dense_gelu_function,
    gated_activation,
    gated_mlp,
)

_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}
_MLP_NAME = re.compile("MLP|Mlp|FFN|Intermediate|DenseAct|GatedAct")


class Formula(NamedTuple):
    """The names of an MLP's layers."""

    first: str
    up: str | None  # The same as `first` if that makes the gate's input too, and None if no gate.
    activation: str  # A module's name if `called`, and else the kernels' name for it.
    called: bool
    rest: tuple[str, ...]  # What follows the activation and the gate, in order.


def _call(name: Any, x: Symbol) -> Symbol:
    return x.derive("call", name, x)


def _activated(z: Symbol) -> list[tuple[Symbol, str | None]]:
    return [
        (_call(unknown("activation"), z), None),
        (z.derive("silu", z), "silu"),
        (z.derive("gelu", z), "gelu"),
        (z.derive("gelu", z, approximate="tanh"), "gelu_tanh"),
    ]


_first = _call(unknown("first"), given())
_gate, _up = _first.chunk(2, -1)
# Each way to begin an MLP, its activation unless that is a module, and whether it is packed.
_STARTS = [
    *((a, name, False) for a, name in _activated(_first)),
    *((a * _call(unknown("up"), given()), name, False) for a, name in _activated(_first)),
    *((a * _up, name, True) for a, name in _activated(_gate)),
]


@functools.lru_cache(maxsize=256)
def _interpret(term: Term) -> Formula | None:
    for start, name, packed in _STARTS:
        found = match(start, term)
        if found is not None and found["first"] != found.get("up"):
            up = found["first"] if packed else found.get("up")
            return Formula(found["first"], up, name or found["activation"], name is None, ())
    inner = _interpret(term[2]) if isinstance(term, Term) and term[0] == "call" else None
    return inner and inner._replace(rest=(*inner.rest, term[1]))


_formula = Recognizer(_interpret)


def _part(module: nn.Module, name: str) -> Any:
    return getattr(module, name) if "." not in name else module.get_submodule(name)


def _activation(module: nn.Module, formula: Formula) -> str | None:
    if formula.called:
        return activation_name(_part(module, formula.activation))
    return formula.activation


def _is_idle(layer: Any) -> bool:
    drops_nothing = type(layer) is nn.Dropout and not (layer.training and layer.p)
    return (drops_nothing or type(layer) is nn.Identity) and not compat.call_is_observed(layer)


def _forward(module: Any, x: Tensor) -> Tensor | None:
    formula = _formula(module)
    activation = formula and _activation(module, formula)
    if not (formula and activation):
        return None
    first = _part(module, formula.first)
    rest = [_part(module, name) for name in formula.rest]
    rest = [layer for layer in rest if not _is_idle(layer)]
    if formula.up is None:
        y, rest = _plain(x, linear_of(first), activation, rest)
    else:
        up = None if formula.up == formula.first else _part(module, formula.up)
        y, rest = _gated(x, first, up, activation, rest)
    if y is not None:
        for layer in rest:
            y = layer(y)
    return y


def _plain(
    x: Tensor, first: Linear | None, activation: str, rest: Sequence[Any]
) -> tuple[Any, Any]:
    """The result of as many layers as one node can take, and the layers that are left."""
    if first is None or activation not in _APPROXIMATIONS:
        return None, ()
    options: Any = {"approximate": _APPROXIMATIONS[activation], "transposed": first.transposed}
    second = linear_of(rest[0]) if rest else None
    if second is None or second.transposed != first.transposed:
        return fused_dense_gelu_function(x, *first[:2], **options), rest
    # Computing GELU again saves a fifth of a ViT's memory, for 1 to 4% of its time.
    y = fused_dense_gelu_dense_function(x, *first[:2], *second[:2], recompute=True, **options)
    return y, rest[1:]


def _gated(x: Tensor, first: Any, up: Any, activation: str, rest: Sequence[Any]) -> tuple[Any, Any]:
    """The same with a gate. Without `up`, the first layer makes both of its inputs."""
    if rest:
        layers: Any = [linear_of(layer) for layer in (first, rest[0], up) if layer is not None]
        if all(layer and not layer.transposed for layer in layers):
            weights, biases = ([*column, None][:3] for column in list(zip(*layers))[:2])
            parameters: Any = [column[at] for column in (weights, biases) for at in (0, 2, 1)]
            return gated_mlp(x, *parameters, activation=activation), rest[1:]
        swap = swap_of(first)
        if swap is not None and swap.gated_mlp is not None and up is not None:
            y = swap.gated_mlp(x, first, up, rest[0], activation)
            if y is not None:
                return y, rest[1:]
    return _gate_of(first(x), None if up is None else up(x), activation), rest


def _gate_of(gate: Any, up: Any, activation: str) -> Tensor:
    if up is None:
        fits = is_plain(gate) and gate.shape[-1] % 2 == 0
    else:
        fits = is_plain(gate) and is_plain(up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)
    if fits:
        return gated_activation(gate, up, activation=activation)
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    if activation == "silu":
        return nn.functional.silu(gate) * up  # type: ignore[no-any-return]
    return nn.functional.gelu(gate, approximate=_APPROXIMATIONS[activation]) * up  # type: ignore[no-any-return]


def choose(module: nn.Module) -> Swap | None:
    formula = _formula(module)
    activation = formula and _activation(module, formula)
    if formula and activation and formula.up is not None:
        return Swap("SwiGLU" if activation == "silu" else "GeGLU", _forward)
    if formula and activation in _APPROXIMATIONS and is_linear(_part(module, formula.first)):
        return Swap("GELU MLP", _forward)
    named = _MLP_NAME.search(type(module).__name__) and "Fused" not in type(module).__name__
    if formula and (named or formula.up is not None):
        raise Unproven(
            "its activation is not one that we fuse there, or one of its layers is not plain"
        )
    if named and any(map(is_linear, module.children())):
        raise Unproven("its forward is not one of the known formulas")
    return None
