"""What we know of diffusers."""

from __future__ import annotations

import importlib

from torch import nn

from apex._fuse.swap import base_of

_HELPERS = "diffusers.hooks._helpers"


def register_blocks(model: nn.Module) -> None:
    """Its caches look a block up by its exact class, so ours must stand beside the original."""
    kinds = {type(module): base_of(module) for module in model.modules()}
    ours = [pair for pair in kinds.items() if pair[0] is not pair[1]]
    if not any(base.__module__.startswith("diffusers.") for _, base in ours):
        return
    try:
        registry = importlib.import_module(_HELPERS).TransformerBlockRegistry
    except (ImportError, AttributeError):  # This release has no such caches.
        return
    registry._register()
    registry._registry.update(
        {kind: registry._registry[base] for kind, base in ours if base in registry._registry}
    )
