"""The autograd node of a replayed layer. It hands out copies, never the graphs' own memory."""

from __future__ import annotations

import weakref
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat, modes
from apex._core.compat.tensors import version_of
from apex._models.replay import cuda
from apex._models.replay.arguments import Spec, unflatten
from apex._models.replay.call import Recording, random_numbers_from


class Ticket:
    """Held by a node. While it is valid, the pool has what that node's forward saved."""

    def __init__(self, recording: Recording, length: int, tickets: Tickets) -> None:
        self.recording, self.length, self.tickets = recording, length, tickets
        self.random_state = cuda.random_state(recording.call.device)
        self.is_valid = True


class Tickets:
    """The replayed forwards whose backward is still due, from the first layer on.

    Graphs were recorded as a stack: a layer's graphs use the memory of all later layers.
    """

    def __init__(self) -> None:
        self._stack: list[weakref.ref[Ticket]] = []
        self._padded: dict[int, tuple[Tensor, int, Tensor]] = {}

    def are_due(self) -> bool:
        """Whether any node is still alive. If none is, a new pass may begin."""
        if any(reference() is not None for reference in self._stack):
            return True
        self._stack.clear()
        self._padded.clear()
        return False

    def issue(self, recording: Recording, length: int) -> Ticket:
        ticket = Ticket(recording, length, self)
        self._stack.append(weakref.ref(ticket))
        return ticket

    def void(self, last: Ticket | None = None) -> None:
        """End `last` and all that came after it; by default, all."""
        while self._stack:
            ticket = self._stack.pop()()
            if ticket is not None:
                ticket.is_valid = False
                if ticket is last:
                    return

    def pad(self, spec: Spec, tensor: Tensor, length: int, padded: int) -> Tensor:
        """Masks and rotary tables are the same for many layers, and are padded once in a pass."""
        if length == padded or spec.requires_grad:
            return spec.pad(tensor, length, padded)
        known = self._padded.get(id(tensor))
        if known is None or known[1] != version_of(tensor):
            known = (tensor, version_of(tensor), spec.pad(tensor, length, padded))
            self._padded[id(tensor)] = known
        return known[2]


def _copied(spec: Spec, tensor: Tensor | None, length: int) -> Tensor | None:
    return None if tensor is None else spec.cut(tensor, length).clone()


def _copied_together(gradients: Sequence[Any]) -> list[Any]:
    """Copies in one launch for each dtype, which for adapters is many times as fast."""
    copies = list(gradients)
    for dtype in {gradient.dtype for gradient in gradients if gradient is not None}:
        places = [at for at, g in enumerate(gradients) if g is not None and g.dtype is dtype]
        group = [gradients[at] for at in places]
        fresh = [torch.empty_like(gradient) for gradient in group]
        compat.copy_tensors(fresh, group)
        for at, copy in zip(places, fresh):
            copies[at] = copy
    return copies


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Ticket, *tensors: Tensor) -> Any:
        """`tensors` are the layer's arguments, and then its trained weights."""
        recording, length = ticket.recording, ticket.length
        for spec, tensor, place in zip(recording.call.specs, tensors, recording.forward.inputs):
            place.copy_(ticket.tickets.pad(spec, tensor, length, recording.length))
        recording.forward.replay()
        ctx.ticket = ticket
        ctx.save_for_backward(*tensors)
        pairs = list(zip(recording.results, recording.forward.outputs))
        results = [_copied(spec, result, length) for spec, result in pairs]
        ctx.mark_non_differentiable(
            *[y for y, (s, _) in zip(results, pairs) if not s.requires_grad]
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        ticket, saved = ctx.ticket, ctx.saved_tensors  # This raises if one was written since.
        recording, length = ticket.recording, ticket.length
        call, count = recording.call, len(recording.call.specs)
        intact = ticket.is_valid and call.snapshot.is_in_place()
        if ticket.is_valid:
            ticket.tickets.void(ticket)
        if not intact or torch.is_grad_enabled() or not modes.is_plain_eager(grads):
            if not call.snapshot.holds():
                raise RuntimeError(
                    f"a {type(call.layer).__name__} has changed between its forward and this "
                    "backward, which needs to run it again; fuse without graphs=True"
                )
            with random_numbers_from(call.device, ticket.random_state):
                return (None, *call.recompute(saved[:count], grads, length, recording.length))
        for spec, grad, place in zip(recording.results, grads, recording.backward.inputs):
            place.copy_(spec.pad(grad, length, recording.length))
        recording.backward.replay()
        found = recording.backward.outputs
        of_inputs = [_copied(spec, grad, length) for spec, grad in zip(call.specs, found)]
        return (None, *of_inputs, *_copied_together(found[count:]))


_apply = compat.bare_apply(Replayed)


def replay(ticket: Ticket, tensors: Sequence[Tensor]) -> Any:
    call = ticket.recording.call
    return unflatten(call.result, iter(_apply(ticket, *tensors, *call.snapshot.trained)))
