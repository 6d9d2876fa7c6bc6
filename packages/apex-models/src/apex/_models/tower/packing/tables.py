"""Packs the tables in which a layer leaves its keys and values for later layers.

An entry is a tuple of heads [batch, heads, length, width]. A packed layer gets a table of its own,
and the model's table then gets what that layer has stored, so an unpacked layer can follow.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._fuse.rule import Unproven, is_plain
from apex._models.libraries import transformers
from apex._models.tower.packing import scope
from apex._models.tower.packing.layout import Layout


def form_of(table: Any, layout: Layout) -> Any:
    """All about a table that a layer's proof rests on."""
    outer = scope.current.scope
    if layout.sequences.drops and outer and not outer.kind[1].isdisjoint(transformers.TABLES):
        raise Unproven("the keys and values that its layers share are handed out")

    def described(x: Any) -> Any:
        if not (is_plain(x) and x.dim() == 4 and x.shape[::2] == layout.sequences.shape):
            raise Unproven("its layers share more than heads of its tokens")
        return x.shape[1::2], x.dtype

    return type(table), [
        (key, [described(x) for x in (entry if type(entry) is tuple else [None])])
        for key, entry in table.items()
    ]


def packed(table: Any, layout: Layout) -> Any:
    def pack(x: Tensor) -> Tensor:
        if not layout.has_packed(x):
            layout.note_packed(x, layout.pack(x.transpose(1, 2)).transpose(1, 2))
        return layout.pack_once(x)

    return type(table)({key: tuple(map(pack, entry)) for key, entry in table.items()})


def hand_back(own: Any, table: Any, layout: Layout) -> None:
    """`own` is what a layer has made of `packed(table)`."""
    before = packed(table, layout)
    for key in before.keys() - own.keys():
        del table[key]
    for key, entry in own.items():
        if list(map(id, entry)) != list(map(id, before.get(key, ()))):
            table[key] = tuple(layout.unpack(x[0].transpose(0, 1)).transpose(1, 2) for x in entry)
            for whole, x in zip(table[key], entry):
                layout.note_packed(whole, x)
