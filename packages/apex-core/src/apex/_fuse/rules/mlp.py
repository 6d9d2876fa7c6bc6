"""The MLPs that move onto our kernels.

Adapters, quantizers and hooks may arrive after the swap, so every call looks at the layers again.
"""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple, Sequence

from torch import Tensor, nn

from apex._core import modes
from apex._fuse.parts.activation import activation_name
from apex._fuse.parts.linear import (
    Linear,
    dense_of,
    fit_one_node,
    formatted_linear_of,
    has_few_tokens,
    in_dtype,
    is_linear,
)
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, Term, given, match, unknown
from apex._fuse.rule import Replacement, Rule, Unproven, is_plain, public
from apex._fuse.swap import is_bare

_GELU, _GELU_PAIR, _GATE, _GATED, _ADAPTED = _KERNELS = [
    "apex.fused_dense:fused_dense_gelu_function",
    "apex.fused_dense:fused_dense_gelu_dense_function",
    "apex.fused_dense:gated_activation",
    "apex.fused_dense:gated_mlp",
    "apex.fused_dense:lora_gated_mlp",
]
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
    return (drops_nothing or type(layer) is nn.Identity) and is_bare(layer)


def _forward(module: Any, x: Tensor) -> Any:
    formula = _formula(module)
    activation = formula and _activation(module, formula)
    if not (formula and activation):
        raise Unproven("its formula or its activation has changed, or the activation has a hook")
    first = _part(module, formula.first)
    rest = [_part(module, name) for name in formula.rest]
    rest = [layer for layer in rest if not _is_idle(layer)]
    if formula.up is None:
        y, rest = _plain(x, formatted_linear_of(first), activation, rest)
    else:
        up = None if formula.up == formula.first else _part(module, formula.up)
        y, rest = _gated(x, first, up, activation, rest)
    for layer in rest:
        y = layer(y)
    return y


def _plain(
    x: Tensor, first: Linear | None, activation: str, rest: Sequence[Any]
) -> tuple[Any, Any]:
    """The result of as many layers as one node can take, and the layers that are left."""
    if first is None or activation not in _APPROXIMATIONS:
        raise Unproven("its first layer is not a plain linear one before GELU, or has a hook")
    options: Any = {"approximate": _APPROXIMATIONS[activation], "transposed": first.transposed}
    second = formatted_linear_of(rest[0]) if rest else None
    if second is None or second.transposed != first.transposed:
        return public(_GELU)(x, *first[:2], **options), rest
    # Computing GELU again saves a fifth of a ViT's memory, for 1 to 4% of its time.
    y = public(_GELU_PAIR)(x, *first[:2], *second[:2], recompute=True, **options)
    return y, rest[1:]


def _gated(x: Tensor, first: Any, up: Any, activation: str, rest: Sequence[Any]) -> tuple[Any, Any]:
    """The same with a gate. Without `up`, the first layer makes both of its inputs."""
    cast, few = modes.autocast_dtype(x), has_few_tokens(x)
    gate = dense_of(first, x.dtype, cast, few) if rest else None
    if gate is not None:
        layers: Any = [gate] if up is None else [gate, dense_of(up, x.dtype, cast, few)]
        if fit_one_node(layers) and layers[-1].result is gate.result:
            layers.append(dense_of(rest[0], gate.result, cast, few))
            if fit_one_node(layers):
                y = _one_node(in_dtype(x, gate.compute), layers, activation)
                return in_dtype(y, layers[-1].result), rest[1:]
    return _gate_of(first(x), None if up is None else up(x), activation), rest


def _one_node(x: Tensor, layers: Sequence[Any], activation: str) -> Any:
    gate, down = layers[0], layers[-1]
    if gate.a is None and layers[1].a is None and down.a is None:
        up = layers[1][:2] if len(layers) == 3 else (None, None)
        parameters = gate.weight, up[0], down.weight, gate.bias, up[1], down.bias
        return public(_GATED)(x, *parameters, activation=activation)
    # Only the last adapter reads the gate's output, which is cheap to compute again.
    layers = [layer[:6] for layer in layers]
    return public(_ADAPTED)(x, layers, activation=activation, recompute=True)


def _gate_of(gate: Any, up: Any, activation: str) -> Tensor:
    if up is None:
        fits = is_plain(gate) and gate.shape[-1] % 2 == 0
    else:
        fits = is_plain(gate) and is_plain(up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)
    if fits:
        return public(_GATE)(gate, up, activation=activation)  # type: ignore[no-any-return]
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    if activation == "silu":
        return nn.functional.silu(gate) * up  # type: ignore[no-any-return]
    return nn.functional.gelu(gate, approximate=_APPROXIMATIONS[activation]) * up  # type: ignore[no-any-return]


def _kind(module: nn.Module) -> str | None:
    formula = _formula(module)
    activation = formula and _activation(module, formula)
    if formula and activation and formula.up is not None:
        return "SwiGLU" if activation == "silu" else "GeGLU"
    if formula and activation in _APPROXIMATIONS and is_linear(_part(module, formula.first)):
        return "GELU MLP"
    named = _MLP_NAME.search(type(module).__name__) and "Fused" not in type(module).__name__
    if formula and (named or formula.up is not None):
        raise Unproven(
            "its activation is not one that we fuse there, or one of its layers is not plain"
        )
    if named and any(map(is_linear, module.children())):
        raise Unproven("its forward is not a formula that we know")
    return None


def is_mlp(module: nn.Module) -> bool:
    """Whether it only calls its parts, one on another's result, with activations between."""
    return _formula(module) is not None


def _offer(name: str, module: nn.Module) -> Replacement | None:
    return Replacement(_forward) if _kind(module) == name else None


RULES = tuple(
    Rule(name, functools.partial(_offer, name), _KERNELS)
    for name in ("SwiGLU", "GeGLU", "GELU MLP")
)
