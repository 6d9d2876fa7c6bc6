"""The call of the whole model, whose output holds no `Padded`."""

from __future__ import annotations

import threading
from typing import Any, Callable, Sequence

import torch
from torch import nn

from apex._core.compat.modules import hooks_of, tree_flatten, tree_unflatten
from apex._fuse.parts.norm import formula_of
from apex._fuse.proof import source
from apex._models.libraries import fsdp, transformers
from apex._models.tower.packing.padded import Padded

_HARMLESS = ("transformers.modeling_utils", "peft.", "trl.", "apex.")  # The homes of such hooks.


class Scope:
    def __init__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        given = frozenset(name for name, v in kwargs.items() if v is not None and v is not False)
        # Calls of one kind are likely to read the same of a layer's result.
        self.kind = (len(args), given, model.training, torch.is_grad_enabled())
        self._model, self.ids = model, kwargs.get("input_ids", args[0] if args else None)
        self.labels, self.shifted_labels = kwargs.get("labels"), kwargs.get("shift_labels")

    def embeds_unseen(self, layers: Sequence[nn.Module]) -> bool:
        """Whether the model embeds its token ids itself, and no hook could keep the result."""
        if "inputs_embeds" in self.kind[1] or not hasattr(self._model, "get_input_embeddings"):
            return False
        outside, inside = list(self._model.children()), set(layers)
        for module in outside:
            outside += [child for child in module.children() if child not in inside]
        return all(
            source.home(hook).startswith(_HARMLESS)
            or fsdp.is_hook(hook)
            or transformers.is_recorder(hook)
            for module in outside
            for hook in hooks_of(module)
        )


class _Open(threading.local):
    scope: Scope | None = None


current = _Open()


def set_apart(reader: str) -> None:
    """Other code than usual will read the layers' results, so this call is of another kind."""
    if current.scope is not None:
        count, given, *modes = current.scope.kind
        current.scope.kind = (count, given | {f"read by {reader}"}, *modes)  # type: ignore[assignment]


def enclose(inner: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if current.scope is not None:
        return inner(model, *args, **kwargs)
    current.scope = Scope(model, args, kwargs)
    try:
        output = inner(model, *args, **kwargs)
    finally:
        current.scope = None
    leaves, form = tree_flatten(output)
    if not any(isinstance(leaf, Padded) for leaf in leaves):
        return output
    cause = "the model's output"
    return tree_unflatten(
        [x.whole(cause, True) if isinstance(x, Padded) else x for x in leaves], form
    )


def by_token(inner: Callable[..., Any], norm: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Lets a norm over the last axis, such as the one after the layers, work on the rows."""
    if len(args) == 1 and isinstance(args[0], Padded) and not kwargs:
        formula = formula_of(norm)
        is_rowwise = formula is not None and len(formula.shape or "1") == 1
        is_rowwise = is_rowwise and all(weight.dim() == 1 for weight in norm.parameters())
        if is_rowwise and all(map(fsdp.is_hook, hooks_of(norm))):
            return args[0].map(lambda x: inner(norm, x))
    return inner(norm, *args, **kwargs)
