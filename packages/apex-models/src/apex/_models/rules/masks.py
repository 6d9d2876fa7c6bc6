"""Spares a transformers model from waiting for the GPU while it builds its causal mask.

The mask's builder looks in `position_ids` for sequences that were packed into one row, and waits
for the answer. Where the model has just made those positions with `arange`, there are none. The
builder then gets no positions, which means one sequence in each row. Without a padding mask or a
cache either, its result is always the same, so one look at it serves all later calls.
"""

from __future__ import annotations

import ast
from typing import Any

from torch import Tensor, nn

from apex._core.compat.tensors import version_of
from apex._fuse.proof import source
from apex._fuse.proof.symbolic import CONSTANTS
from apex._fuse.rule import Edit, Rule, is_plain
from apex._fuse.swap import count
from apex._models.libraries import transformers

_NAME = "mask without a wait"
_SIZES_ONLY = ("inputs_embeds", "input_embeds")  # The builder reads no value of these.
_COUNTING = "position_ids = torch.arange(LENGTH, device=DEVICE) + PAST"
_FINISHINGS = (
    "position_ids = position_ids.unsqueeze(0)",
    "position_ids = position_ids.unsqueeze(0).repeat(BATCH, 1)",
    "position_ids = position_ids.view(1, 1, -1).expand(AXES, BATCH, -1)",
)
_MOST_MASKS = 256
_memories: dict[Any, dict[Any, Any]] = {}


def _remember(builder: Any, kwargs: dict[str, Any], mask: Any) -> None:
    """Mark `mask`, if it follows from its shape and from constants alone."""
    options = {name: value for name, value in kwargs.items() if name not in _SIZES_ONLY}
    config = options.pop("config", None)
    if config is None or not all(type(value) in CONSTANTS for value in options.values()):
        return
    maker = transformers.mask_maker(config)  # A user's own may give another result each time.
    if maker is None or not is_plain(mask) or mask.is_inference():
        return
    settings = [item for item in vars(config).items() if type(item[1]) in CONSTANTS]
    key = (builder, maker, mask.shape, mask.dtype, *options.items(), *settings)
    if len(_memories) == _MOST_MASKS:
        _memories.clear()
    vars(mask)["_apex_memory"] = (_memories.setdefault(key, {}), id(mask), version_of(mask))


def memory_of(mask: Tensor) -> dict[Any, Any] | None:
    """A place for what is known of all masks like this one, if it is marked and unwritten."""
    mark = getattr(mask, "_apex_memory", None)
    return mark[0] if mark and mark[1:] == (id(mask), version_of(mask)) else None


def is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Tensor) and value.dim() == 0)


def without_positions(model: nn.Module, builder: Any, counted: Any) -> Any:
    """`builder`, but blind to the positions `counted`, if the model has made any."""

    def build(*args: Any, **kwargs: Any) -> Any:
        given: Any = kwargs.get("position_ids")
        # Of positions with several axes, it gets the first.
        is_first = counted.dim() == 3 and is_plain(given) and given.is_set_to(counted[0])
        if given is counted or is_first:
            kwargs["position_ids"] = None
        mask = builder(*args, **kwargs)
        if not args:
            _remember(builder, kwargs, mask)
        return mask

    if counted is None or not transformers.is_mask_builder(builder):
        count(model, _NAME, "it is given positions, or its mask's builder has been replaced")
        return builder
    count(model, _NAME)
    return build


def _rewrite(definition: ast.FunctionDef, namespace: dict[str, Any]) -> bool:
    def is_builder(node: ast.AST) -> bool:
        if not isinstance(node, ast.Name) or node.id not in transformers.MASK_BUILDERS:
            return False
        return transformers.is_mask_builder(namespace.get(node.id))

    builders = list(filter(is_builder, ast.walk(definition)))
    for block in source.blocks(definition) if builders else ():
        found = (len(block) > 1 and source.match(_COUNTING, block[-2])) or {}
        counts = isinstance(found.get("PAST"), ast.Name) and found["PAST"].id != "position_ids"
        if counts and any(source.match(each, block[-1]) is not None for each in _FINISHINGS):
            template = "_apex_counted = position_ids if _apex_is_number(PAST) else None"
            block.append(source.fill(template, block[-1], **found))
            definition.body.insert(0, source.fill("_apex_counted = None", definition))
            for name in builders:
                template = "_apex_without_positions(self, BUILDER, _apex_counted)"
                source.replace(definition, name, source.fill(template, name, BUILDER=name))
            return True
    return False


def _offer(module: nn.Module) -> Edit | None:
    has_layers = any(isinstance(child, nn.ModuleList) for child in module.children())
    return Edit(_rewrite, (), (is_number, without_positions)) if has_layers else None


RULE = Rule(_NAME, _offer)
