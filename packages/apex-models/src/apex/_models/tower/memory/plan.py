"""Decides how much a pass may keep, from the measured peak of a step that kept nothing."""

from __future__ import annotations

import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._core.compat.modules import tree_flatten
from apex._core.compat.training import after_this_backward
from apex._fuse.rule import Unproven
from apex._fuse.swap import count
from apex._models.rules.fp8_weights import Weights
from apex._models.tower import cuda
from apex._models.tower.arguments import Arguments
from apex._models.tower.memory.kept import Kept
from apex._models.tower.memory.offload import Stowed

RULE = "memory"
TILE = 4096  # Tokens. Products this tall are as fast as taller ones.
_FREE_SHARE = 0.1  # Of the card.
_SLACK = 0.95  # Of a cap on reserved memory, the part that allocations can use.
_FORWARD_INPUTS = 400  # In a layer's inputs: ten times what such graphs take, for the next step.
_STATE_BYTES = 8  # What an optimizer may yet allocate for each trained value.
_POOLED_SHARE = 0.75  # Of what layers save, the part that replay does not also copy out of a pool.


class Extent(NamedTuple):
    """A pass's size. What lies outside the layers may follow the padded one."""

    tokens: int
    padded: int


class Memory:
    """That of one tower. A step's *need* is its peak, less what was allocated as it began."""

    def __init__(self, limit: Any, trained: int) -> None:
        self.limit, self._trained = limit, trained  # The option, and the model's trained values.
        self._need: tuple[int, Extent] | None = None
        self._saved = 0.0  # The share of that need which is what the layers save for backward.
        self._layer: tuple[int, float] | None = None  # What one holds: fixed bytes, and per token.
        self._measuring: _Measurement | None = None
        self._share = 1.0  # Of the room, the part that we dare to use.

    def _needed(self, extent: Extent) -> float:
        if self._need is None:
            return float("inf")
        size, known = self._need
        return size * max(1, extent.tokens / known.tokens, extent.padded / known.padded)

    def capacity(self, device: torch.device) -> float:
        """What may still be allocated."""
        state = cuda.memory(device)
        most = min(state.reserved + state.free - _FREE_SHARE * state.total, _SLACK * state.allowed)
        return most - state.allocated - cuda.pooled(device)

    def layer_bytes(self, tokens: int) -> float:
        return float("inf") if self._layer is None else self._layer[0] + self._layer[1] * tokens

    def note_layer(self, size: int, tokens: int, layer: nn.Module, device: torch.device) -> None:
        wide = (weight.numel() for weight in layer.parameters() if weight.dtype is torch.float32)
        casts = min(size, 2 * sum(wide)) if compat.autocast_dtype(device.type) else 0
        if self._layer is None or size > self.layer_bytes(tokens):
            self._layer = casts, (size - casts) / tokens

    def begin(self, device: torch.device, extent: Extent, layers: int, recomputes: bool) -> Plan:
        """For a pass that is not replayed."""
        if type(self.limit) in (int, float):
            cuda.cap(device, self.limit * 2**30)
        measuring = self._measuring
        if measuring is not None and measuring.is_complete:
            if self._need is None or measuring.extent.tokens >= self._need[1].tokens / 2:
                need, self._saved = measuring.need()
                self._need = need, measuring.extent
            self._measuring = None
        elif measuring is not None:
            measuring.is_alone = False
        room = -1.0
        if self._need is not None and (recomputes or cuda.pooled(device)):
            room = self.capacity(device) - self._needed(extent)
            if room < 0 and cuda.release_pools(device):
                room = self.capacity(device) - self._needed(extent)
        is_tight = self.limit == "least" or (bool(self.limit) and room < 0)
        room = 0 if self.limit == "least" else max(room, 0) * self._share
        is_settled = self._need is not None and (room > 0 or not recomputes)
        if self._measuring is None and not is_settled:
            self._measuring = _Measurement(device, extent, is_first=self._need is None)
        is_ample = 2 * layers * self.layer_bytes(extent.tokens) < room
        return Plan(self, extent, room, is_ample, is_tight, self._measuring)

    def recomputed_in_graphs(
        self, device: torch.device, extent: Extent, layers: int, recomputes: bool
    ) -> int:
        """How many layers must be, if graphs of this size are recorded now.

        Their pool serves nothing else, so the step's need may arise twice, but for what they save.
        """
        times = 2 if recomputes else 2 - _POOLED_SHARE * self._saved
        room = self.capacity(device) - _STATE_BYTES * self._trained - times * self._needed(extent)
        if room < 0:
            raise Unproven("there is too little free memory for graphs")
        if not recomputes:
            return 0
        kept = 0 if self.limit == "least" else room * self._share // self.layer_bytes(extent.tokens)
        return layers - min(layers, int(kept))

    def check_forward_graphs(self, device: torch.device, input_bytes: int) -> int:
        """The same for graphs without a backward, which hold one layer's values at a time."""
        if self.capacity(device) < _FORWARD_INPUTS * input_bytes:
            raise Unproven("there is too little free memory for graphs")
        return 0

    def note_failure(self) -> None:
        self._share /= 2


class _Measurement:
    """Lasts from a pass until the first pass after its backward, and so includes the update."""

    def __init__(self, device: torch.device, extent: Extent, is_first: bool) -> None:
        if is_first:  # Loading a model may have taken more than any step.
            cuda.reset_peak(device)
        self._device, self.extent, self.is_complete = device, extent, False
        self.is_alone = True  # A second pass before the first one's backward is never replayed.
        self._start = self._peak = cuda.memory(device).allocated
        self._copies, self._of_backward, self._saved = Weights.made, 0, 0

    def _look(self) -> None:
        """More than once, since programs reset the peak too."""
        self._peak = max(self._peak, cuda.memory(self._device).peak)

    def await_backward(self, found: Any) -> None:
        """`found` is a layer's result."""

        def end() -> None:
            self._look()
            self.is_complete, self._of_backward = True, self._peak - self._start

        self._saved = cuda.memory(self._device).allocated - self._start
        for y in tree_flatten(found)[0]:
            if isinstance(y, Tensor) and y.requires_grad:
                y.register_hook(lambda _: after_this_backward(end))

    def need(self) -> tuple[int, float]:
        """In bytes, and the share that the layers save and the update does not need after them.

        What the update has allocated for good, as an optimizer's state, is not needed again.
        """
        self._look()
        of_update = self._peak - max(self._start, cuda.memory(self._device).allocated)
        copies = Weights.made - self._copies
        need = max(0, self._of_backward - copies, of_update)
        saved = min(self._saved - copies, need - max(of_update, 0)) * self.is_alone
        return need, max(saved, 0) / max(need, 1)


class Plan:
    """That of one pass. When it holds more than its `room`, the earliest layers give way.

    They first drop all but attention's result, which saves the most time for its bytes.
    """

    def __init__(
        self,
        memory: Memory,
        extent: Extent,
        room: float,
        ample: bool,
        tight: bool,
        measurement: Any,
    ) -> None:
        self._memory, self._extent, self._room = memory, extent, room
        self._is_ample, self._is_tight, self.measurement = ample, tight, measurement
        self._held: list[
            list[Any]
        ] = []  # Each call, weakly, its bytes, and attention's among them.
        self._stowed: Stowed | None = None

    def stow(self, x: Tensor) -> Stowed:
        self._stowed = Stowed(x, self._stowed)
        return self._stowed

    def run(
        self, forward: Callable[..., Any], layer: nn.Module, given: Arguments, retries: bool
    ) -> Any:
        """A layer that the user has checkpointed."""
        call = Kept(forward, layer, given, TILE * self._is_tight)
        try:
            found = given.call(forward, layer) if self._is_ample else call.run()
        except torch.cuda.OutOfMemoryError:
            if not (retries and self._room):
                raise
        else:
            if self._is_ample:
                count(layer, RULE)
            else:
                self._account(call, layer, given.leaves[0].device)
            return found
        call.rewind()
        self._memory.note_failure()
        self._room, self._is_ample = 0, False
        self._make_room()
        return self.run(forward, layer, given, False)

    def _account(self, call: Kept, layer: nn.Module, device: torch.device) -> None:
        size, of_attention = call.sizes()
        self._memory.note_layer(size, self._extent.tokens, layer, device)
        self._held.append([weakref.ref(call), size, of_attention, weakref.ref(layer)])
        count(layer, RULE)
        self._make_room()
        if self._is_tight:
            call.stow(self.stow)

    def _make_room(self) -> None:
        excess = sum(entry[1] for entry in self._held) - self._room
        for attention_too in (False, True):
            for entry in self._held:
                reference, size, of_attention, layer = entry
                left = 0 if attention_too else of_attention
                if (excess > 0 or not self._room) and (size > left or layer is not None):
                    call = reference()
                    if call is not None:
                        call.drop(attention_too)
                    if layer is not None:
                        self._note_recomputed(layer())
                    entry[1], entry[3], excess = left, None, excess - (size - left)

    def _note_recomputed(self, layer: Any) -> None:
        count(layer, RULE, calls=-1)
        least = self._memory.limit == "least"
        why = "the step is being measured" if self.measurement else "it does not fit into memory"
        count(layer, RULE, "it is recomputed, since " + ('memory="least"' if least else why))
