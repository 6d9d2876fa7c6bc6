"""What one call of a layer has saved for backward, which we may drop at any time.

A dropped tensor is computed again when backward asks for it, with the same random numbers. So a
plan is free to change its mind, and no plan changes a gradient.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from apex._core import compat
from apex._core.compat.tensors import version_of
from apex._models.libraries import peft
from apex._models.libraries.bitsandbytes import tensors_of_states
from apex._models.proof.snapshot import versions
from apex._models.rules.fp8_weights import copies_in
from apex._models.tower import cuda
from apex._models.tower.arguments import Arguments


class _Running(threading.local):
    call: Kept | None = None


running = _Running()


class _Slot:
    """Autograd holds it in a saved tensor's place, and lets it go when it is done with that."""

    __slots__ = ("__weakref__", "layout", "owner", "tensor", "version")

    def __init__(self, owner: Kept, tensor: Tensor) -> None:
        self.owner, self.layout = owner, (tensor.shape, tensor.dtype)
        self.fill(tensor)

    def fill(self, tensor: Tensor) -> None:
        if (tensor.shape, tensor.dtype) != self.layout:
            raise RuntimeError("a layer took another course when it was recomputed")
        self.tensor: Tensor | None = tensor.detach()
        self.version = version_of(tensor)

    def unpack(self) -> Tensor:
        if self.tensor is None:
            self.owner.recompute()
        assert self.tensor is not None
        _check_unwritten(self.tensor, self.version)
        return self.tensor


def _check_unwritten(tensor: Tensor, version: int) -> None:
    if version_of(tensor) != version:
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} that backward needs has been modified by an "
            "inplace operation"
        )


class _Attention(NamedTuple):
    """One call of attention, which a recomputation can skip."""

    slots: range
    # For the slots that hold q, k or v: which of them, and the size, strides and offset in it.
    views: dict[int, tuple[Any, ...]]
    result: Tensor
    version: int
    numbers: Any  # The generators' states after it.


class _Done(Exception):
    """A recomputation has saved its last tensor."""


def _address(tensor: Tensor) -> int:
    return (
        tensor.untyped_storage().data_ptr()
        if compat.has_storage(tensor) and type(tensor) in (Tensor, nn.Parameter)
        else 0
    )


class Kept:
    def __init__(
        self, forward: Callable[..., Any], layer: nn.Module, given: Arguments, tile: int
    ) -> None:
        self._forward, self._layer, self._given = forward, layer, given
        self.tile = tile  # If not 0, an MLP takes so many tokens at a time.
        self._device = given.leaves[0].device
        self._cast, self._numbers = compat.autocast_dtype(self._device.type), self._generators()
        self._versions = list(zip(given.tensors(), versions(given.tensors())))
        self._slots: list[weakref.ref[_Slot]] = []
        self._attentions: dict[int, _Attention] = {}  # By their first slot.
        self._cursor: int | None = None  # In a recomputation, the next slot to fill.
        self._input: Any = None  # Once it has been sent to the host.

    def _generators(self) -> tuple[Tensor, Tensor]:
        return cuda.random_state(self._device), torch.get_rng_state()

    def _set_generators(self, numbers: tuple[Tensor, Tensor]) -> None:
        torch.set_rng_state(numbers[1])
        cuda.set_random_state(self._device, numbers[0])

    @contextlib.contextmanager
    def _running(self, pack: Callable[[Tensor], Any], unpack: Any) -> Iterator[None]:
        outer, running.call = running.call, self
        try:
            with saved_tensors_hooks(pack, unpack):
                yield
        finally:
            running.call = outer

    def run(self) -> Any:
        def pack(tensor: Tensor) -> _Slot:
            slot = _Slot(self, tensor)
            self._slots.append(weakref.ref(slot))
            return slot

        self._scales = peft.scales_in(self._layer)
        with self._running(pack, _Slot.unpack):
            return self._given.call(self._forward, self._layer)

    def rewind(self) -> None:
        """For another try after `run` has failed."""
        self._set_generators(self._numbers)

    def _held(self, places: Any) -> list[Tensor]:
        slots = (self._slots[place]() for place in places)
        return [slot.tensor for slot in slots if slot is not None and slot.tensor is not None]

    def _of_attention(self) -> set[int]:
        return {
            at for each in self._attentions.values() for at in each.slots if at not in each.views
        }

    def sizes(self) -> tuple[int, int]:
        """The bytes that it holds beside weights and arguments: in all, and for attention alone."""
        free = [*self._layer.parameters(), *self._layer.buffers(), *self._given.tensors()]
        known = {
            0,
            *map(_address, (*free, *tensors_of_states(self._layer), *copies_in(self._layer))),
        }
        results = [each.result for each in self._attentions.values()]

        def total(places: Any) -> int:
            tensors = {_address(tensor): tensor for tensor in (*self._held(places), *results)}
            return sum(t.untyped_storage().nbytes() for at, t in tensors.items() if at not in known)

        return total(range(len(self._slots))), total(self._of_attention())

    def drop(self, attention_too: bool) -> None:
        if attention_too:
            self._attentions.clear()
        spared = self._of_attention()
        for place, reference in enumerate(self._slots):
            slot = reference()
            if slot is not None and place not in spared:
                slot.tensor = None

    def stow(self, send: Callable[[Tensor], Any]) -> None:
        """`send` moves the layer's input to the host, and returns what has its `fetch`."""
        x, *others = self._given.leaves
        self._input, self._versions = (send(x), x.requires_grad), self._versions[1:]
        self._given = self._given._replace(leaves=[None, *others])

    def recompute(self) -> None:
        for tensor, version in self._versions:
            if not tensor.is_inference():
                _check_unwritten(tensor, version)
        leaves = [
            leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf
            for leaf in self._given.leaves
        ]
        if self._input is not None:
            leaves[0] = self._input[0].fetch().requires_grad_(self._input[1])
        before, self._cursor = self._generators(), 0
        self._set_generators(self._numbers)
        autocast = torch.autocast(self._device.type, self._cast, self._cast is not None)
        refilling = self._running(self._refill, lambda saved: saved)
        try:
            with torch.enable_grad(), autocast, peft.scaled(self._scales), refilling:
                self._given.call(self._forward, self._layer, leaves)
            raise RuntimeError("a layer took another course when it was recomputed")
        except _Done:
            pass
        finally:
            self._cursor = None
            self._set_generators(before)
        self._attentions.clear()  # Autograd's slots now hold all that is needed.

    def _refill(self, tensor: Tensor | None) -> None:
        assert self._cursor is not None
        slot = self._slots[self._cursor]()
        if slot is not None and tensor is not None and slot.tensor is None:
            slot.fill(tensor)
        self._cursor += 1
        if self._cursor == len(self._slots):
            raise _Done

    def attention(self, call: Callable[[], Any], heads: tuple[Tensor, ...]) -> Any:
        if self._cursor is None:
            return self._note_attention(call, heads)
        known = self._attentions.get(self._cursor)
        if known is None or version_of(known.result) != known.version:
            return call()
        for place in known.slots:
            which, size, strides, offset = known.views.get(place) or (None,) * 4
            head = None if which is None else heads[which].detach()
            self._refill(
                head
                if head is None
                else head.as_strided(size, strides, head.storage_offset() + offset)
            )
        self._set_generators(known.numbers)
        return known.result.detach().requires_grad_(), None

    def _note_attention(self, call: Callable[[], Any], heads: tuple[Tensor, ...]) -> Any:
        start, (y, weights) = len(self._slots), call()
        slots, views = range(start, len(self._slots)), {}
        for place in slots:
            for saved in self._held([place]):
                for which, head in enumerate(heads):
                    if _address(saved) == _address(head) and saved.dtype is head.dtype:
                        offset = saved.storage_offset() - head.storage_offset()
                        views[place] = (which, saved.shape, saved.stride(), offset)
        if slots and weights is None:
            self._attentions[start] = _Attention(
                slots, views, y.detach(), version_of(y), self._generators()
            )
        return y, weights


def attention(call: Callable[[], Any], *heads: Tensor) -> Any:
    """`call()`, which is transformers' attention over these q, k and v."""
    if running.call is None or not torch.is_grad_enabled():
        return call()
    return running.call.attention(call, heads)
