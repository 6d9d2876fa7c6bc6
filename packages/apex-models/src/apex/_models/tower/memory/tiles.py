"""Runs an MLP on a few thousand tokens at a time, forward and backward."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from apex._core.compat.modules import hooks_of
from apex._fuse.parts.activation import activation_name
from apex._fuse.parts.linear import is_dense
from apex._fuse.rule import is_plain
from apex._models.tower.memory.kept import running


class _Saved(torch.autograd.Function):
    """Saves the MLP's input first, so that a recomputation of the layer may stop before the MLP."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, fetched: list[Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.fetched = fetched
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> Any:  # type: ignore[override]
        ctx.fetched.clear()
        return dx, None


def _is_tokenwise(part: nn.Module) -> bool:
    idle = type(part) in (nn.Dropout, nn.Identity)
    known = idle or is_dense(part) or activation_name(part) is not None
    return known and not any(map(hooks_of, part.modules()))


def in_tiles(inner: Callable[..., Any], mlp: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For a module whose formula has been proven to be an MLP's."""
    tile = running.call.tile if running.call else 0
    x: Any = args[0] if len(args) == 1 else None
    fits = tile and is_plain(x) and x.requires_grad and torch.is_grad_enabled()
    if (
        not fits
        or kwargs
        or x.shape[:-1].numel() <= tile
        or not all(map(_is_tokenwise, mlp.children()))
    ):  # type: ignore[union-attr]
        return inner(mlp, *args, **kwargs)
    fetched: list[Tensor] = []
    rows = _Saved.apply(x.flatten(0, -2), fetched)  # type: ignore[union-attr]
    node, first_time = rows.grad_fn, dict(enumerate(rows.split(tile)))

    # Checkpointing puts back the generators of the devices that its arguments are on.
    marker = x.new_empty(0)  # type: ignore[union-attr]

    def run(place: int, _: Tensor) -> Any:
        if place in first_time:
            return inner(mlp, first_time.pop(place))
        if not fetched:
            fetched.extend(node.saved_tensors[0].detach().split(tile))
        return inner(mlp, fetched[place].detach().requires_grad_())

    with saved_tensors_hooks(
        lambda saved: saved, lambda saved: saved
    ):  # Only the marker meets these.
        results = [checkpoint(run, at, marker, use_reentrant=False) for at in list(first_time)]
    return torch.cat(results).unflatten(0, x.shape[:-1])  # type: ignore[union-attr]
