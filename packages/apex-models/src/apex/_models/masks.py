"""Spares a transformers model from waiting for the GPU while it builds its causal mask.

The mask's builder looks in `position_ids` for sequences that were packed into one row, and waits
for the answer. Where the model has just made those positions with `arange`, there are none. The
builder then gets no positions, which means one sequence in each row.
"""

from __future__ import annotations

import ast
from typing import Any

from apex._models import source

_BUILDERS = ("create_causal_mask", "create_sliding_window_causal_mask")
_COUNTING = "position_ids = torch.arange(LENGTH, device=DEVICE) + past_seen_tokens"
_FINISHING = "position_ids = position_ids.unsqueeze(0)"


def without_positions(builder: Any, counted: Any) -> Any:
    """`builder`, but blind to the positions `counted`, if the model has made any."""

    def build(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("position_ids") is counted:
            kwargs["position_ids"] = None
        return builder(*args, **kwargs)

    return builder if counted is None else build


def rewrite(definition: ast.FunctionDef, namespace: dict[str, Any]) -> bool:
    def is_builder(node: ast.AST) -> bool:
        if not isinstance(node, ast.Name) or node.id not in _BUILDERS:
            return False
        return getattr(namespace.get(node.id), "__module__", "") == "transformers.masking_utils"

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
