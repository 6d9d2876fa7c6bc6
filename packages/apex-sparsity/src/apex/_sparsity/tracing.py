"""Traces a model in each of its modes, and leaves it as it was."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import fx, nn

from apex._core import compat

_BEHAVIOUR = {"forward", "_conv_forward", "__call__", "weight", "bias"}


def stock_class(module: nn.Module) -> type | None:
    """The class of `torch.nn` that `module` behaves as, unless a subclass or a hook alters it."""
    if "forward" in vars(module) or compat.call_is_observed(module):
        return None
    for cls in type(module).__mro__:
        if cls.__module__.startswith("torch.nn.modules") and hasattr(nn, cls.__name__):
            return cls
        if not _BEHAVIOUR.isdisjoint(vars(cls)):
            break
    return None


class _Tracer(fx.Tracer):
    # Otherwise what a model computes from a buffer would enter the graph as a constant.
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return (
            stock_class(m) not in (None, nn.Sequential)
            or type(m).__module__.startswith("apex.")
            or super().is_leaf_module(m, module_qualified_name)
        )


def graphs(model: nn.Module) -> list[fx.Graph]:
    """A trace follows one branch, so there is one for each mode, with and without the defaults."""
    parameters = inspect.signature(model.forward).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    mixed = len({module.training for module in model.modules()}) > 1
    return [
        _trace(model, training, concrete)
        for training in ([None] if mixed else []) + [True, False]  # type: ignore[operator]
        for concrete in ([None, defaults] if defaults else [None])
    ]


def _trace(model: nn.Module, training: bool | None, concrete: dict[str, Any] | None) -> fx.Graph:
    # The tracer stores constants on the model, and `forward` may store proxies there.
    before = [(module, dict(vars(module))) for module in model.modules()]
    try:
        if training is not None:
            for module, _ in before:
                module.training = training
        with torch.random.fork_rng(devices=[]):
            return _Tracer().trace(model, concrete)
    finally:
        for module, attributes in before:
            vars(module).clear()
            vars(module).update(attributes)
