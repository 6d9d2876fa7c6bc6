"""The custom operators through which torch.compile runs a block.

An operator takes and returns no None inside a list. `biased` says which biases exist, and an empty
vector stands for a saved entry that does not: all others are matrices.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.operators import define
from apex._dense import chain, passes
from apex._dense.settings import Settings
from apex._dense.steps import Tensors

_CALL = "bool[] biased, bool[] needs, int[] activations, bool gated, bool recompute"


def block(x: Tensor, settings: Settings, *parameters: Tensor | None) -> Tensor:
    training = torch.is_grad_enabled()
    y: Tensor = torch.ops.apex.dense_forward(
        x,
        [parameter for parameter in parameters if parameter is not None],
        [bias is not None for bias in parameters[1::2]],
        [training and t is not None and t.requires_grad for t in (x, *parameters)],
        list(settings.activations),
        settings.gated,
        settings.recompute,
    )[0]
    return y


def _spread(present: Sequence[Tensor], biased: Sequence[bool]) -> Tensors:
    remaining = iter(present)
    return [next(remaining) if exists else None for bias in biased for exists in (True, bias)]


def _settings(activations: Sequence[int], gated: bool, recompute: bool) -> Settings:
    return Settings(tuple(activations), gated, recompute)


def _forward(
    x: Tensor, present: list[Tensor], biased: list[bool], needs: list[bool], *settings: Any
) -> list[Tensor]:
    """Its own fake, since every step takes the PyTorch statement for a fake tensor."""
    y, saved = passes.forward(x, _spread(present, biased), _settings(*settings), needs, True)
    if not any(needs):
        return [y]
    return [y, *[x.new_empty(0) if tensor is None else tensor for tensor in saved]]


def _backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    present: list[Tensor],
    saved: list[Tensor],
    biased: list[bool],
    needs: list[bool],
    *settings: Any,
) -> list[Tensor]:
    parameters = _spread(present, biased)
    entries = [tensor if tensor.dim() == 2 else None for tensor in saved]
    wanted = passes.gradient_types(x, parameters, needs)
    grads = passes.backward(dy, x, y, parameters[::2], entries, _settings(*settings), wanted)
    return [grad for grad in grads if grad is not None]


def _fake_backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    present: list[Tensor],
    saved: list[Tensor],
    biased: list[bool],
    needs: list[bool],
    *settings: Any,
) -> list[Tensor]:
    inputs = zip((x, *_spread(present, biased)), needs)
    return [t.new_empty(t.shape) for t, needed in inputs if needed and t is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, present, *ctx.call = inputs
    y = output[0] if chain.needs_output(_settings(*ctx.call[2:])) else None
    ctx.save_for_backward(x, y, *present, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.count = len(present)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    x, y, *rest = ctx.saved_tensors
    present, saved = rest[: ctx.count], rest[ctx.count :]
    biased, needs = ctx.call[:2]
    found = iter(torch.ops.apex.dense_backward(grads[0], x, y, present, saved, *ctx.call))
    inputs = zip((x, *_spread(present, biased)), needs)
    dx, *others = [next(found) if needed else None for t, needed in inputs if t is not None]
    return (dx, others, *[None] * len(ctx.call))


if compat.HAS_CUSTOM_OP:
    define(
        "dense_forward", f"(Tensor x, Tensor[] parameters, {_CALL}) -> Tensor[]", _forward, _forward
    ).register_autograd(_differentiate, setup_context=_save)
    define(
        "dense_backward",
        f"(Tensor dy, Tensor x, Tensor? y, Tensor[] parameters, Tensor[] saved, {_CALL})"
        " -> Tensor[]",
        _backward,
        _fake_backward,
    )
