"""The autograd node of a replayed layer. It hands out copies, never the graphs' own memory."""

from __future__ import annotations

import weakref
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat, modes
from apex._models.tower import cuda
from apex._models.tower.replay.call import Recording


class Ticket:
    """Held by a node. While it is valid, the pool has what that node's forward saved."""

    def __init__(self, recording: Recording, tickets: Tickets) -> None:
        self.recording, self.tickets = recording, tickets
        self.device = recording.forward.inputs[0].device
        self.random_state = cuda.random_state(self.device)
        self.is_valid = True


class Tickets:
    """The replayed forwards whose backward is still due, from the first layer on.

    Graphs were recorded as a stack: a layer's graphs use the memory of all later layers.
    """

    def __init__(self) -> None:
        self._stack: list[weakref.ref[Ticket]] = []

    def are_due(self) -> bool:
        """Whether any node is still alive. If none is, a new pass may begin."""
        if any(reference() is not None for reference in self._stack):
            return True
        self._stack.clear()
        return False

    def issue(self, recording: Recording) -> Ticket:
        ticket = Ticket(recording, self)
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


def _copied_together(gradients: Sequence[Any]) -> list[Any]:
    """Copies in one launch for each dtype, which for adapters is many times as fast."""
    copies = list(gradients)
    for dtype in {gradient.dtype for gradient in gradients if gradient is not None}:
        places = [at for at, g in enumerate(gradients) if g is not None and g.dtype is dtype]
        for at, copy in zip(places, compat.clone_tensors([gradients[at] for at in places])):
            copies[at] = copy
    return copies


def _forward(recording: Recording, tensors: Sequence[Tensor]) -> list[Tensor]:
    recording.write(recording.forward, (), tensors)
    recording.forward.replay()
    return [result.clone() for result in recording.forward.outputs]


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Ticket, stow: Any, *tensors: Tensor) -> Any:
        """`tensors` are the layer's arguments, and then its trained weights."""
        recording = ticket.recording
        results = _forward(recording, tensors)
        ctx.set_materialize_grads(False)
        ctx.ticket, ctx.stowed = ticket, None if stow is None else stow(tensors[0])
        ctx.save_for_backward(*tensors[stow is not None :])
        pairs = zip(results, recording.call.result.specs)
        ctx.mark_non_differentiable(*[y for y, spec in pairs if not spec.requires_grad])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        ticket, saved = ctx.ticket, ctx.saved_tensors  # This raises if one was written since.
        recording, call = ticket.recording, ticket.recording.call
        if ctx.stowed is not None:
            if torch.is_grad_enabled():
                raise RuntimeError('memory="least" gives no second derivatives of replayed layers')
            saved = (ctx.stowed.fetch().requires_grad_(ctx.needs_input_grad[2]), *saved)
        arguments, intact = (
            saved[: len(call.form.specs)],
            ticket.is_valid and call.weights.are_in_place(),
        )
        if ticket.is_valid:
            ticket.tickets.void(ticket)
        if not intact or torch.is_grad_enabled() or not modes.is_plain_eager(grads):
            if not call.holds():
                raise RuntimeError(
                    f"a {type(call.layer).__name__} has changed between its forward and this "
                    "backward, which needs to run it again; fuse with graphs=False"
                )
            with cuda.random_numbers_from(ticket.device, ticket.random_state):
                return (None, None, *call.recompute(arguments, grads, recording.size))
        recording.write(recording.backward, grads, arguments)
        if recording.recomputes:
            with cuda.random_numbers_from(ticket.device, ticket.random_state):
                recording.backward.replay()
        else:
            recording.backward.replay()
        found, count = recording.gradients(grads), len(arguments)
        of_arguments = [None if grad is None else grad.clone() for grad in found[:count]]
        return (None, None, *of_arguments, *_copied_together(found[count:]))


_apply = compat.bare_apply(Replayed)


def replay(ticket: Ticket, tensors: Sequence[Tensor], stow: Any) -> Any:
    """`stow`, if given, keeps the layer's input on the host."""
    call = ticket.recording.call
    if call.trains:
        results = _apply(ticket, stow, *tensors, *call.weights.trained)
    else:
        results = _forward(ticket.recording, tensors)
    return call.result.filled(results, ticket.recording.size).nested()[0][0]
