"""Decides, for each pass through a tower, whether to run it packed, and in which layout.

The first pass of each kind of call is *watched*: it runs as the model wrote it, while its layers
are proven and while we see what reads their results.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex._core import modes
from apex._core.compat import state
from apex._fuse.rule import Unproven, is_plain, why_not_plain
from apex._fuse.swap import count
from apex._models.libraries import fsdp, transformers
from apex._models.rules import masks
from apex._models.tower import cuda
from apex._models.tower.arguments import Arguments
from apex._models.tower.packing import carried, encoded, prompts, scope, sequences
from apex._models.tower.packing.batch import Size
from apex._models.tower.packing.layout import Layout, rounded, size_of
from apex._models.tower.packing.passes import NO_GAIN, UNPAD, WINDOW, Kind, Pass, mask_of
from apex._models.tower.packing.proofs import Proofs
from apex._models.tower.packing.sequences import Sequences


class Packing:
    """That of one tower."""

    def __init__(self) -> None:
        self.unpads = self.windows = self.shares = self.has_sinks = False
        self.carries = False  # Whether some layers carry a state along their tokens.
        self.promised = False  # Whether the user has promised that padded positions are not used.
        self.proofs, self.reaches = Proofs(), {}  # type: ignore[var-annotated]
        self._kinds: dict[Any, Kind] = {}

    @property
    def rule(self) -> str:
        return UNPAD if self.unpads else WINDOW

    def begin(
        self, layers: Sequence[Any], given: Arguments, fit: Callable[[Size], Size | None] | None
    ) -> Pass:
        """`fit` gives the size of a recorded graph. Raises `Unproven` unless any layer may pack."""
        x, mask, outer = given.leaves[0], mask_of(given), scope.current.scope
        if not is_plain(x):
            raise Unproven(why_not_plain(x))
        if x.dim() != 3 or x.shape[1] < 2 or not x.numel():
            raise Unproven("its input is not a batch of sequences")
        if modes.is_checkpointing() or state.in_function() or not modes.is_plain_eager([x]):
            raise Unproven(
                "a dispatch mode, inference mode, or checkpointing around the layers is on"
            )
        if transformers.records().keys() - {"router_logits"}:
            raise Unproven("hidden states or attention weights are being recorded")
        if not transformers.sdpa_is_unpatched():
            raise Unproven("another library has replaced the attention function")
        shape = (x.shape[0], x.shape[1])
        may_hide = self.unpads and (outer is not None or self.promised) and not cuda.is_capturing()
        key = (outer and outer.kind, torch.is_grad_enabled(), layers[0].training)
        kinds = [self._kinds.setdefault((key, drops), Kind()) for drops in (False, True)]
        if all(kind.until == math.inf for kind in kinds):
            raise Unproven(kinds[1].refusal)
        if self.carries and carried.is_of_rows(mask):
            mask = carried.attentions_mask(mask)
        found = self.sequences_in(mask, shape)
        kind = kinds[found.drops]
        if self.carries and found.blind is not None:  # Padding before a row may reach the state.
            kind = self._kinds.setdefault((key, "left"), Kind())
        if self.carries:
            kind.prompts.objection = carried.UNSHARED
        if given.encoded_at:
            kind.prompts.objection = encoded.UNSHARED
        kind.passes += 1
        if kind.passes < kind.until:
            raise Unproven(kind.refusal)
        kind.shapes.append(shape)
        may_share = self.shares and may_hide and outer is not None
        sharing = kind.prompts.find(found, outer.ids) if may_share else None  # type: ignore[union-attr]
        recurs = 2 * kind.shapes.count(shape) > len(kind.shapes) or shape[1] >= cuda.LONG
        # Whole rows that attend to an encoder gain only by being replayed.
        stays = recurs or (given.encoded_at and fit is None)
        is_usual = found.are_rows and stays and (sharing is None or kind.prompts.objection)
        if is_usual or not (may_hide or found.drops):
            if mask is None and not self.windows:
                raise Unproven(NO_GAIN)
            return Pass(self, kind, Layout(found, found.size, x.device), mask, None)
        if not may_hide:
            raise Unproven("it is not called through the model that was fused; or pass unpad=True")
        if found.drops and not self.promised:
            _check_reads(found, outer)  # type: ignore[arg-type]
        is_sharded = any(map(fsdp.is_sharded, layers))
        if is_sharded and found.has_gaps:  # Its layers could not run again.
            raise Unproven("a row has padding inside it, across which a later layer may see")
        if is_sharded and not all(self.proofs.is_known(*each) for each in enumerate(layers)):
            kind.is_watched = False
        if sharing is not None:
            sharing = _checked(sharing, found, given, kind, layers, outer)
        size = size_of(found, sharing)
        layout = Layout(
            found, (kind.is_watched and fit and fit(size)) or rounded(size), x.device, sharing
        )
        return Pass(self, kind, layout, mask, len(layers) - 1, is_sharded)

    def sequences_in(self, mask: Any, shape: tuple[int, int]) -> Sequences:
        if mask is None:
            return sequences.rows(*shape)
        if not is_plain(mask):
            raise Unproven(f'its mask is a {type(mask).__name__}; use attn_implementation="sdpa"')
        memory = masks.memory_of(mask)
        if memory is None and not self.unpads:
            raise Unproven("its mask depends on the batch; fuse with loss=True or unpad=True")
        if memory is None or shape not in memory:
            if cuda.is_capturing():
                raise Unproven("a mask cannot be read while a CUDA graph is being captured")
            memory = {} if memory is None else memory
            memory[shape] = sequences.read(mask, *shape, self.has_sinks)
        return memory[shape]  # type: ignore[no-any-return]


def _checked(
    sharing: prompts.Sharing,
    found: Sequences,
    given: Arguments,
    kind: Kind,
    layers: Any,
    outer: Any,
) -> prompts.Sharing | None:
    """`sharing`, if it changes nothing."""
    x, *others = given.leaves
    try:
        if not kind.is_watched or kind.prompts.objection:
            raise Unproven(kind.prompts.objection or "the first call of each kind is watched")
        if transformers.records():
            raise Unproven("a router loss counts each copy of a token")
        layout = Layout(found, size_of(found, sharing), x.device, sharing)
        others = [
            leaf
            for at, leaf in enumerate(others, 1)
            if at != given.mask_at and layout.has_tokens(leaf)
        ]
        if any(leaf.requires_grad for leaf in others):
            raise Unproven("a layer's further arguments need gradients")
        layout.check_shared([x, *others, *prompts.lookups_behind(x, outer.embeds_unseen(layers))])
    except Unproven as reason:
        count(layers[0], prompts.RULE, str(reason), len(layers))
        return None
    return sharing


def _check_reads(found: Sequences, outer: scope.Scope) -> None:
    """Raises if it is plain beforehand that padded positions will be read."""
    if transformers.records():
        raise Unproven("router logits are recorded at padded positions too; or pass unpad=True")
    shifts = outer.shifted_labels is None and found.furthest and found.furthest[1] == 0
    labels = outer.labels if outer.shifted_labels is None else outer.shifted_labels
    if isinstance(labels, Tensor) and labels.shape == found.shape:
        read = labels.cpu() != -100
        if shifts:
            read = torch.nn.functional.pad(read[:, 1:], (0, 1))
        if int(read.sum()) != int(read.flatten()[found.places].sum()):
            raise Unproven("the batch has labels on its padding")
