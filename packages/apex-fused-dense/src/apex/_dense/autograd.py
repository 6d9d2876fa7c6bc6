"""Connects the blocks and the bare gate to autograd."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._dense import chain, passes, reference, steps
from apex._dense.settings import Settings
from apex._dense.steps import Tensors, Wanted


def record(
    ctx: Any, x: Tensor, parameters: Tensors, settings: Settings, needs: Sequence[bool]
) -> Tensor:
    """The forward of a Function. `needs` is for x, then each parameter."""
    y, saved = passes.forward(x, parameters, settings, needs, False)
    ctx.save_for_backward(x, y if chain.needs_output(settings) else None, *parameters, *saved)
    ctx.settings, ctx.wanted = settings, passes.gradient_types(x, parameters, needs)
    return y


def differentiate(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    """The gradients of x and of each parameter, from what `record` kept."""
    x, y, *rest = ctx.saved_tensors
    wanted = ctx.wanted
    parameters, saved = rest[: len(wanted) - 1], rest[len(wanted) - 1 :]
    if not torch.is_grad_enabled():
        return passes.backward(dy, x, y, parameters[::2], saved, ctx.settings, wanted)
    return from_inputs(dy, x, parameters, ctx.settings, wanted)


def from_inputs(
    dy: Tensor, x: Tensor, parameters: Tensors, settings: Settings, wanted: Wanted
) -> list[Tensor | None]:
    """The same by running the PyTorch statement again, which can be differentiated further."""
    further = torch.is_grad_enabled()
    with torch.enable_grad(), steps.in_own_dtype(x):
        # Aliases keep apart inputs that depend on each other.
        tensors: Any = (x, *parameters)
        inputs = [t if dtype is None else t.view_as(t) for t, dtype in zip(tensors, wanted)]
        leaves = [tensor for tensor, dtype in zip(inputs, wanted) if dtype is not None]
        y = reference.block(inputs[0], inputs[1:], settings)
        grads = iter(torch.autograd.grad(y, leaves, dy, create_graph=further))
    return [None if dtype is None else next(grads) for dtype in wanted]


class BlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, x: Tensor, *parameters: Tensor | None) -> Tensor:
        return record(ctx, x, parameters, settings, ctx.needs_input_grad[1:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return (None, *differentiate(ctx, dy))


_apply_block = compat.bare_apply(BlockFunction)


def block(x: Tensor, settings: Settings, *parameters: Tensor | None) -> Tensor:
    if torch.is_grad_enabled():
        for tensor in (*parameters, x):
            if tensor is not None and tensor.requires_grad:
                y: Tensor = _apply_block(settings, x, *parameters)
                return y
    return passes.forward(x, parameters, settings, (False,) * (1 + len(parameters)), False)[0]


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    h = steps.GATE(steps.as_matrix(gate), steps.as_matrix(up), False)
    return h if gate.dim() == 2 else h.view(gate.shape).detach()


class GateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gate(gate, up)

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        matrices = [steps.as_matrix(tensor) for tensor in (dh, *ctx.saved_tensors)]
        run: Any = reference.gate_backward if torch.is_grad_enabled() else steps.GATE_BACKWARD
        dgate, dup, _ = run(*matrices, False, False)
        return dgate.view(dh.shape), dup.view(dh.shape)


def gate(gate: Tensor, up: Tensor) -> Tensor:
    if torch.is_grad_enabled() and (gate.requires_grad or up.requires_grad):
        h: Tensor = GateFunction.apply(gate, up)
        return h
    return _gate(gate, up)
