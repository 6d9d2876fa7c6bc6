"""What we know of PEFT."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

from torch import nn

from apex._fuse.parts.linear import is_dense
from apex._fuse.rule import Unproven

NOTES = "kwargs"  # Where a LoRA layer keeps its path in the model, which its `forward` never reads.


def why_no_formula(module: Any) -> str | None:
    """Why the `forward` of a LoRA layer is not the plain formula. None for any other module."""
    if not is_lora(module) or wraps_parameter(module):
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


def children_but_adapters(module: nn.Module) -> list[nn.Module]:
    """Of a layer that PEFT has adapted in any way, that is the base alone."""
    is_adapted = hasattr(module, "adapter_layer_names") and hasattr(module, "base_layer")
    return [module.base_layer] if is_adapted else list(module.children())  # type: ignore[list-item]


def wraps_parameter(module: Any) -> bool:
    """Whether it is what `target_parameters` puts around a module, once for each weight."""
    return "parameter_name" in vars(module) and is_lora(module)


def state_of(wrapper: Any) -> tuple[list[str], tuple[Any, ...]]:
    """The adapters that such a wrapper adds now, and all that chooses its course."""
    merged, disabled, known = wrapper.merged, wrapper.disable_adapters, wrapper.lora_A
    if merged and disabled:
        raise Unproven("its next call unmerges its adapter")
    kind, active = type(wrapper), tuple(filter(known.__contains__, wrapper.active_adapters))
    names = ("_activate_lora", "_check_forward_args", "get_delta_factors")
    methods = [vars(wrapper).get(name) or getattr(kind, name, None) for name in names]
    if None in methods:
        raise Unproven("this release of PEFT does not give out its adapter's factors")
    state = (*methods, merged, disabled, active, wrapper.num_experts)
    return [] if merged or disabled else list(active), state


def furnish(twin: Any, wrapper: Any, base: nn.Module, drawn: Callable[..., Any]) -> None:
    """Put the wrapper's `twin` around the square `base.weight`, with adapters of rank 2."""
    count, width, _ = base.weight.shape  # type: ignore[misc]
    twin.base_layer, twin.parameter_name = base, "weight"
    for side, shape in (("lora_A", (2 * count, width)), ("lora_B", (width, 2 * count))):
        setattr(twin, side, nn.ModuleDict({name: nn.Module() for name in wrapper.lora_A}))
        for layer in getattr(twin, side).values():
            layer.weight = drawn(*shape)


def scales_in(layer: nn.Module) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each adapted module's table of scales, and a copy. diffusers changes them for one forward."""
    tables = (vars(module).get("scaling") for module in layer.modules())
    return [(table, dict(table)) for table in tables if type(table) is dict]


@contextlib.contextmanager
def scaled(scales: list[tuple[dict[str, Any], dict[str, Any]]]) -> Iterator[None]:
    """With the scales that `scales_in` has noted."""
    changed = [(table, noted, dict(table)) for table, noted in scales if table != noted]
    try:
        for table, noted, _ in changed:
            table.update(noted)
        yield
    finally:
        for table, _, present in changed:
            table.update(present)
