"""What we know of PEFT."""

from __future__ import annotations

from typing import Any

from torch import nn

from apex._fuse.parts.linear import is_dense

NOTES = "kwargs"  # Where a LoRA layer keeps its path in the model, which its `forward` never reads.


def why_no_formula(module: Any) -> str | None:
    """Why the `forward` of a LoRA layer is not the plain formula. None for any other module."""
    if not is_lora(module):
        return None
    base = getattr(module, "base_layer", None)
    if base is not None and not is_dense(base):
        return f"its base is a {type(base).__name__}, not a linear layer that we read"
    return "it does not apply exactly one plain adapter now, unmerged"


def wraps_linear(module: Any) -> bool:
    """Whether PEFT has put the module in place of a plain linear layer."""
    if not type(module).__module__.startswith("peft."):
        return False
    own = (part for part in module.modules() if not type(part).__module__.startswith("peft."))
    kinds = {type(part) for part in own if next(part.parameters(False), None) is not None}
    return kinds - {nn.ParameterDict, nn.Embedding} == {nn.Linear}


def is_lora(module: Any) -> bool:
    return isinstance(getattr(module, "lora_A", None), nn.ModuleDict)
