"""Connects the chunked linear cross entropy to autograd and torch.compile.

A reduced loss gets its gradients in forward, while each chunk's logits exist, and backward only
scales them. With `reduction="none"` each token's scale is unknown until backward, which therefore
computes the logits again.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import compat
from apex._core.dispatch import Operation
from apex._transformer import linear_chunks, loss, loss_launch, loss_reference
from apex._transformer.linear_chunks import Options
from apex._transformer.operators import define, wants_standard_operators

SCALE = Operation("scale_gradient", loss_launch.scale_gradient, loss_reference.scale_gradient)
_NOTHING = (False, False, False)


def _run(*args: Any) -> list[Tensor]:
    return linear_chunks.sweep(*args[:7], Options(*args[7:]))  # type: ignore[call-arg]


def _fake(x: Tensor, weight: Tensor, *args: Any) -> list[Tensor]:
    outputs = linear_chunks.allocate(x, weight, args[4], Options(*args[5:]))
    return linear_chunks.present(outputs, args[4])


_OPERATOR = define(
    "linear_cross_entropy",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor labels, Tensor? weights, Tensor? dlosses,"
    " bool[] wanted, int ignore_index, float smoothing, ScalarType dtype, ScalarType accumulator,"
    " SymInt chunk_size) -> Tensor[]",
    _run,
    _fake,
)


def _sweep(
    tensors: Sequence[Any], dlosses: Tensor | None, wanted: Sequence[bool], options: Sequence[Any]
) -> list[Tensor]:
    # On every device, since tracing the loop would tie the graph to the number of tokens.
    run = _OPERATOR if _OPERATOR is not None and compat.is_compiling() else _run
    return run(*tensors, dlosses, list(wanted), *options)


def _unchunked(tensors: Sequence[Any], options: Sequence[Any], reduction: str) -> Tensor:
    """The same loss from the full logits, for what must differentiate or record every step."""
    x, weight, bias, labels, weights = tensors
    ignore_index, smoothing, dtype = options[:3]
    logits = functional.linear(
        x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    )
    return loss.reduced_loss(logits, labels, weights, ignore_index, smoothing, reduction)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        weights: Tensor | None,
        wanted: tuple[bool, ...],
        options: tuple[Any, ...],
        reduction: str,
    ) -> Tensor:
        tensors = (x, weight, bias, labels, weights)
        early = _NOTHING if reduction == "none" else wanted
        losses, shares, *gradients = _sweep(tensors, None, early, options)
        divisor = shares.sum() if reduction == "mean" else None
        ctx.call = (wanted, options, reduction)
        if compat.is_compiling():
            ctx.save_for_backward(*tensors, divisor, *gradients)
        else:
            ctx.save_for_backward(*tensors, divisor)
            ctx.gradients = gradients
        if divisor is not None:
            return losses.sum() / divisor
        return losses if reduction == "none" else losses.sum()

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        wanted, options, reduction = ctx.call
        saved = ctx.saved_tensors
        tensors, divisor, gradients = saved[:5], saved[5], saved[6:]
        leaves = [tensor for tensor, keep in zip(tensors, wanted) if keep]
        if not compat.is_compiling():
            # These are scaled in place and given away, so another backward computes its own.
            gradients, ctx.gradients = ctx.gradients, ()

        if torch.is_grad_enabled():  # For a second derivative.
            # Aliases keep one leaf's gradient from including a path through another leaf.
            aliases = [t.view_as(t) if keep else t for t, keep in zip(tensors, wanted)]
            again = _unchunked([*aliases, *tensors[3:]], options, reduction)
            leaves = [alias for alias, keep in zip(aliases, wanted) if keep]
            results = list(torch.autograd.grad(again, leaves, dloss, create_graph=True))
        elif reduction == "none":
            gradients = _sweep(tensors, dloss, wanted, options)[2:]
            results = [gradient.to(leaf.dtype) for gradient, leaf in zip(gradients, leaves)]
        else:
            gradients = gradients or _sweep(tensors, None, wanted, options)[2:]
            # A mean over no tokens is NaN, but has a zero gradient.
            scale = dloss if divisor is None else (dloss / divisor).masked_fill(divisor == 0, 0)
            results = [SCALE(g, scale, leaf.dtype) for g, leaf in zip(gradients, leaves)]
        return (*[results.pop(0) if keep else None for keep in wanted], *[None] * 5)


def reduced_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weights: Tensor | None,
    options: Options,
    reduction: str,
) -> Tensor:
    """The differentiable loss, in fp32 or wider, of a [tokens, width] input that is valid."""
    tensors = (x, weight, bias, labels, weights)
    if wants_standard_operators():
        return _unchunked(tensors, options, reduction)
    wanted = (x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad)
    if torch.is_grad_enabled() and any(wanted):
        result: Tensor = _LinearCrossEntropy.apply(*tensors, wanted, tuple(options), reduction)
        return result
    losses, shares = _sweep(tensors, None, _NOTHING, options)
    return loss.reduce(losses, shares, reduction)
