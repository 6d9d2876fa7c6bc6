"""Hands the memory plan those layers that their model checkpoints itself, as in diffusers."""

from __future__ import annotations

import ast
from typing import Any

import torch
from torch import Tensor, nn

from apex._core.compat.modules import any_has_own_forward
from apex._fuse.proof import source
from apex._fuse.rule import Edit
from apex._fuse.swap import count, fusion_of
from apex._models.libraries import diffusers
from apex._models.tower.memory.plan import RULE


def _objection(layer: nn.Module, args: Any) -> str | None:
    if not (args and isinstance(args[0], Tensor) and args[0].dim() == 3):
        return "a layer's input is not a batch of tokens"
    # The plan works inside these, where weights that they fetch or cast would be gone by backward.
    if any_has_own_forward(layer):
        return "a layer is compiled, or has a forward of its own, as offloading gives it"
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_distributed and any(map(diffusers.may_talk_to_ranks, layer.modules())):
        return "its attention may talk to other ranks, which must all recompute alike"
    return None


def hand_over(function: Any, layer: Any, /, *args: Any) -> Any:
    fusion = fusion_of(layer) if isinstance(layer, nn.Module) else None
    wrapper = fusion and fusion.offers.get(RULE)
    tower = getattr(getattr(wrapper, "call", None), "__self__", None)
    if tower is None:
        return function(layer, *args)
    objection = _objection(layer, args)
    if objection is None:
        return tower.checkpoint(function, layer, *args)
    count(layer, RULE, objection)
    return function(layer, *args)


def _rewrite(definition: ast.FunctionDef, namespace: Any) -> bool:
    """Two towers that take turns in one loop would each count on the same free memory."""
    changed = False
    for loop in ast.walk(definition):
        calls = [
            call
            for call in (ast.walk(loop) if isinstance(loop, ast.For) else ())
            if isinstance(call, ast.Call)
            and source.match(f"self.{diffusers.CHECKPOINTING}", call.func) is not None
        ]
        if len(calls) == 1 and calls[0].args and not calls[0].keywords:
            calls[0].args.insert(0, calls[0].func)
            calls[0].func, changed = source.fill("_apex_hand_over", calls[0]), True
        elif calls:
            return changed
    return changed


EDIT = Edit(_rewrite, (), (hand_over,))
