"""What PyTorch keeps about a module and about nested arguments, and does not say in public."""

from __future__ import annotations

from typing import Any, Callable

from torch import nn

from apex._core.compat.names import TORCH_VERSION, Private

# The method that makes a replica for `nn.DataParallel`.
REPLICATE = Private("torch.nn:Module._replicate_for_data_parallel").path.rpartition(".")[2]
# The attributes that hold a module's own parameters, and its children.
PARAMETERS, CHILDREN = "_parameters", "_modules"

_tree_flatten = Private("torch.utils._pytree:tree_flatten").function()
tree_unflatten: Callable[[Any, Any], Any] = Private("torch.utils._pytree:tree_unflatten").function()


def tree_flatten(nest: Any) -> tuple[list[Any], Any]:
    """The leaves, and the form that `tree_unflatten` takes."""
    leaves, form = _tree_flatten(nest)
    copy = list(leaves)
    leaves.clear()  # PyTorch leaves its list in a cycle, which would keep the tensors alive.
    return copy, form


def tree_map(function: Callable[[Any], Any], nest: Any) -> Any:
    leaves, form = tree_flatten(nest)
    return tree_unflatten(list(map(function, leaves)), form)


def is_parametrized(module: nn.Module) -> bool:
    """Several times as fast as PyTorch's function."""
    return "parametrizations" in module._modules


def has_own_forward(module: nn.Module) -> bool:
    """Whether this one instance has been wrapped or compiled."""
    return "forward" in vars(module) or vars(module).get("_compiled_call_impl") is not None


def any_has_own_forward(module: nn.Module) -> bool:
    """The same for it and all that are inside, several times as fast as through `modules()`."""
    tables, seen = [vars(module)], set()
    for own in tables:
        if "forward" in own or own.get("_compiled_call_impl") is not None:
            return True
        if own[CHILDREN] and id(own) not in seen:
            seen.add(id(own))
            tables += [child.__dict__ for child in own[CHILDREN].values() if child is not None]
    return False


def hooks_of(module: nn.Module) -> list[Any]:
    """All that runs around the module's `forward`, a compiled call included."""
    tables = [module._forward_pre_hooks, module._forward_hooks, module._backward_hooks]
    if TORCH_VERSION >= (2, 0):
        tables.append(module._backward_pre_hooks)
    own = [vars(module).get(name) for name in ("forward", "_compiled_call_impl")]
    return [*(hook for table in tables for hook in table.values()), *filter(None, own)]
