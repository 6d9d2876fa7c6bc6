"""The route in plain PyTorch, for every device, dtype and option. It reads the bounds on the host.

Sequences of like lengths are padded into one batch, so that many short ones take few launches. The
padding repeats a sequence's own last row, which keeps another sequence's NaN out of it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Iterable, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import compat
from apex._core.compat.attention import Pattern
from apex._core.tensors import compute_type

_BLOCK = 1024  # Of queries. Each block is given only the keys that it may see.


class _Batch(NamedTuple):
    """Rows [sequences, places], and on the host each sequence's counts of real ones."""

    rows: Tensor
    key_rows: Tensor
    lengths: Tensor
    key_lengths: Tensor


def attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern, softcap: float | None
) -> Tensor:
    batches = _batches(pattern)
    blank = q.new_zeros(1, q.shape[1], v.shape[2])
    if not batches:  # The zeros must still lead back to every input.
        nothing = sum(x[:0].sum().to(q.dtype) for x in (q, k, v, sinks) if x is not None)
        return (blank + nothing).repeat(len(q), 1, 1)

    qs = _gathered(q, [batch.rows for batch in batches])
    ks, vs = (_gathered(x, [batch.key_rows for batch in batches]) for x in (k, v))
    results, places, count = [blank], torch.zeros(len(q), dtype=torch.int64, device="cpu"), 1
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        for batch, *heads in zip(batches, qs, ks, vs):
            out = _attend_batch(heads, sinks, batch, pattern, softcap)
            results.append(out.transpose(1, 2).flatten(0, 1))
            real = (_places(batch.rows.shape[1]) < batch.lengths[:, None]).flatten().nonzero()[:, 0]
            places[batch.rows.flatten()[real]] = count + real
            count += batch.rows.numel()
    return torch.cat(results).index_select(0, places.to(q.device))


def _places(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _batches(pattern: Pattern) -> list[_Batch]:
    edges, key_edges = torch.stack(pattern[:2]).tolist()
    groups: dict[tuple[int, int], list[tuple[int, ...]]] = defaultdict(list)
    for start, stop, key_start, key_stop in zip(edges, edges[1:], key_edges, key_edges[1:]):
        length, key_length = stop - start, key_stop - key_start
        if length > 0 and key_length > 0:
            group = groups[_size_class(length), _size_class(key_length)]
            group.append((start, length, key_start, key_length))
    batches = []
    for group in groups.values():
        starts, lengths, key_starts, key_lengths = torch.tensor(group, device="cpu").t()
        rows = _rows(starts, lengths), _rows(key_starts, key_lengths)
        batches.append(_Batch(*rows, lengths, key_lengths))
    return batches


def _size_class(length: int) -> int:
    """Lengths of one class are short, or differ by a factor of less than the root of 2."""
    return (max(length, 32) ** 2 - 1).bit_length()


def _rows(starts: Tensor, lengths: Tensor) -> Tensor:
    return starts[:, None] + torch.minimum(_places(int(lengths.max())), lengths[:, None] - 1)


def _gathered(x: Tensor, rows: list[Tensor]) -> Iterable[Tensor]:
    """For each batch, [sequences, heads, places, width]. One gather makes one gradient."""
    found = x.index_select(0, torch.cat([each.flatten() for each in rows]).to(x.device))
    parts = found.split([each.numel() for each in rows])
    return [p.view(*r.shape, *x.shape[1:]).transpose(1, 2) for p, r in zip(parts, rows)]


def _attend_batch(
    heads: list[Tensor], sinks: Tensor | None, batch: _Batch, pattern: Pattern, cap: float | None
) -> Tensor:
    (q, k, v), left, right = heads, pattern.left, pattern.right
    group, keys = q.shape[1] // k.shape[1], k.shape[2]
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    shifts = batch.key_lengths - batch.lengths  # From a query's place to that of its own key.
    least, most = int(shifts.min()), int(shifts.max())
    is_standard = sinks is None and cap is None and pattern.dropout < 1
    is_standard &= compat.TORCH_VERSION >= (2, 1)
    if is_standard and left is None:
        is_causal = right == 0 and least == most == 0  # That hides the padding too.
        if is_causal or (right is None and int(batch.key_lengths.min()) == keys):
            return functional.scaled_dot_product_attention(
                q, k, v, None, pattern.dropout, is_causal, scale=pattern.scale
            )

    shifts, ends = torch.stack((shifts, batch.key_lengths)).to(q.device)[..., None, None, None]
    results, start = [], 0
    for block in q.split(_BLOCK, 2):
        stop = start + block.shape[2]
        first = 0 if left is None else min(max(start + least - left, 0), keys - 1)
        last = keys if right is None else max(min(stop + most + right, keys), first + 1)
        places = torch.arange(first, last, device=q.device)
        own = torch.arange(start, stop, device=q.device)[:, None] + shifts
        visible = places < ends
        visible = visible if left is None else visible & (places >= own - left)
        visible = visible if right is None else visible & (places <= own + right)
        blind = ~visible.any(-1, keepdim=True)  # These see all, so that no NaN arises.
        arguments = block, k[:, :, first:last], v[:, :, first:last], visible | blind
        if is_standard:
            out = functional.scaled_dot_product_attention(
                *arguments, pattern.dropout, scale=pattern.scale
            )
        else:
            out = _by_formula(*arguments, sinks, pattern, cap)
        results.append(out.masked_fill(blind, 0))
        start = stop
    return torch.cat(results, 2)


def _by_formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    sinks: Tensor | None,
    pattern: Pattern,
    cap: float | None,
) -> Tensor:
    wide = compute_type(q.dtype)
    scores = (q.to(wide) * pattern.scale) @ k.to(wide).transpose(2, 3)
    scores = scores if cap is None else cap * (scores / cap).tanh()
    scores = scores.masked_fill(~visible, -math.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(wide)[:, None, None].expand(*q.shape[:3], 1)), 3)
    weights = scores.softmax(3)[..., : k.shape[2]].to(v.dtype)
    return functional.dropout(weights, pattern.dropout) @ v
