"""Rotary embedding: one operator for Apex's four layouts.

Without `sin`, `table` holds angles. The inner tables rotate the next channels of an image by
column. `starts` cuts packed tokens into sequences, whose positions each count from 0.
"""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from apex._core.checks import check_floating, refuse
from apex._core.declare import Operator
from apex._core.ranges import in_range
from apex._core.tensors import compute_type
from apex._transformer.rotary import launch


class Options(NamedTuple):
    layout: str  # "sequence", "packed", "image", or the "general" one that they all come to.
    transpose: bool = False  # Apply the transposed matrix, which gives the gradient.
    inner_major: bool = False  # Swap position and batch in the result's memory.
    height: int = 0
    width: int = 0


def _check_tables(x: Tensor, named: dict[str, Tensor], axis: int, rows: int) -> None:
    """`axis` holds the tables' rows, of which `x` needs `rows`."""
    first_name, first = next(iter(named.items()))
    layout = "[positions, 1, 1, width]" if axis == 0 else "[1, positions, 1, width]"
    for name, table in named.items():
        if table.dim() != 4 or table.shape[1 - axis] != 1 or table.shape[2] != 1:
            refuse(name, f"of shape {layout}", table)
        if table.shape[axis] < rows:
            refuse(name, f"of shape {layout} with at least {rows} positions", table)
        check_table(name, table, x)
        if table.dtype != first.dtype or table.shape[3] != first.shape[3]:
            refuse(name, f"like {first_name}, {first.dtype} of width {first.shape[3]}", table)


def check_table(name: str, table: Tensor, x: Tensor, per_pair: bool = False) -> None:
    if per_pair and 2 * table.shape[-1] > x.shape[-1]:
        refuse(name, f"of a width up to the head's {x.shape[-1] // 2} pairs", table)
    if not per_pair and (table.shape[-1] % 2 or table.shape[-1] > x.shape[-1]):
        refuse(name, f"of an even width up to the head's {x.shape[-1]} channels", table)
    if table.dtype not in (torch.float32, x.dtype) or table.device != x.device:
        refuse(name, f"torch.float32 or the input's {x.dtype}, on {x.device}", table)


def _check_image(options: Options, x: Tensor, *tables: Tensor) -> None:
    cos_h, sin_h, cos_w, sin_w = tables
    check_floating("input", x, "batch", "img_h * img_w", "heads", "channels")
    # Apex raises AssertionError for these two.
    if x.shape[1] != options.height * options.width:
        wanted = f"{options.height} * {options.width}"
        raise AssertionError(f"input must have {wanted} tokens, got {x.shape[1]}")
    if cos_h.shape != sin_h.shape or cos_w.shape != sin_w.shape:
        shapes = [tuple(table.shape) for table in tables]
        raise AssertionError(f"each cosine table must have its sine table's shape, got {shapes}")
    _check_tables(x, {"cos_h": cos_h, "sin_h": sin_h}, 1, options.height)
    _check_tables(x, {"cos_w": cos_w, "sin_w": sin_w}, 1, options.width)
    for name, table in (("cos_h", cos_h), ("cos_w", cos_w)):
        if 2 * table.shape[3] != x.shape[3] or table.dtype != cos_h.dtype:
            refuse(name, f"{cos_h.dtype} and half as wide as the {x.shape[3]} channels", table)


def check(options: Options, x: Tensor, *tables: Any) -> Options:
    table, sin, _, _, starts = tables
    if options.layout == "image":
        _check_image(options, x, *tables[:4])
        return options
    if options.layout == "packed":
        check_floating("input", x, "tokens", "heads", "channels")
        integer = starts.dtype in (torch.int32, torch.int64)
        if not integer or starts.dim() != 1 or not starts.shape[0] or starts.device != x.device:
            refuse("cu_seqlens", f"int32 or int64 of shape [sequences + 1] on {x.device}", starts)
    else:
        check_floating("input", x, "sequence", "batch", "heads", "channels")
    if sin is None and table.dtype is not torch.float32 and table.dtype is not torch.float64:
        refuse("freqs", "torch.float32, since 16 bits cannot hold an angle", table)
    named = {"freqs": table} if sin is None else {"cos": table, "sin": sin}
    _check_tables(x, named, 0, x.shape[0] if starts is None else 1 if x.shape[0] else 0)
    return options


def _turn(x: Tensor, cos: Tensor, sin: Tensor, transpose: bool = False) -> Tensor:
    """Rotate all the channels of `x`, or apply the transposed matrix."""
    half = x.shape[-1] // 2
    if transpose:
        low, high = (x * sin).split((half, half), -1)
        return x * cos + torch.cat((high, -low), -1)
    low, high = x.split((half, half), -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def reference(options: Options, x: Tensor, *tables: Any) -> Tensor:
    if options.inner_major:  # Flattening gives the gradient that order in memory too.
        swapped = x.transpose(-4, -3)
        x = swapped.reshape(-1).view(swapped.shape).transpose(-4, -3)
    wide = x.to(compute_type(x.dtype)).reshape(launch.general_shape(options, x))
    flat: Any = [t if t is None else t.to(wide.dtype).flatten(0, -2) for t in tables[:4]]
    cos, sin, inner_cos, inner_sin = flat
    cos, sin = (cos.cos(), cos.sin()) if sin is None else (cos, sin)
    starts, count, width = tables[4], wide.shape[1], cos.shape[1]
    if starts is None:
        cos, sin = cos[:count], sin[:count]
    else:
        name = "cu_seqlens, given the tokens and the table,"
        starts = in_range(name, starts, 0, count, max_step=cos.shape[0])
        tokens = torch.arange(count, device=x.device, dtype=starts.dtype)
        sequence = torch.searchsorted(starts.contiguous(), tokens, right=True) - 1
        rows = (tokens - starts[sequence.clamp(min=0)]).long()
        outside = (tokens < starts[0]) | (tokens >= starts[-1])
        rows = rows.masked_fill(outside, 0)
        cos, sin = cos[rows], sin[rows]
    first = wide.narrow(-1, 0, width)
    parts = [_turn(first, cos[:, None, None], sin[:, None, None], options.transpose)]
    if starts is not None:
        parts[0] = torch.where(outside[:, None, None, None], first, parts[0])
    if inner_cos is not None:
        cos, sin = inner_cos[: wide.shape[2], None], inner_sin[: wide.shape[2], None]
        parts.append(_turn(wide.narrow(-1, width, width), cos, sin, options.transpose))
    y = torch.cat((*parts, wide[..., len(parts) * width :]), -1).to(x.dtype).reshape(x.shape)
    if options.inner_major:
        return y.transpose(-4, -3).contiguous().transpose(-4, -3)
    return y.contiguous()


def reference_backward(options: Options, needs: Any, dy: Tensor, *tables: Any) -> tuple[Any, ...]:
    layout, transpose, inner_major, height, width = options
    dx = reference(Options(layout, not transpose, inner_major, height, width), dy, *tables)
    return dx, None, None, None, None, None


def sequence(x: Tensor, freqs: Tensor, batch_major: bool, transpose: bool = False) -> Any:
    """The operator's options and inputs for one layout, as are the three below."""
    return ("sequence", transpose, bool(batch_major)), x, freqs, None, None, None, None


def cached(x: Tensor, cos: Tensor, sin: Tensor, batch_major: bool, transpose: bool = False) -> Any:
    if sin is None:  # The operator would take the cosines for angles.
        raise RuntimeError("sin must be a tensor like cos, got None")
    return ("sequence", transpose, bool(batch_major)), x, cos, sin, None, None, None


def packed(x: Tensor, starts: Tensor, freqs: Tensor, transpose: bool = False) -> tuple[Any, ...]:
    return ("packed", transpose), x, freqs, None, None, None, starts


def image(x: Tensor, height: int, width: int, *tables: Tensor, transpose: bool = False) -> Any:
    return ("image", transpose, False, height, width), x, *tables, None


def examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    yield cached(sample(3, 2, 3, 24), sample(4, 1, 1, 16), sample(4, 1, 1, 16), True)
    starts = torch.tensor([0, 2, 5], device=sample.device)
    yield packed(sample(6, 2, 16), starts, sample(3, 1, 1, 16).float())
    yield image(sample(2, 6, 2, 32), 2, 3, *[sample(1, 3, 1, 16) for _ in range(4)])


rotary = Operator(
    "rotary",
    Options,
    inputs="input table sin inner_cos inner_sin starts",
    results="y",
    constants="table sin inner_cos inner_sin starts",
    check=check,
    reference=reference,
    forward=launch.Forward,
    backward=launch.Backward,
    saves=lambda options, inputs, outputs: inputs[1:],
    reference_backward=reference_backward,
    examples=examples,
)
