"""Marks the linear layers whose products may run in FP8, and runs those that no other rule joins.

They are the layers inside a list of like layers, which leaves out a model's head, but for routers
and adapters. Every call reads the weights, so any write to one takes effect at once.
"""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from apex._fuse.options import Options
from apex._fuse.parts.linear import FP8, fp8_pause, parameters_of
from apex._fuse.report import FuseReport
from apex._fuse.rule import Replacement, Rule, Unproven, Wrapper, is_plain, public
from apex._models.libraries import bitsandbytes, peft
from apex._models.rules.fp8_weights import FP8_WEIGHT, Weights
from apex._models.tower import tower

_KERNEL = "apex.fused_dense:fused_dense_function"


class _Mark(Wrapper):
    """Leaves a four-bit layer to its own rule."""

    part: Any


def _forward(weights: Weights, module: nn.Module, x: Tensor) -> Any:
    linear = parameters_of(module)
    if linear is None:
        raise Unproven("it is no longer a plain linear layer, or its weight is sharded")
    weight = public(FP8_WEIGHT)(linear.weight, weights.always)
    objection = "FP8 is paused for a proof" if fp8_pause.is_on else weight.objection(x)
    if objection is not None:
        raise Unproven(objection)
    weight.copy = weights.copy_for(module, weight, x)
    return public(_KERNEL)(x, weight, linear.bias, transposed=linear.transposed)


def _experts(module: nn.Module) -> Any:
    return len(module) if isinstance(module, nn.ModuleList) else vars(module).get("num_experts")


def _candidates(parent: nn.Module, counts: frozenset[Any] = frozenset()) -> Iterator[nn.Module]:
    """A router has one output for each of the experts beside it, or beside one of its parents."""
    children = peft.children_but_adapters(parent)
    counts = counts.union(count for count in map(_experts, children) if type(count) is int)
    for child in children:
        if getattr(child, "out_features", -1) not in counts:
            yield child
            yield from _candidates(child, frozenset() if _experts(child) else counts)


def _why_not_here(model: nn.Module) -> str | None:
    """A model that is not on a GPU yet may still move to one."""
    on_gpu = [weight for weight in model.parameters() if is_plain(weight)]
    if not on_gpu and torch.cuda.is_available():
        return None
    return public(FP8_WEIGHT).lack(on_gpu[0] if on_gpu else torch.empty(0, device="cpu"))  # type: ignore[no-any-return]


def rules_for(model: nn.Module, options: Options, report: FuseReport) -> list[Rule]:
    if not options.fp8:
        return []
    weights = Weights(options)
    layers = [layer for each in tower.find(model) for layer in each]
    try:
        objection = None if weights.always else _why_not_here(model)
    except Unproven as reason:
        objection = str(reason)
    objection = objection or ("the model has no list of like layers" * (not layers))
    if objection:
        report.notes.append(f"fp8={options.fp8!r} does nothing here: {objection}")
        warnings.warn(report.notes[-1], stacklevel=6)
        return []
    # Several heads, as for several tokens ahead, may form such a list too.
    words = getattr(getattr(model, "config", None), "vocab_size", None)
    modules = (module for layer in layers for module in _candidates(layer))
    inside = {id(module) for module in modules if getattr(module, "out_features", -1) != words}
    mark = _Mark()
    mark.part = weights.formatted

    def offer(module: nn.Module) -> Replacement | Wrapper | None:
        is_coded = bitsandbytes.is_four_bit(module)
        linear = parameters_of(module) if id(module) in inside and not is_coded else None
        if linear is None:
            return mark if is_coded and id(module) in inside else None
        if public(FP8_WEIGHT)(linear.weight, weights.always).least_tokens() == math.inf:
            raise Unproven("it is too narrow to gain from FP8, or a width is no multiple of 16")
        weights.add(module, linear.weight)
        return Replacement(functools.partial(_forward, weights), part=weights.formatted)

    return [Rule(FP8, offer, [_KERNEL, FP8_WEIGHT])]
