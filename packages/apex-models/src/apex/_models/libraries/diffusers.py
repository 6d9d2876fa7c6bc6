"""What we know of diffusers."""

from __future__ import annotations

import importlib
import inspect
import sys
from typing import Any, Iterator

from torch import nn

from apex._fuse.proof import source
from apex._fuse.swap import base_of

_HELPERS, _MODELS = "diffusers.hooks._helpers", "diffusers.models.modeling_utils"
CHECKPOINTING = "_gradient_checkpointing_func"  # A model calls it with each of its layers.
ATTENTION, _ATTENTIONS = "dispatch_attention_fn", "diffusers.models.attention_dispatch"
DISPATCH_OPTIONS = ("attention_kwargs", "backend", "parallel_config")
PROCESSOR = "processor"  # The attribute of an attention module that does its work.


def checkpoints_layers(module: nn.Module) -> bool:
    """Whether the library may have this module checkpoint its layers, which may thus run twice."""
    is_ours = any(kind.__module__.startswith("diffusers.") for kind in type(module).__mro__)
    return is_ours and "gradient_checkpointing" in vars(module)


def checkpointed_layers(model: nn.Module) -> Iterator[nn.Module]:
    for module in filter(checkpoints_layers, model.modules()):
        for child in module.children():
            yield from child if isinstance(child, nn.ModuleList) else ()


def is_checkpointing(function: Any) -> bool:
    """Whether this is the default function, which does nothing but call PyTorch's."""
    known = {"torch", "utils", "checkpoint", "__call__", "is_torch_version"}
    is_default = inspect.isfunction(function) and source.is_from(function, _MODELS)
    return is_default and known.issuperset(function.__code__.co_names)


def is_attention(function: Any, options: dict[str, Any]) -> bool:
    """Whether such a call returns attention's result alone, and has no other effect."""
    if source.is_from(function, _ATTENTIONS):
        return not (options.get("attention_kwargs") or options.get("parallel_config"))
    return inspect.isbuiltin(function)


def dispatches_to_pytorch(function: Any) -> bool:
    """Whether, given no backend, it transposes its heads and calls PyTorch's attention."""
    if not source.is_from(function, _ATTENTIONS) or function.__name__ != ATTENTION:
        return False
    backend = sys.modules[_ATTENTIONS]._AttentionBackendRegistry.get_active_backend()[1]
    is_native = source.is_from(backend, _ATTENTIONS) and backend.__name__ == "_native_attention"
    return is_native and inspect.isbuiltin(nn.functional.scaled_dot_product_attention)


def may_talk_to_ranks(module: nn.Module) -> bool:
    """Under context parallelism, attention does so without any hook."""
    processor = getattr(module, PROCESSOR, None)
    if processor is None:
        return False
    is_known = type(processor).__module__.startswith("diffusers.")
    return not is_known or getattr(processor, "_parallel_config", None) is not None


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
