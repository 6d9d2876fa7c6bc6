"""Moves LoRA layers, such as PEFT's, onto one autograd node each.

Each call first proves what the layer's `forward` computes in its present state. So a layer whose
adapters are merged, disabled, several or of another kind, or whose parts have hooks or quantized
weights, runs its own `forward`.
"""

from __future__ import annotations

import functools
from operator import attrgetter
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from apex._core import compat, modes
from apex._core.equivalence import Recognizer
from apex._core.linears import linear_of
from apex._core.swap import Swap, Unproven, probe, swap_of
from apex._core.terms import Symbol, Term, given, match, unknown
from apex._models.others import public

_LINEAR = "apex.fused_dense:lora_linear"
_GATED_MLP = "apex.fused_dense:lora_gated_mlp"


class Formula(NamedTuple):
    parts: Callable[[Any], Any]  # Gives the layer's base, A, B and dropout modules.
    scale: float


class Layer(NamedTuple):
    """The first five are what our functions take."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor
    b: Tensor
    scale: float
    dropout: float
    transposed: bool


def _call(name: str, x: Symbol) -> Symbol:
    return x.derive("call", unknown(name), x)


_ADAPTER = _call("b", _call("a", _call("dropout", given())))
_LORA = _call("base", given()) + _ADAPTER * unknown("scale")


@functools.lru_cache(maxsize=256)
def _interpret(term: Term) -> Formula | None:
    found = match(_LORA, term)
    if found is None or type(found["scale"]) not in (int, float):
        return None
    return Formula(attrgetter(*[found[n] for n in ("base", "a", "b", "dropout")]), found["scale"])


_formula = Recognizer(_interpret, casts=True)


def _probability(dropout: Any) -> float | None:
    if type(dropout) is nn.Identity:
        probability = 0.0
    elif type(dropout) is nn.Dropout and not dropout.inplace:
        probability = dropout.p if dropout.training else 0.0
    else:
        return None
    return None if compat.call_is_observed(dropout) else probability


def _layer(module: nn.Module) -> Layer | None:
    formula = _formula(module)
    if formula is None:
        return None
    *linears, dropout = formula.parts(module)
    base, a, b = map(linear_of, linears)
    probability = _probability(dropout)
    if base is None or a is None or b is None or probability is None:
        return None
    if a.bias is not None or b.bias is not None or a.transposed or b.transposed:
        return None
    return Layer(*base[:2], a.weight, b.weight, formula.scale, probability, base.transposed)


# By a layer's class and dtypes: whether we compute in a way that may stand for its own.
_verdicts: dict[tuple[Any, ...], bool] = {}


def _keeps_dtypes(module: nn.Module, layer: Layer, given: torch.dtype, cast: Any) -> bool:
    """Whether the layer takes such an input under this autocast, and answers as we would."""
    adapters = (layer.a.dtype, layer.b.dtype)
    key = (type(module), given, cast, layer.weight.dtype, adapters)
    if key not in _verdicts:
        x = layer.weight.new_empty((0, layer.a.shape[1]), dtype=given)
        try:
            alike = probe(module, x).dtype is (cast or given)
        except RuntimeError:
            return False
        # Wider adapters are rounded to the input's dtype. Without a loss scale, which only
        # autocast's users have, their gradients would vanish in fp16.
        _verdicts[key] = alike and bool(cast or given is torch.bfloat16 or adapters == (given,) * 2)
    return _verdicts[key]


def _forward(module: nn.Module, x: Tensor) -> Tensor | None:
    layer = _layer(module)
    if layer is None or not _keeps_dtypes(module, layer, x.dtype, modes.autocast_dtype(x)):
        return None
    y: Tensor = public(_LINEAR)(x, *layer[:5], dropout=layer.dropout, transposed=layer.transposed)
    return y


def parameters(module: nn.Module, dtype: torch.dtype, cast: Any) -> tuple[Any, ...] | None:
    """For a node of several layers: what stands for a call of `module` on an input of `dtype`."""
    ours = is_swapped(module) and not compat.call_is_observed(module)
    layer = _layer(module) if ours else None
    if layer is None or layer.dropout or layer.transposed:
        return None
    return layer[:5] if _keeps_dtypes(module, layer, dtype, cast) else None


def _gated_mlp(x: Tensor, gate: Any, up: Any, down: Any, activation: str) -> Tensor | None:
    cast, layers = modes.autocast_dtype(x), []
    for module, dtype in ((gate, x.dtype), (up, x.dtype), (down, cast or x.dtype)):
        layers.append(parameters(module, dtype, cast))
        if layers[-1] is None:
            return None
    # Only the last adapter reads the gate's output, which is cheap to compute again.
    y: Tensor = public(_GATED_MLP)(x, layers, activation=activation, recompute=True)
    return y


_SWAP = Swap("LoRA", _forward, gated_mlp=_gated_mlp)


def is_swapped(module: nn.Module) -> bool:
    return swap_of(module) is _SWAP


def choose(module: nn.Module) -> Swap | None:
    if _layer(module) is not None:
        public(_LINEAR)
        return _SWAP
    if _formula(module) is not None:
        raise Unproven(
            "its base or adapter is not a plain linear layer: it is quantized, sharded or hooked, "
            "or the adapter has a bias"
        )
    if isinstance(getattr(module, "lora_A", None), nn.ModuleDict):
        raise Unproven("it does not apply exactly one plain adapter now, unmerged")
    return None
