"""Moves LoRA layers, such as PEFT's, onto one autograd node each.

Each call first proves what the layer's `forward` computes in its present state. So a layer whose
adapters are merged, disabled, several or of another kind, or whose parts have hooks, runs its own
`forward`. The base is a plain linear layer or a four-bit one.
"""

from __future__ import annotations

import functools
from operator import attrgetter
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._fuse.parts.linear import (
    FOUR_BITS,
    LORA,
    Dense,
    dense_of,
    has_few_tokens,
    has_rule,
    in_dtype,
    linear_of,
    stored,
)
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, Term, given, match, unknown
from apex._fuse.rule import Replacement, Rule, Unproven, public
from apex._fuse.swap import is_bare, probe
from apex._models.libraries import bitsandbytes, peft
from apex._models.rules.four_bit import FEW_TOKENS

_KERNEL = "apex.fused_dense:lora_linear"
_NOT_PLAIN = (
    "its base or adapter is not a linear layer that we read: it has another format, is sharded, "
    "hooked or excluded, or the adapter has a bias"
)
_OWN_CASTS = "its dtypes need PEFT's own casts; use autocast or bf16"


class Formula(NamedTuple):
    parts: Callable[[Any], Any]  # Gives the layer's base, A, B and dropout modules.
    scale: float


def _call(name: str, x: Symbol) -> Symbol:
    return x.derive("call", unknown(name), x)


_ADAPTER = _call("b", _call("a", _call("dropout", given())))
_BASE = _call("base", given())
_LORA, _CLONING = (base + _ADAPTER * unknown("scale") for base in (_BASE, _BASE.clone()))


@functools.lru_cache(maxsize=256)
def _interpret(term: Term) -> Formula | None:
    found = match(_LORA, term) or match(_CLONING, term)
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


def _adapter(a: Any, b: Any, dropout: Any) -> tuple[Tensor, Tensor, float] | None:
    a, b, probability = linear_of(a), linear_of(b), _probability(dropout)
    if a is None or b is None or probability is None:
        return None
    if a.bias is not None or b.bias is not None or a.transposed or b.transposed:
        return None
    return a.weight, b.weight, probability


def _result(
    module: Any, base: Any, below: Dense, a: Tensor, b: Tensor, given: Any, cast: Any
) -> Any:
    """The dtype of the layer's result, or None if our casts may not stand for its own."""
    if torch.float64 in (given, a.dtype, b.dtype) and not given is a.dtype is b.dtype:
        return None
    x = a.new_empty((0, a.shape[1]), dtype=given)
    if isinstance(stored(below.weight), Tensor):
        return below.result if probe(module, x).dtype is below.result else None
    # Without a loss scale, which only autocast's users have, the adapter's gradients would vanish.
    if not cast and below.compute is torch.float16 and given is not torch.float16:
        return None
    vars(base)["forward"] = bitsandbytes.stand_in(base)
    try:
        return probe(module, x).dtype
    finally:
        del vars(base)["forward"]


_results: dict[tuple[Any, ...], Any] = {}  # By a layer's class and dtypes.


def _layer(module: nn.Module, dtype: torch.dtype, cast: Any, few: bool) -> Dense:
    formula = _formula(module)
    if formula is None:
        raise Unproven(peft.why_no_formula(module) or "its formula has changed")
    base, *others = formula.parts(module)
    below = dense_of(base, dtype, cast, few)
    if below is None and has_rule(base, FOUR_BITS):
        raise Unproven(FEW_TOKENS if few else "its four-bit base has a hook, or cannot be read")
    adapter = _adapter(*others)
    if below is None or below.a is not None or adapter is None:
        raise Unproven(_NOT_PLAIN)
    a, b, dropout = adapter
    weight, bias, *_, transposed, compute, _ = below
    own = stored(weight)
    key = (type(module), dtype, cast, type(own), own.dtype, compute, a.dtype, b.dtype)
    if key not in _results:
        try:
            _results[key] = _result(module, base, below, a, b, dtype, cast)
        except RuntimeError:
            raise Unproven(_OWN_CASTS) from None
    result = _results[key]
    if result is None:
        raise Unproven(_OWN_CASTS)
    return Dense(weight, bias, a, b, formula.scale, dropout, transposed, compute, result)


def _part(module: nn.Module, dtype: torch.dtype, cast: Any, few: bool) -> Dense | None:
    try:
        return _layer(module, dtype, cast, few)
    except Unproven:
        return None


def _forward(module: nn.Module, x: Tensor) -> Tensor:
    layer = _layer(module, x.dtype, modes.autocast_dtype(x), has_few_tokens(x))
    x = in_dtype(x, layer.compute)
    y = public(_KERNEL)(x, *layer[:5], dropout=layer.dropout, transposed=layer.transposed)
    return in_dtype(y, layer.result)


def _offer(module: nn.Module) -> Replacement | None:
    formula = _formula(module)
    if formula is None:
        reason = peft.why_no_formula(module)
        if reason is not None:
            raise Unproven(reason)
        return None
    base, *others = formula.parts(module)
    if not (has_rule(base, FOUR_BITS) or linear_of(base)) or _adapter(*others) is None:
        raise Unproven(_NOT_PLAIN)
    return Replacement(_forward, part=_part)


RULE = Rule(LORA, _offer, [_KERNEL])
