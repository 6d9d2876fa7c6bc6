"""The MLPs that move onto our kernels.

Adapters, quantizers and hooks may arrive after the swap, so every call looks at the layers again.
"""

from __future__ import annotations

import functools
import re
from typing import Any, Sequence

from torch import Tensor, nn

from apex._core import modes
from apex._fuse.parts.activation import IN_PYTORCH
from apex._fuse.parts.linear import (
    LORA,
    Dense,
    dense_of,
    fit_one_node,
    has_few_tokens,
    has_rule,
    in_dtype,
    is_dense,
    is_linear,
    stored,
)
from apex._fuse.parts.mlp import Dropout, Mlp, casting_formula_of, formula_of, mlp_of
from apex._fuse.rule import Replacement, Rule, Unproven, is_plain, public
from apex._fuse.swap import is_bare, probe

_PLAIN, _GATE, _GATED, _ADAPTED = KERNELS = [
    "apex.fused_dense:fused_feed_forward",
    "apex.fused_dense:gated_activation",
    "apex.fused_dense:gated_mlp",
    "apex.fused_dense:lora_gated_mlp",
]
_GELUS, _RELUS = ("gelu", "gelu_tanh", "quick_gelu"), ("relu", "relu2")
# SiLU without a gate is left alone. Its layers embed a few conditions, too few rows to gain.
PLAIN_NAMES = {**dict.fromkeys(_GELUS, "GELU MLP"), **dict.fromkeys(_RELUS, "ReLU MLP")}
_GATED_NAMES = {**PLAIN_NAMES, **dict.fromkeys(_GELUS, "GeGLU"), "silu": "SwiGLU"}
_MLP_NAME = re.compile("MLP|Mlp|FFN|Intermediate|DenseAct|GatedAct")
_CHANGED = "its formula or its activation has changed, or the activation has a hook"


def _is_idle(layer: Any) -> bool:
    if type(layer) is Dropout:
        return layer.p == 0 or (not layer.training and 0 <= layer.p <= 1)
    drops_nothing = type(layer) is nn.Dropout and not (layer.training and layer.p)
    return (drops_nothing or type(layer) is nn.Identity) and is_bare(layer)


def _dense_of(layer: Any, *call: Any) -> Dense | None:
    return dense_of(layer, *call) if isinstance(layer, nn.Module) else None


def run(mlp: Mlp, x: Tensor) -> Any:
    """Raises `Unproven` before it has called any layer, or not at all."""
    rest: Any = [layer for layer in mlp.rest if not _is_idle(layer)]
    y, rest = (_gated if mlp.is_gated else _plain)(x, mlp, rest)
    for layer in rest:
        y = layer(y)
    return y


def _forward(module: Any, x: Tensor) -> Any:
    formula = formula_of(module)
    if formula is None:
        return _with_casts(module, x)
    mlp = mlp_of(module, formula)
    if mlp is None:
        raise Unproven(_CHANGED)
    return run(mlp, x)


def _with_casts(module: Any, x: Tensor) -> Any:
    """Between layers that all compute in one dtype, a cast can only spare a rounding."""
    formula, dtypes = casting_formula_of(module) or (None, {})
    mlp = formula and mlp_of(module, formula)
    if mlp is None:
        raise Unproven(_CHANGED)
    cast = modes.autocast_dtype(x)
    steps = [step for step in (mlp.first, mlp.up, *mlp.rest) if isinstance(step, nn.Module)]
    layers = [dense_of(s, x.dtype, cast, False) for s in steps if type(s) is not nn.Dropout]
    weights = [layer and stored(layer.weight) for layer in layers]
    key = (x.dtype, cast, *[isinstance(weight, Tensor) and weight.dtype for weight in weights])
    is_one_dtype = all(key[2:]) if cast else set(key[2:]) == {x.dtype}
    if not (is_one_dtype and x.dim() > 1 and all(map(is_bare, steps))):
        raise Unproven("it casts between layers that have hooks, or other dtypes than its input")
    if key not in dtypes:
        dtypes[key] = probe(module, x[:0]).dtype
    return in_dtype(run(mlp, x), dtypes[key])


def _plain(x: Tensor, mlp: Mlp, rest: Sequence[Any]) -> tuple[Any, Any]:
    """The result of as many layers as one node can take, and the layers that are left."""
    cast, few = modes.autocast_dtype(x), has_few_tokens(x)
    first = _dense_of(mlp.first, x.dtype, cast, few)
    is_adapted = isinstance(mlp.first, nn.Module) and has_rule(mlp.first, LORA)
    if first is None and is_adapted and mlp.activation == "gelu_tanh":
        # A reference pass switches the adapters off, and must round once, as the model does.
        return IN_PYTORCH[mlp.activation](mlp.first(x)), rest
    if first is None:
        raise Unproven("its first layer is not a linear one that we read, or has a hook")
    layers, second = [first], _dense_of(rest[0], first.result, cast, few) if rest else None
    if second and second.transposed == first.transposed and second.compute is first.compute:
        layers.append(second)
    # Computing the activation again saves a fifth of a ViT's memory, for 1 to 4% of its time.
    y = public(_PLAIN)(
        in_dtype(x, first.compute),
        [layer[:2] if layer.a is None else layer[:6] for layer in layers],
        activation=mlp.activation,
        recompute=len(layers) == 2,
        transposed=first.transposed,
    )
    return in_dtype(y, layers[-1].result), rest[len(layers) - 1 :]


def _gated(x: Tensor, mlp: Mlp, rest: Sequence[Any]) -> tuple[Any, Any]:
    """The same with a gate."""
    cast, few, up = modes.autocast_dtype(x), has_few_tokens(x), mlp.up
    is_usual = rest and not mlp.shape and not mlp.half
    gate = dense_of(mlp.first, x.dtype, cast, few) if is_usual else None
    if gate is not None:
        layers: Any = [gate] if up is None else [gate, dense_of(up, x.dtype, cast, few)]
        if fit_one_node(layers) and layers[-1].result is gate.result:
            layers.append(_dense_of(rest[0], gate.result, cast, few))
            if fit_one_node(layers):
                y = _one_node(in_dtype(x, gate.compute), layers, mlp.activation)
                return in_dtype(y, layers[-1].result), rest[1:]
    both = [mlp.first(x)] if up is None else [mlp.first(x), up(x)]
    return _gate_of(mlp, *(both[0].chunk(2, -1)[::-1] if mlp.half else both)), rest


def _one_node(x: Tensor, layers: Sequence[Any], activation: str) -> Any:
    gate, down = layers[0], layers[-1]
    if gate.a is None and layers[1].a is None and down.a is None:
        up = layers[1][:2] if len(layers) == 3 else (None, None)
        parameters = gate.weight, up[0], down.weight, gate.bias, up[1], down.bias
        return public(_GATED)(x, *parameters, activation=activation)
    # Only the last adapter reads the gate's output, which is cheap to compute again.
    layers = [layer[:6] for layer in layers]
    return public(_ADAPTED)(x, layers, activation=activation, recompute=True)


def _gate_of(mlp: Mlp, gate: Any, up: Any = None) -> Any:
    if up is None:
        fits = is_plain(gate) and gate.shape[-1] % 2 == 0
    else:
        fits = is_plain(gate) and is_plain(up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)
    if fits:
        return public(_GATE)(gate, up, activation=mlp.activation, **dict(mlp.shape))
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    activate = IN_PYTORCH[mlp.activation]
    if not mlp.shape:
        return activate(gate) * up
    shape = {"alpha": 1, "up_offset": 0, **dict(mlp.shape)}
    limit, alpha = shape["limit"], shape["alpha"]
    up = up.clamp(-limit, limit) + shape["up_offset"]
    return activate(gate.clamp(max=limit) * alpha) / alpha * up


def _any_formula(module: nn.Module) -> Mlp | None:
    """Whether or not it casts."""
    known = casting_formula_of(module)
    return known and known[0]


def _kind(module: nn.Module) -> str | None:
    formula = _any_formula(module)
    mlp = formula and mlp_of(module, formula)
    if mlp and mlp.is_gated:
        return _GATED_NAMES[mlp.activation]
    if mlp and mlp.activation in PLAIN_NAMES and is_dense(mlp.first):
        return PLAIN_NAMES[mlp.activation]
    named = _MLP_NAME.search(type(module).__name__) and "Fused" not in type(module).__name__
    if formula and (named or formula.is_gated):
        raise Unproven(
            "its activation is not one that we fuse there, or one of its layers is not plain"
        )
    if named and any(map(is_linear, module.children())):
        raise Unproven("its forward is not a formula that we know")
    return None


def is_mlp(module: nn.Module) -> bool:
    """Whether it only calls its parts, one on another's result, with activations between."""
    return _any_formula(module) is not None


def is_whole(module: nn.Module) -> bool:
    """Whether it is one of these rules' affair, even where the user has excluded that rule."""
    formula = _any_formula(module)
    return formula is not None and mlp_of(module, formula) is not None


def _offer(name: str, module: nn.Module) -> Replacement | None:
    return Replacement(_forward) if _kind(module) == name else None


RULES = tuple(
    Rule(name, functools.partial(_offer, name), KERNELS)
    for name in ("SwiGLU", "GeGLU", "GELU MLP", "ReLU MLP")
)
