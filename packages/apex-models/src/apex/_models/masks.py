"""Spares a transformers model from waiting for the GPU while it builds its causal mask.

The mask's builder looks in `position_ids` for sequences that were packed into one row, and waits
for the answer. Where the model has just made those positions with `arange`, there are none. The
builder then gets no positions, which means one sequence in each row. Without a padding mask or a
cache either, its result is always the same, so one look tells whether that is a plain window.
"""

from __future__ import annotations

import ast
import sys
from typing import Any

import torch

from apex._core.swap import is_plain
from apex._models import source, windows

_LIBRARY = "transformers.masking_utils"
_BUILDERS = ("create_causal_mask", "create_sliding_window_causal_mask")
_SIZES_ONLY = ("inputs_embeds", "input_embeds")  # The builder reads no value of these.
_COUNTING = "position_ids = torch.arange(LENGTH, device=DEVICE) + past_seen_tokens"
_FINISHING = "position_ids = position_ids.unsqueeze(0)"
_CONSTANTS = (bool, int, float, str, type(None))
_MOST_WIDTHS = 4096
_widths: dict[Any, int] = {}


def _with_window(builder: Any, kwargs: dict[str, Any], mask: Any) -> Any:
    """`mask`, marked if it is a window that follows from its shape and from constants alone."""
    if not is_plain(mask) or not mask.numel() or mask.is_inference():
        return mask
    options = {name: value for name, value in kwargs.items() if name not in _SIZES_ONLY}
    config = options.pop("config", None)
    if config is None or not all(type(value) in _CONSTANTS for value in options.values()):
        return mask
    # A user's own function for masks may give another result each time.
    maker = sys.modules[_LIBRARY].ALL_MASK_ATTENTION_FUNCTIONS.get(config._attn_implementation)
    if not (source.is_from(maker, _LIBRARY) and source.is_from(builder, _LIBRARY)):
        return mask
    settings = [item for item in vars(config).items() if type(item[1]) in _CONSTANTS]
    key = (builder, maker, mask.shape, mask.dtype, *options.items(), *settings)
    if key not in _widths:
        if mask.is_cuda and torch.cuda.is_current_stream_capturing():
            return mask
        if len(_widths) == _MOST_WIDTHS:
            _widths.clear()
        _widths[key] = windows.measure(mask)
    return windows.marked(mask, _widths[key])


def without_positions(builder: Any, counted: Any) -> Any:
    """`builder`, but blind to the positions `counted`, if the model has made any."""

    def build(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("position_ids") is counted:
            kwargs["position_ids"] = None
        mask = builder(*args, **kwargs)
        return mask if args else _with_window(builder, kwargs, mask)

    return builder if counted is None else build


def rewrite(definition: ast.FunctionDef, namespace: dict[str, Any]) -> bool:
    def is_builder(node: ast.AST) -> bool:
        if not isinstance(node, ast.Name) or node.id not in _BUILDERS:
            return False
        return getattr(namespace.get(node.id), "__module__", "") == _LIBRARY

    builders = list(filter(is_builder, ast.walk(definition)))
    for block in source.blocks(definition) if builders else ():
        ending = list(map(source.match, (_COUNTING, _FINISHING), block[-2:]))
        if len(ending) == 2 and None not in ending:
            block.append(source.fill("_apex_counted = position_ids", block[-1]))
            definition.body.insert(0, source.fill("_apex_counted = None", definition))
            for name in builders:
                blind = source.fill("_apex_mask(BUILDER, _apex_counted)", name, BUILDER=name)
                source.replace(definition, name, blind)
            return True
    return False


HELPERS = {"_apex_mask": without_positions}
