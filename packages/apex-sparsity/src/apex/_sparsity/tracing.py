"""Traces a model in each of its modes, and leaves it as it was."""

from __future__ import annotations

import inspect
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, fx, nn

from apex._core import compat

_BEHAVIOUR = {"forward", "_conv_forward", "__call__", "weight", "bias"}
_MOST_DEFAULTS = 5


def stock_class(module: nn.Module) -> type | None:
    """The class of `torch.nn` that `module` behaves as, unless a subclass or a hook alters it."""
    if compat.call_is_observed(module):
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
            or compat.call_is_observed(m)
            or type(m).__module__.startswith("apex.")
            or super().is_leaf_module(m, module_qualified_name)
        )

    def create_arg(self, a: Any) -> Any:
        """A tensor that is no proxy enters the graph as a constant, which the node keeps."""
        if isinstance(a, Tensor) and a.grad_fn is not None:
            raise ValueError("forward computes with a parameter that it does not get by its name")
        argument = super().create_arg(a)
        if isinstance(a, Tensor) and isinstance(argument, fx.Node):
            argument.meta["tensor"] = a
        return argument


def graphs(model: nn.Module) -> list[fx.Graph]:
    """A trace follows one branch, so there is one for each mode and each choice of defaults.

    Raises if there is a sign that the traces miss some of what the model computes.
    """
    forward = inspect.unwrap(model.forward)
    if getattr(forward, "__func__", forward) is not inspect.unwrap(type(model).forward):
        raise ValueError("the model's forward has been replaced")
    parameters = inspect.signature(model.forward).parameters.values()
    defaults = [(p.name, p.default) for p in parameters if p.default is not p.empty]
    if len(defaults) > _MOST_DEFAULTS:
        raise ValueError(f"forward has more than {_MOST_DEFAULTS} optional arguments")
    mixed = len({module.training for module in model.modules()}) > 1
    found = [
        _trace(model, training, dict(chosen) or None)
        for training in ([None] if mixed else []) + [True, False]  # type: ignore[operator]
        for count in range(len(defaults) + 1)
        for chosen in combinations(defaults, count)
    ]
    used: set[Tensor] = set()
    for node in (node for graph in found for node in graph.nodes):
        if node.op in ("call_module", "get_attr"):
            target = target_of(model, node)
            used.update(target.parameters() if isinstance(target, nn.Module) else [target])
    for name, parameter in model.named_parameters():
        if parameter not in used:
            raise ValueError(f"forward never uses {name}, so it is unknown what that reads")
    return found


def target_of(model: nn.Module, node: fx.Node) -> Any:
    """The module or tensor that a node calls or fetches."""
    owner, _, name = str(node.target).rpartition(".")
    return node.meta.get("tensor", getattr(model.get_submodule(owner), name, None))


def _trace(model: nn.Module, training: bool | None, concrete: dict[str, Any] | None) -> fx.Graph:
    # The tracer stores constants on the model, and `forward` may store proxies there.
    containers = [value for value in _held_by(model) if isinstance(value, (dict, list))]
    before = [(c, list(c) if isinstance(c, list) else dict(c), _ids(c)) for c in containers]
    try:
        if training is not None:
            for module in model.modules():
                module.training = training
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            graph = _Tracer().trace(model, concrete)
        # What `forward` stores is a result too, which the caller or the next call may read.
        stored = [value.node for value in _held_by(model) if isinstance(value, fx.Proxy)]
        graph.output(tuple(node for node in stored if node.graph is graph))
        return graph
    finally:
        for container, contents, ids in before:
            if _ids(container) != ids:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)


def _ids(container: Any) -> list[int]:
    return list(map(id, _parts(container)))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        return [vars(value)]
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, (list, tuple)) else []


def _held_by(model: nn.Module) -> list[Any]:
    """All that can be reached through modules, dicts, lists and tuples."""
    found, pending = {}, [model]
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found[id(value)] = value
            pending += _parts(value)
    return list(found.values())
