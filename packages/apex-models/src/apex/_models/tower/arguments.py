"""A layer's arguments as a flat list."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, NamedTuple, Sequence

from torch import Tensor, nn

from apex._core import modes
from apex._core.compat.modules import tree_flatten, tree_unflatten
from apex._fuse.proof.symbolic import CONSTANTS
from apex._fuse.rule import Unproven
from apex._fuse.swap import class_forward
from apex._models.libraries import transformers

_NESTS = (tuple, list, dict)


@functools.lru_cache(maxsize=None)
def parameters_of(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


class Arguments(NamedTuple):
    """The first leaf is the layer's input. A tuple of tensors needs no pytree, which is slow."""

    leaves: list[Any]
    # How many arguments are positional, the others' names, and each nested one's place and form.
    nesting: tuple[int, tuple[str, ...], tuple[tuple[int, int, Any], ...]]
    mask_at: Any = None  # The place of the mask among the leaves.
    encoded_at: Any = None  # Those of an encoder's states and of their mask, if there are states.

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def nested(self, leaves: Sequence[Any] | None = None) -> tuple[list[Any], dict[str, Any]]:
        """`args` and `kwargs`, with other leaves if there are any."""
        values, (count, names, nests) = list(leaves or self.leaves), self.nesting
        for place, size, form in nests:
            inner = values[place : place + size]
            nest = tuple(inner) if form is None else tree_unflatten(inner, form)
            values[place : place + size] = [nest]
        return values[:count], dict(zip(names, values[count:]))

    def call(self, function: Callable[..., Any], layer: Any, leaves: Any = None) -> Any:
        args, kwargs = self.nested(leaves)
        return function(layer, *args, **kwargs)


def _is_fixed(value: Any) -> bool:
    return all(map(_is_fixed, value)) if isinstance(value, tuple) else not isinstance(value, _NESTS)


def flatten(
    args: Sequence[Any],
    kwargs: dict[str, Any],
    layer: nn.Module | None = None,
    *,
    deep: bool = False,
) -> Arguments:
    """With `layer`, it also finds the mask and an encoder's states.

    A list or a dict is one leaf unless `deep` is set, since a layer may write to it.
    """
    names = [] if layer is None else [*parameters_of(class_forward(layer))[: len(args)], *kwargs]
    leaves: list[Any] = []
    nests, places, is_named = [], {}, len(names) == len(args) + len(kwargs)
    for place, value in enumerate((*args, *kwargs.values())):
        if isinstance(value, _NESTS) and (deep or _is_fixed(value)):
            is_flat = type(value) is tuple and all(type(x) is Tensor for x in value)
            inner, form = (value, None) if is_flat else tree_flatten(value)
            nests.append((place, len(inner), form))
            leaves += inner
            continue
        if is_named:
            places[names[place]] = len(leaves)
        leaves.append(value)
    states, mask = map(places.get, transformers.ENCODED_ARGUMENTS)
    encoded_at = (states, mask) if states and mask and leaves[states] is not None else None
    nesting = len(args), tuple(kwargs), tuple(nests)
    return Arguments(leaves, nesting, places.get(transformers.MASK_ARGUMENT), encoded_at)


def check_versioned(leaf: Any) -> None:
    if isinstance(leaf, Tensor) and leaf.is_inference():
        raise Unproven(
            "a layer is given a tensor from inference mode, whose changes leave no trace"
        )


def constant(leaf: Any) -> tuple[type, Any]:
    """The description of a leaf that is no plain tensor. Raises unless it is a constant."""
    if type(leaf) in CONSTANTS:
        return type(leaf), leaf
    advice = "; set model.config.use_cache = False" * transformers.is_cache(leaf)
    odd = "tensor on another device" if type(leaf) in modes.PLAIN_TYPES else type(leaf).__name__
    raise Unproven(f"a layer is given or returns a {odd}{advice}")
