"""Keeps PEFT's LoRA on stacked experts apart from their weights.

PEFT wraps the experts once for each weight. In every call it adds the adapter to a copy of that
whole weight, whose gradient backward must then compute. A small twin of a wrapper proves that it
does nothing else.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._core.gpu import get_gpu
from apex._fuse.parts.linear import has_rule
from apex._fuse.rule import Unproven, is_plain
from apex._fuse.swap import KEY, base_of, class_forward, is_bare
from apex._models.libraries import peft
from apex._models.proof.twins import objection_to

NAME = "LoRA on experts"
_ARGUMENTS = {"gate_up_proj": "gate_up_lora", "up_proj": "gate_up_lora", "down_proj": "down_lora"}
# Without a grouped product, an adapter costs six launches for each expert. By the bytes that it
# moves, merging should be faster unless an expert's down weight has so many elements.
LEAST_WITHOUT_GROUPS = 2**22


class _Probe(nn.Module):
    """Stands for the experts, and gives back what it was given."""

    def forward(self, *args: Any) -> Any:
        return self.weight, args


def _compare(wrapper: Any, adapter: str | None) -> None:
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> nn.Parameter:
        return nn.Parameter(torch.randn(shape, generator=generator, dtype=torch.float64))

    probe, given = _Probe(), (drawn(3, 5), object(), object())
    probe.weight = drawn(wrapper.num_experts, 5, 5)
    twin = object.__new__(base_of(wrapper))
    own = {name: value for name, value in vars(wrapper).items() if name != KEY}
    vars(twin).update(own, **vars(nn.Module()))
    peft.furnish(twin, wrapper, probe, drawn)
    weight, passed = class_forward(twin)(twin, *given)
    expected: Tensor = probe.weight
    if adapter is not None:
        left, right, scale = twin.get_delta_factors(adapter)
        expected = expected + scale * left @ right
    is_same = list(map(id, passed)) == list(map(id, given))
    if not (is_same and torch.allclose(weight, expected, 1e-12, 1e-12)):
        raise Unproven("it does more than add an adapter to a weight")


@functools.lru_cache(maxsize=256)
def _verdicts(*state: Any) -> list[str | None]:
    return []


def _adapter_of(wrapper: Any) -> str | None:
    """The one adapter that a call would add, if it would add any."""
    if wrapper.parameter_name not in _ARGUMENTS:
        raise Unproven(f"it adapts {wrapper.parameter_name}, which is no weight of experts")
    adapters, state = peft.state_of(wrapper)
    if len(adapters) > 1:
        raise Unproven("several adapters are active")
    adapter, verdict = next(iter(adapters), None), _verdicts(class_forward(wrapper), *state)
    if not verdict:
        verdict.append(objection_to(_compare, wrapper, adapter))
    if verdict[0] is not None:
        raise Unproven(verdict[0])
    return adapter


def unwrapped(module: Any) -> tuple[Any, list[tuple[Any, str]]]:
    """The experts inside any wrappers, and each wrapper that acts now with its adapter."""
    active, outermost = [], module
    while peft.wraps_parameter(module):
        if module is not outermost and not (has_rule(module, NAME) and is_bare(module)):
            raise Unproven("a wrapper inside it has a hook, or is left alone")
        adapter = _adapter_of(module)
        active += [] if adapter is None else [(module, adapter)]
        module = module.base_layer
    if module is not outermost and not is_bare(module):
        raise Unproven("its experts have a hook, or are excluded")
    if len({wrapper.parameter_name for wrapper, _ in active}) < len(active):
        raise Unproven("a weight has two adapters")
    return module, active


def arguments(active: list[tuple[Any, str]], down: Tensor, transposed: bool) -> dict[str, Any]:
    """Those that give `fused_experts` these adapters."""
    is_grouped = bool(active) and compat.has_grouped_mm(down, get_gpu(down.get_device()).arch)
    if active and not is_grouped and down.stride(0) < LEAST_WITHOUT_GROUPS:
        raise Unproven("its experts are small, so here it is faster to merge the adapters")
    found = {}
    for wrapper, adapter in active:
        left, right, scale = wrapper.get_delta_factors(adapter)
        if not (is_plain(left) and is_plain(right)):
            raise Unproven("its adapter's weights are not plain tensors on a GPU")
        factors = (left.mT, right.mT) if transposed else (right, left)
        found[_ARGUMENTS[wrapper.parameter_name]] = (*factors, scale)
    return found
