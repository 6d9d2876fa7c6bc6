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

from apex._core import modes
from apex._fuse.parts.linear import Adapted, linear_of
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, Term, given, match, unknown
from apex._fuse.rule import Replacement, Rule, Unproven, public
from apex._fuse.swap import is_bare, probe
from apex._models.libraries import peft

_KERNEL = "apex.fused_dense:lora_linear"


class Formula(NamedTuple):
    parts: Callable[[Any], Any]  # Gives the layer's base, A, B and dropout modules.
    scale: float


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
    return probability if is_bare(dropout) else None


def _layer(module: nn.Module) -> Adapted | None:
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
    return Adapted(*base[:2], a.weight, b.weight, formula.scale, probability, base.transposed)


# By a layer's class and dtypes: whether we compute in a way that may stand for its own.
_verdicts: dict[tuple[Any, ...], bool] = {}


def _keeps_dtypes(module: nn.Module, layer: Adapted, given: torch.dtype, cast: Any) -> bool:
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


def _part(module: nn.Module, dtype: torch.dtype, cast: Any) -> Adapted | None:
    layer = _layer(module)
    return layer if layer is not None and _keeps_dtypes(module, layer, dtype, cast) else None


def _objection(module: nn.Module) -> str | None:
    if _formula(module) is None:
        return peft.why_no_formula(module)
    return (
        "its base or adapter is not a plain linear layer: it is quantized, sharded or hooked, "
        "or the adapter has a bias"
    )


def _forward(module: nn.Module, x: Tensor) -> Any:
    layer = _part(module, x.dtype, modes.autocast_dtype(x))
    if layer is None:
        mixed = "its dtypes need PEFT's own casts; use autocast or bf16"
        raise Unproven(mixed if _layer(module) else _objection(module) or "its formula has changed")
    return public(_KERNEL)(x, *layer[:5], dropout=layer.dropout, transposed=layer.transposed)


def _offer(module: nn.Module) -> Replacement | None:
    if _layer(module) is not None:
        return Replacement(_forward, part=_part)
    reason = _objection(module)
    if reason is not None:
        raise Unproven(reason)
    return None


RULE = Rule("LoRA", _offer, [_KERNEL])
