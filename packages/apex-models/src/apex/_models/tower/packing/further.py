"""A layer's arguments beside its input. Most layers of a pass are given the very same ones."""

from __future__ import annotations

from operator import is_
from typing import Any

from torch import Tensor, nn

from apex._core import modes
from apex._models.head.targets import is_counted
from apex._models.libraries import transformers
from apex._models.proof.snapshot import versions
from apex._models.tower.arguments import Arguments, check_versioned, constant, flatten
from apex._models.tower.packing import encoded, tables
from apex._models.tower.packing.batch import Reach
from apex._models.tower.packing.layout import Layout


def form_of(leaf: Any, layout: Layout) -> tuple[Any, ...]:
    """All about a tensor that a layer's proof rests on."""
    by_token = layout.has_tokens(leaf)
    return by_token, leaf.dim(), leaf.shape[2 * by_token :], leaf.dtype


class Further:
    """They are taken apart, described and packed once for all the layers that they `fit`."""

    def __init__(self, layer: nn.Module, args: Any, kwargs: Any, layout: Layout) -> None:
        self._layout, self._values = layout, [*args, *kwargs.values()][1:]
        self._call = (type(layer), len(args), *kwargs)
        if args:
            given = flatten((None, *args[1:]), kwargs, layer)
        else:
            given = flatten((), {**kwargs, next(iter(kwargs)): None}, layer)
        self._leaves, self._nesting, self._mask_at, self._encoded_at = given.leaves[1:], *given[1:]
        pairs = enumerate(self._leaves, 1)
        self.by_token = [x for at, x in pairs if at != given.mask_at and layout.has_tokens(x)]
        states = given.encoded_at and given.leaves[given.encoded_at[0]]
        self._moved = [*self.by_token, states] if isinstance(states, Tensor) else self.by_token
        self._versions = versions(self._moved)
        self._tables = [at for at, x in enumerate(self._leaves) if transformers.is_table(x)]
        self._form: list[Any] | None = None
        self._packed: dict[Reach | None, list[Any]] = {}
        self.replayed: dict[Reach | None, Any] = {}  # The latest replay that had them.

    def fit(self, layer: nn.Module, args: Any, kwargs: Any) -> bool:
        return (
            self._call == (type(layer), len(args), *kwargs)
            and all(map(is_, self._values, [*args, *kwargs.values()][1:]))
            and versions(self._moved) == self._versions
            and not self._tables
        )

    @property
    def are_packed(self) -> bool:
        return bool(self._packed)

    def after(self, x: Tensor) -> Arguments:
        return Arguments([x, *self._leaves], self._nesting, self._mask_at, self._encoded_at)

    def form(self) -> list[Any]:
        """Raises unless they are plain tensors and constants."""
        if self._form is None:
            self._form = [self._describe(*each) for each in enumerate(self._leaves, 1)]
        return self._form

    def _describe(self, at: int, leaf: Any) -> Any:
        if at == self._mask_at:
            return None if leaf is None else leaf.is_floating_point()
        check_versioned(leaf)
        if self._encoded_at and at == self._encoded_at[0]:
            return encoded.form_of(leaf, self._leaves[self._encoded_at[1] - 1], self._layout)
        if at - 1 in self._tables:
            return tables.form_of(leaf, self._layout)
        # Some models hand their labels down to the layers.
        is_plain = type(leaf) in modes.PLAIN_TYPES or is_counted(leaf)
        return form_of(leaf, self._layout) if is_plain else constant(leaf)

    def packed_after(self, rows: Tensor, reach: Reach | None) -> Arguments:
        if reach not in self._packed:
            layout = self._layout
            leaves = [*self._leaves]
            leaves[self._mask_at - 1] = layout.batch(reach)
            across: dict[int, Any] = {}
            if self._encoded_at:
                states, mask = (at - 1 for at in self._encoded_at)
                across[states], across[mask] = encoded.packed(leaves[states], layout)
            leaves = [
                across[at] if at in across else layout.pack_once(x) if layout.has_tokens(x) else x
                for at, x in enumerate(leaves)
            ]
            for at in self._tables:
                leaves[at] = tables.packed(leaves[at], layout)
            self._packed[reach] = leaves
        return self.after(rows)._replace(leaves=[rows, *self._packed[reach]])

    def hand_back(self, reach: Reach | None) -> None:
        """After a packed call, what the layer has stored for later ones."""
        for at in self._tables:
            tables.hand_back(self._packed[reach][at], self._leaves[at], self._layout)
