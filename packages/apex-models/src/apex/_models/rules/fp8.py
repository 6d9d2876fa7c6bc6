"""Marks the linear layers whose products may run in FP8, and runs those that no other rule joins.

They are the layers inside a list of like layers, which leaves out a model's head, but for routers
and adapters. Every call reads the weights, so any write to one takes effect at once.
"""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any, Collection, Iterator

import torch
from torch import Tensor, nn

from apex._fuse.options import Options
from apex._fuse.parts.linear import FP8, fp8_pause, has_rule, parameters_of
from apex._fuse.report import FuseReport
from apex._fuse.rule import Replacement, Rule, Unproven, Wrapper, is_plain, public
from apex._fuse.swap import fusion_of
from apex._models.libraries import bitsandbytes, peft
from apex._models.rules.fp8_weights import FP8_WEIGHT, Weights
from apex._models.tower import tower

_KERNEL = "apex.fused_dense:fused_dense_function"
_LISTS = (nn.ModuleList, nn.ModuleDict)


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
    return len(module) if isinstance(module, _LISTS) else vars(module).get("num_experts")


def _candidates(parent: nn.Module, counts: frozenset[Any] = frozenset()) -> Iterator[nn.Module]:
    """A router has one output for each of the experts that it, a parent or their children count."""
    children = peft.children_but_adapters(parent)
    if isinstance(parent, _LISTS):  # These may be the experts themselves.
        counts = frozenset()
    else:
        counts |= {count for count in map(_experts, [parent, *children]) if type(count) is int}
    for child in children:
        if getattr(child, "out_features", -1) not in counts:
            yield child
            yield from _candidates(child, counts)


def _eligible(model: nn.Module) -> list[nn.Module]:
    """Several heads, as for several tokens ahead, may form a list of like layers too."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    words = getattr(config, "vocab_size", None)
    modules = (m for layers in tower.find(model) for layer in layers for m in _candidates(layer))
    return [module for module in modules if getattr(module, "out_features", -1) != words]


def _can_gain(module: nn.Module, always: bool) -> bool:
    linear = None if bitsandbytes.is_four_bit(module) else parameters_of(module)
    if linear is None:
        return bitsandbytes.is_four_bit(module)
    return bool(public(FP8_WEIGHT)(linear.weight, always).least_tokens() < math.inf)


def _earlier_choice(model: nn.Module, exclude: Collection[str]) -> Any:
    """It must not spread to other layers."""
    marked = [module for module in model.modules() if has_rule(module, FP8)]
    if not marked or FP8 in exclude:
        return False
    choice, *others = {fusion_of(module).options.fp8 for module in marked}  # type: ignore[union-attr]
    named = dict(model.named_modules(remove_duplicate=False))
    known = {*marked, *(m for name in named.keys() & exclude for m in named[name].modules())}
    if others or any(_can_gain(m, choice == "always") for m in _eligible(model) if m not in known):
        raise ValueError(
            "only a part of this model has been fused with FP8, or its parts differ in that. "
            "Pass fp8=True or fp8=False, and name in exclude what is to stay out of it"
        )
    return choice


def settled(target: Any, model: nn.Module, options: Options, given: Any) -> Options:
    """The options with their `fp8`, for a call that has been `given` this one."""
    choice = _earlier_choice(model, options.exclude or ()) if given is None else given
    if choice and getattr(getattr(target, "args", None), "precompute_ref_log_probs", False):
        raise ValueError(
            "fp8 cannot be used with precompute_ref_log_probs=True: the reference's scores would "
            "not be rounded as the model's are, which shifts every reward. Switch one of them off"
        )
    return options._replace(fp8=choice)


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
    try:
        objection = None if weights.always else _why_not_here(model)
    except Unproven as reason:
        objection = str(reason)
    objection = objection or ("the model has no list of like layers" * (not any(tower.find(model))))
    if objection:
        report.notes.append(f"fp8={options.fp8!r} does nothing here: {objection}")
        warnings.warn(report.notes[-1], stacklevel=6)
        return []
    inside = set(map(id, _eligible(model)))
    mark = _Mark()
    mark.part = weights.formatted

    def offer(module: nn.Module) -> Replacement | Wrapper | None:
        is_coded = bitsandbytes.is_four_bit(module)
        linear = parameters_of(module) if id(module) in inside and not is_coded else None
        if linear is None:
            return mark if is_coded and id(module) in inside else None
        if not _can_gain(module, weights.always):
            raise Unproven("it is too narrow to gain from FP8, or a width is no multiple of 16")
        weights.add(module, linear.weight)
        return Replacement(functools.partial(_forward, weights), part=weights.formatted)

    return [Rule(FP8, offer, [_KERNEL, FP8_WEIGHT])]
