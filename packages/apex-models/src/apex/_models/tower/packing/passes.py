"""One pass through a tower, whose layers run packed as far as they are proven."""

from __future__ import annotations

import functools
import math
import weakref
from collections import deque
from itertools import filterfalse
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._core.compat.modules import hooks_of, tree_map
from apex._core.ranges import in_range
from apex._fuse.rule import Unproven
from apex._fuse.swap import base_of, count
from apex._models.libraries import fsdp, transformers
from apex._models.proof.snapshot import Snapshot, check_hooks
from apex._models.tower import cuda
from apex._models.tower.arguments import Arguments
from apex._models.tower.packing import carried
from apex._models.tower.packing.batch import ALONG_ROWS, Reach, Size
from apex._models.tower.packing.further import Further, form_of
from apex._models.tower.packing.layout import Layout
from apex._models.tower.packing.padded import Family, Held, Padded, merged, padded, with_modes
from apex._models.tower.packing.prompts import RULE as SHARED
from apex._models.tower.packing.prompts import Prompts
from apex._models.tower.packing.proofs import first_tensor, is_close

UNPAD, WINDOW = "unpad", "sliding window"
_WATCHED = "the first call of each kind is watched"
NO_GAIN = "the batch has no padding, and needs no mask"


class Kind:
    """What is known about calls of one kind."""

    def __init__(self) -> None:
        self.passes, self.is_watched = 0, False
        self.refusal, self.until = "", 0.0  # Passes before the one numbered `until` are not packed.
        self.shapes: deque[tuple[int, int]] = deque(maxlen=8)
        self.prompts = Prompts()

    def refuse(self, reason: str, for_ever: bool = False) -> None:
        """A layer may change, so it is looked at again, ever more seldom."""
        if self.until != math.inf:
            self.refusal, self.until = reason, math.inf if for_ever else 2 * self.passes + 8
        self.is_watched = False


def mask_of(given: Arguments) -> Any:
    if given.mask_at is None:
        raise Unproven("a layer is not given an attention_mask")
    return given.leaves[given.mask_at]


class Running(NamedTuple):
    """The call of a layer that is running packed."""

    further: Further
    reach: Reach | None
    held: Snapshot  # It has just been found to hold.


class _Step:
    """A packed layer's call as the model made it, in case the padding is needed after all."""

    def __init__(self, before: Any, call: Callable[[Tensor], Any], device: torch.device) -> None:
        self._run = with_modes(lambda: first_tensor(call(_plain(before))), device)
        self.result: Tensor | None = None


def _plain(step: Any) -> Any:
    if isinstance(step, _Step):
        if step.result is None:
            step.result = step._run()
        return step.result
    return step


class Pass:
    """Without the place of the `last` layer, it only takes dense masks away, and hides nothing."""

    def __init__(
        self,
        packing: Any,
        kind: Kind,
        layout: Layout,
        mask: Any,
        last: Any,
        sharded: bool = False,
    ) -> None:
        self.packing, self.kind, self.layout = packing, kind, layout
        self._last, self._is_sharded = last, sharded
        self._masks: dict[int, Any] = {id(mask): (mask, layout.sequences)}
        self._drops = layout.sequences.drops
        self._is_lazy = self._drops and not packing.promised
        self.is_packed = last is not None and kind.is_watched  # Else it is watched.
        self._latest: Any = None  # The family of the last result, and its `_Step`.
        self._exam: Any = None
        self._furthers: deque[Further] = deque(maxlen=4)  # The latest first.
        self.running: Running | None = None
        # Why a layer ran code that we have not seen, and that may change a mask.
        self._spoiler = ""
        if last is not None and not (self._drops and packing.promised and torch.is_grad_enabled()):
            kind.is_watched = True  # Unless something objects.

    @property
    def size(self) -> Size | None:
        """That of the row, if other batches may be packed to the same."""
        return self.layout.size if self.is_packed else None

    def _further(self, layer: nn.Module, args: Any, kwargs: Any) -> Further:
        for known in self._furthers:
            if known.fit(layer, args, kwargs):
                return known
        self._furthers.appendleft(Further(layer, args, kwargs, self.layout))
        return self._furthers[0]

    def call(
        self, place: int, inner: Any, layer: nn.Module, args: Any, kwargs: Any, again: Any
    ) -> Any:
        """`again(rows)` may give a function that runs the packed layer by a shorter way."""
        further, rule = self._further(layer, args, kwargs), self.packing.rule
        x = args[0] if args else next(iter(kwargs.values()))
        given, self.running = further.after(x), None
        if isinstance(x, Padded) and x.held.origin and self._latest:
            self._follow(x.held)
        is_ours = isinstance(x, Padded) and self._latest and x.held is self._latest[0]()
        if isinstance(x, Padded) and (not is_ours or x.held.family.was_read):
            x, is_ours = x.whole("a layer"), False
        if (self._is_lazy or self.layout.sharing) and self._latest and not is_ours:
            self.is_packed = False
            self.kind.refuse("the model changes the states between its layers", for_ever=True)
        try:
            reach, form = self._describe(place, layer, further, given, x)
            if self._last is None and reach and reach[0] and self.packing.windows:
                rule = WINDOW
            verdict = self.packing.proofs.is_known(place, layer, form)
            if verdict is None:
                check_hooks(layer)
                self._exam = (place, form, reach)
                raise Unproven(_WATCHED)
            self._check_sharing(verdict.unshared, reach, further)
            if self._last is not None and not self.is_packed:
                raise Unproven(
                    _WATCHED if self.kind.passes >= self.kind.until else self.kind.refusal
                )
        except Unproven as error:
            reason = str(error)
        else:
            count(layer, rule)
            count(layer, SHARED, calls=self.layout.sharing is not None)
            self.running = Running(further, reach, verdict.snapshot)
            return self._packed(place, inner, layer, x, self.running, again)
        count(layer, rule, reason)
        if reason not in (_WATCHED, NO_GAIN):
            self._spoiler = reason
        if self._last is not None and reason not in (_WATCHED, self.kind.refusal):
            self.kind.refuse(reason)
        return self._unpacked(place, inner, layer, given, x)

    def _follow(self, held: Held) -> None:
        """The last result with features added takes the place of that result."""
        (member, function), (latest, step) = held.origin, self._latest  # type: ignore[misc]
        if member is latest:
            self._latest = weakref.ref(held), step and _Step(step, function, self.layout.device)

    def _check_sharing(self, objection: str | None, reach: Reach | None, further: Further) -> None:
        """The first layer's arguments were checked as the pass began."""
        prompts, layout = self.kind.prompts, self.layout
        if reach is not None and reach[1] != 0:
            objection = "a layer's attention is not causal"
        prompts.objection = prompts.objection or objection
        if layout.sharing is None:
            return
        if objection is not None:
            raise Unproven(objection)
        new = [] if further.are_packed else [*filterfalse(layout.has_packed, further.by_token)]
        if new and self._latest is not None:
            if any(leaf.requires_grad for leaf in new):
                prompts.objection = "a layer's further arguments need gradients"
                raise Unproven(prompts.objection)
            layout.check_shared(new)

    def _describe(
        self, place: int, layer: nn.Module, further: Further, given: Arguments, x: Any
    ) -> tuple[Any, Any]:
        """The reach of the layer's mask, and all about its arguments that a proof rests on."""
        mask, layout = mask_of(given), self.layout
        if self._spoiler:
            raise Unproven(self._spoiler)
        if not all(fsdp.is_hook(h) or transformers.is_recorder(h) for h in hooks_of(layer)):
            raise Unproven("a layer has a hook or is compiled, and would see the packed tokens")
        if not transformers.is_plain_call(base_of(layer).__call__):
            raise Unproven("a layer has a __call__ of its own, which would see the packed tokens")
        if mask is None and self._last is None:
            check_hooks(layer)
            raise Unproven(NO_GAIN)
        is_of_rows = self.packing.carries and carried.is_of_rows(mask)
        is_of_rows = is_of_rows and not (mask is None and layout.sequences.are_rows)
        if id(mask) not in self._masks and is_of_rows:
            carried.check(layout.sequences, mask)
            self._masks[id(mask)] = mask, layout.sequences
        elif id(mask) not in self._masks:
            found = self.packing.sequences_in(mask, layout.sequences.shape)
            self._masks[id(mask)] = mask, found if found.are(layout.sequences) else None
        found = self._masks[id(mask)][1]
        if found is None or not layout.has_tokens(x) or x.shape[:-1] != layout.sequences.shape:
            raise Unproven("the layers differ in their sequences or their device")
        reach = ALONG_ROWS if is_of_rows else found.reach(self.packing.reaches.get(place))
        if not is_of_rows:
            self.packing.reaches[place] = reach or self.packing.reaches.get(place)
        cast = compat.autocast_dtype(layout.device.type)
        leaves = [form_of(x, layout), *further.form()]
        leaves += [found.blind is None] * is_of_rows
        return reach, (torch.is_grad_enabled(), cast, given.nesting, leaves)

    def forward(
        self, call: Callable[[], Any], forward: Any, layer: Any, args: Any, kwargs: Any
    ) -> Any:
        """Inside the layer's hooks, where sharded weights are whole."""
        exam, self._exam = self._exam, None
        if exam is None or self.layout.sharing is not None:
            return call()
        (place, form, reach), further = exam, Further(layer, args, kwargs, self.layout)
        given = further.after(args[0] if args else next(iter(kwargs.values())))
        with torch.no_grad():
            packed = further.packed_after(self.layout.pack(given.leaves[0]), reach)
        self.layout.forget()
        found, objection, unshared = self.packing.proofs.examine(
            place, layer, form, call, forward, (given, packed), self.layout
        )
        self.kind.prompts.objection = self.kind.prompts.objection or unshared
        if objection is not None:
            self.kind.refuse(objection)
        return found

    def _unpacked(self, place: int, inner: Any, layer: Any, given: Arguments, x: Any) -> Any:
        if isinstance(x, Padded):
            family = x.held.family
            family.on_read = self._on_fallback
            x = x.whole("a layer")
            family.on_read, family.was_read = self._on_read, False
        self.is_packed = False
        found = given.call(inner, layer, [x, *given.leaves[1:]])
        if self._last is None or self.kind.passes < self.kind.until:
            self._latest = None
            return found

        def watched(y: Any) -> Any:
            if not isinstance(y, Tensor):
                return y
            if place == self._last and not self._is_lazy:
                return self._guarded(y, is_watched=True)
            return self._issue(Held(Family(self._on_read), self.layout.index, whole=y), None)

        return tree_map(watched, found)

    def _packed(
        self, place: int, inner: Any, layer: Any, x: Any, running: Running, again: Any
    ) -> Any:
        layout, step, (further, reach, _) = self.layout, None, running
        is_rows = isinstance(x, Padded) and x.held.rows is not None
        whole = x.held.whole if isinstance(x, Padded) else x
        rows = x.held.take_rows().unsqueeze(0) if is_rows else layout.pack(whole)
        records = [(entries, len(entries)) for entries in transformers.records().values()]
        shortcut = again(rows)
        found = shortcut() if shortcut else further.packed_after(rows, reach).call(inner, layer)
        further.hand_back(reach)
        for entries, known in records:
            entries[known:] = [self._recorded(entry) for entry in entries[known:]]
        if self._is_lazy:
            call = lambda x: further.after(x).call(inner, layer)  # noqa: E731
            step = _Step(self._latest[1] if is_rows else whole, call, layout.device)

        def hidden(y: Any) -> Any:
            if not isinstance(y, Tensor):
                return y
            rows = y.squeeze(0)
            if self._last is None or (place == self._last and step is None):
                return self._guarded(layout.unpack(rows))
            compute = with_modes(functools.partial(self._whole, rows, step), layout.device)
            return self._issue(
                Held(Family(self._on_read, bool(layout.sharing)), layout.index, rows, compute), step
            )

        return hidden(found) if isinstance(found, Tensor) else tree_map(hidden, found)

    def _issue(self, held: Held, step: _Step | None) -> Padded:
        self._latest = held.family.members[0], step
        return padded(held)

    def _recorded(self, entry: Tensor) -> Tensor:
        """A router's logits, which have a row for each token, in the padded batch's shape."""
        whole = self._guarded(self.layout.unpack(entry.flatten(0, -2)))
        return whole.flatten(0, 1) if entry.dim() == 2 else whole

    def _whole(self, rows: Tensor, step: _Step | None) -> Tensor:
        if step is None:
            return self._guarded(self.layout.unpack(rows))
        if self._is_sharded:
            raise RuntimeError(
                "a padded position was read, which apex.fuse had skipped. A sharded model cannot "
                "run its layers again on one rank alone, so fuse it with unpad=False"
            )
        device, count = self.layout.device, self.layout.count
        before, plain = cuda.random_state(device), _plain(step)
        is_repeatable = torch.equal(before, cuda.random_state(device))
        with torch.no_grad():
            both = rows[:count], self.layout.pack(plain)[0, :count]
            if is_repeatable and not is_close(*both, *self.packing.proofs.rounded_to):
                raise RuntimeError(
                    "apex.fuse had skipped the padding of this batch, and the model has changed "
                    "since. Read its results earlier, or fuse with unpad=False"
                )
        return merged(rows, self.layout.index, plain)

    def _on_read(self, cause: str, watches: bool) -> None:
        if self._is_lazy:
            self.kind.refuse(f"padded positions are read by {cause}; or pass unpad=True", True)
        elif watches:
            self.kind.refuse(f"the states between the layers are kept for {cause}", True)

    def _on_fallback(self, cause: str, watches: bool) -> None:
        """A layer that runs unpacked is no reason to refuse the next pass."""

    def _guarded(self, whole: Tensor, is_watched: bool = False) -> Tensor:
        """Holds the user to the promise that no gradient arrives at the padding."""
        if not (self._drops and whole.requires_grad):
            return whole
        kind, index = self.kind, self.layout.index

        def check(dy: Tensor | None) -> None:
            if dy is None:
                return
            sizes = torch.linalg.vector_norm(dy, math.inf, -1)
            at_padding = sizes.masked_fill(cuda.upload(index >= 0, dy.device), 0).amax()
            is_broken = (at_padding > 0) & sizes.amax().isfinite()
            if not is_watched:
                in_range(
                    "under unpad=True, the number of gradients at padding", is_broken.int(), 0, 0
                )
            elif is_broken:
                kind.refuse("a gradient arrives at padded positions, despite unpad=True", True)
            else:
                kind.is_watched = bool(sizes.amax().isfinite())

        whole.register_hook(check)
        return whole
