"""Rotary embedding in Apex's four layouts, each validated and restated as one general problem."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._transformer import rotary_launch, rotary_reference
from apex._transformer.checks import check_constant, check_floating, refuse
from apex._transformer.operators import needs_function, operation

ROTATE = operation(
    "rotary",
    "(Tensor x, Tensor cos, Tensor? sin, Tensor? inner_cos, Tensor? inner_sin, Tensor? starts,"
    " bool transpose, bool inner_major) -> Tensor",
    rotary_launch.rotate,
    rotary_reference.rotate,
    lambda x, *rest: rotary_launch.allocate(x, rest[-1]),
)


class Rotation(NamedTuple):
    """All that `rotary_launch.rotate` needs beside the data."""

    tables: tuple[Tensor | None, ...]  # cos, sin, inner_cos, inner_sin, starts
    dims: tuple[int, ...]  # The data's shape in the kernel's five dimensions.
    inner_major: bool = False


def _tables(x: Tensor, named: dict[str, Tensor], axis: int, rows: int) -> list[Tensor]:
    """Each table as [its rows, width]. `axis` holds the rows, of which x needs `rows`."""
    first_name, first = next(iter(named.items()))
    layout = "[positions, 1, 1, width]" if axis == 0 else "[1, positions, 1, width]"
    for name, table in named.items():
        if table.dim() != 4 or table.shape[1 - axis] != 1 or table.shape[2] != 1:
            refuse(name, f"of shape {layout}", table)
        if table.shape[axis] < rows:
            refuse(name, f"of shape {layout} with at least {rows} positions", table)
        if table.shape[3] % 2 or table.shape[3] > x.shape[-1]:
            refuse(name, f"of an even width up to the head's {x.shape[-1]} channels", table)
        if table.dtype not in (torch.float32, x.dtype) or table.device != x.device:
            refuse(name, f"torch.float32 or the input's {x.dtype}, on {x.device}", table)
        if table.dtype != first.dtype or table.shape[3] != first.shape[3]:
            refuse(name, f"like {first_name}, {first.dtype} of width {first.shape[3]}", table)
    return [table[:, 0, 0] if axis == 0 else table[0, :, 0] for table in named.values()]


def _angles(x: Tensor, freqs: Tensor, rows: int) -> Tensor:
    if freqs.dtype is not torch.float32 and freqs.dtype is not torch.float64:
        refuse("freqs", "torch.float32, since 16 bits cannot hold an angle", freqs)
    return _tables(x, {"freqs": freqs}, 0, rows)[0]


def sbhd(x: Tensor, freqs: Tensor, batch_major: bool) -> Rotation:
    check_floating("input", x, "sequence", "batch", "heads", "channels")
    tables = (_angles(x, freqs, x.shape[0]), None, None, None, None)
    return Rotation(tables, (1, *x.shape), bool(batch_major))


def cached(x: Tensor, cos: Tensor, sin: Tensor, batch_major: bool) -> Rotation:
    check_floating("input", x, "sequence", "batch", "heads", "channels")
    tables = _tables(x, {"cos": cos, "sin": sin}, 0, x.shape[0])
    return Rotation((*tables, None, None, None), (1, *x.shape), bool(batch_major))


def packed(x: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Rotation:
    check_floating("input", x, "tokens", "heads", "channels")
    integer = cu_seqlens.dtype in (torch.int32, torch.int64)
    if not integer or cu_seqlens.dim() != 1 or not len(cu_seqlens) or cu_seqlens.device != x.device:
        refuse("cu_seqlens", f"int32 or int64 of shape [sequences + 1] on {x.device}", cu_seqlens)
    tables = (_angles(x, freqs, 1 if x.shape[0] else 0), None, None, None, cu_seqlens.int())
    return Rotation(tables, (1, x.shape[0], 1, *x.shape[1:]))


def image(x: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Rotation:
    check_floating("input", x, "batch", "height", "width", "heads", "channels")
    down = _tables(x, {"cos_h": cos_h, "sin_h": sin_h}, 1, x.shape[1])
    across = _tables(x, {"cos_w": cos_w, "sin_w": sin_w}, 1, x.shape[2])
    for name, table in (("cos_h", cos_h), ("cos_w", cos_w)):
        if 2 * table.shape[3] != x.shape[4] or table.dtype != cos_h.dtype:
            refuse(name, f"{cos_h.dtype} and half as wide as the {x.shape[4]} channels", table)
    return Rotation((*down, *across, None), tuple(x.shape))


def _rotate(x: Tensor, rotation: Sequence[Any], transpose: bool) -> Tensor:
    tables, dims, inner_major = rotation
    y: Tensor = ROTATE(x.reshape(dims), *tables, transpose, inner_major)
    # Autograd forbids changing in place a view that a Function returns.
    return y.view(x.shape).detach() if not y.requires_grad else y.view(x.shape)


def low_level(x: Tensor, rotation: Rotation, transpose: bool) -> Tensor:
    """As Apex's compiled module, without autograd."""
    with torch.no_grad():
        return _rotate(x, rotation, transpose)


def forward_and_save(ctx: Any, x: Tensor, rotation: Sequence[Any], transpose: bool) -> Tensor:
    tables, dims, inner_major = rotation
    ctx.save_for_backward(*tables)
    ctx.call = (dims, inner_major, transpose)
    return _rotate(x, rotation, transpose)


def differentiate(ctx: Any, dy: Tensor) -> Tensor:
    dims, inner_major, transpose = ctx.call
    return rotate(dy, Rotation(tuple(ctx.saved_tensors), dims, inner_major), not transpose)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotation: Sequence[Any], transpose: bool) -> Tensor:
        return forward_and_save(ctx, x, rotation, transpose)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return differentiate(ctx, dy), None, None


def rotate(x: Tensor, rotation: Rotation, transpose: bool = False) -> Tensor:
    """Differentiable in `x` any number of times, since each derivative is a rotation too."""
    if not needs_function(x):
        return _rotate(x, rotation, transpose)
    y: Tensor = _Rotate.apply(x, tuple(rotation), transpose)
    return y


def check_constants(**tables: Tensor) -> None:
    for name, table in tables.items():
        check_constant(name, table)


def forward_for_function(ctx: Any, x: Tensor, rotation: Rotation) -> Tensor:
    """The forward of Apex's Functions, whose first argument is `x`."""
    if any(ctx.needs_input_grad[1:]):
        raise RuntimeError("a rotary table requires a gradient, but gets none here; detach it")
    return forward_and_save(ctx, x, rotation, False)
