"""Plans a call, and launches its kernels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._attention.varlen.hopper import plans
from apex._core.compat.attention import Pattern
from apex._core.compat.tensors import allocator
from apex._core.gpu import Gpu, Kernel

_HEADER_WORDS, _TILE_WORDS = 4, 8  # Of a `Schedule`.


class Kernels(NamedTuple):
    """Those for one GPU, dtype and width."""

    gpu: Gpu
    schedule: Kernel
    forward: Kernel
    queries: Kernel
    keys: Kernel


class Call:
    """It serves all tensors of these shapes, and keeps none.

    Forward leaves *notes* for backward, in one int32 tensor: the queries' schedule, that of the
    keys, and the log-sum-exps.
    """

    def __init__(
        self, kernels: Kernels, q: Tensor, k: Tensor, pattern: Pattern, softcap: float | None
    ) -> None:
        (tokens, heads, width), (keys, key_heads, _) = q.shape, k.shape
        group, sequences = heads // key_heads, pattern.bounds.shape[0] - 1
        paired = 2 - group % 2
        height, key_height = 2 * plans.PART // paired, plans.key_height(width)
        left = keys if pattern.left is None else pattern.left
        right = tokens if pattern.right is None else pattern.right
        tiles = key_heads * keys / min(key_height, pattern.longest_key)
        each = plans.heads_of_a_key_task(group, tiles, kernels.gpu.sm_count)

        self.kernels, self.options, self.softcap = kernels, pattern[2:], softcap
        self._dtype, self._scales = q.dtype, (pattern.scale, softcap or 0.0)
        longest = max(pattern.longest, pattern.longest_key)
        self._tiling = sequences, height, key_height, left, right, longest
        self._sizes = tokens, heads, group, paired, left, right
        self._key_sizes = tokens, heads, group, each, right, left
        self._form, self._key_form = (heads, width), (key_heads, width)
        self._like_q = (tokens, heads, width), (heads * width, width, 1)
        self._units = units = heads // each
        self._like_dk: Any = (keys, units, width), (units * width, width, 1)

        self._key_schedule = _HEADER_WORDS + _TILE_WORDS * (tokens // height + sequences)
        room = _HEADER_WORDS + _TILE_WORDS * (keys // key_height + sequences)
        self._log_sums = self._key_schedule + room
        self.notes_size = self._log_sums + heads * tokens

    def _map(self, x: Tensor, form: tuple[int, int], copies: list[Tensor]) -> bytes:
        """If the copy engine cannot read `x`, then `copies` keeps alive what it reads instead."""
        address, strides = x.data_ptr(), x.stride()
        row, head, channel = strides
        if channel != 1 or not (row and head) or (row | head) & 7 or address & 15:
            copies.append(x.clone(memory_format=torch.contiguous_format))
            address, strides = copies[-1].data_ptr(), copies[-1].stride()
        return self.kernels.gpu.heads_map(address, form, strides)

    def _maps(self, q: Tensor, k: Tensor, v: Tensor, copies: list[Tensor]) -> tuple[bytes, ...]:
        mapped, form = self._map, self._key_form
        return mapped(q, self._form, copies), mapped(k, form, copies), mapped(v, form, copies)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        bounds: Tensor,
        key_bounds: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The result and the notes. The last three are contiguous, and `sinks` are fp32."""
        (gpu, schedule, kernel, _, _), empty, copies = self.kernels, allocator(q), []  # type: ignore[var-annotated]
        notes, out = empty((self.notes_size,), (1,), torch.int32), empty(*self._like_q, self._dtype)
        at, edges = notes.data_ptr(), (bounds.data_ptr(), key_bounds.data_ptr())
        schedule.launch(2, at, at + 4 * self._key_schedule, *edges, *self._tiling)
        kernel.launch(
            gpu.sm_count, at, at + 4 * self._log_sums, 0 if sinks is None else sinks.data_ptr(),
            *self._sizes, *self._maps(q, k, v, copies),
            gpu.heads_map(out.data_ptr(), self._form, self._like_q[1]), *self._scales,
        )  # fmt: skip
        return out, notes

    def backward(
        self, dout: Tensor, saved: Sequence[Tensor], into: Sequence[Tensor] = ()
    ) -> tuple[Tensor, ...]:
        """dq, dk, dv and each query's delta, from q, k, v, the result and the notes.

        Where no heads share their keys, `into` may give the three tensors to write, with aligned
        rows.
        """
        (gpu, _, _, of_queries, of_keys), (q, k, v, out, notes) = self.kernels, saved
        empty, mapped, form, copies = allocator(q), self._map, self._form, []  # type: ignore[var-annotated]
        tokens, heads = self._sizes[:2]
        dq = into[0] if into else empty(*self._like_q, self._dtype)
        deltas = empty((heads, tokens), (tokens, 1), torch.float32)
        if notes.data_ptr() & 15:  # A hook on saved tensors may hand them back anywhere.
            notes = notes.clone()
        at, maps = notes.data_ptr(), (*self._maps(q, k, v, copies), mapped(dout, form, copies))
        numbers = at + 4 * self._log_sums, deltas.data_ptr()
        of_queries.launch(
            gpu.sm_count, at, *numbers, *self._sizes, *maps, mapped(out, form, copies),
            gpu.heads_map(dq.data_ptr(), form, dq.stride()), *self._scales,
        )  # fmt: skip

        (shape, strides), (key_heads, width) = self._like_dk, self._key_form
        parts = self._units // key_heads
        if parts > 1:
            size = shape[0] * strides[0]
            all_strides = size, strides[0], parts * width, width, 1
            both = empty((2, shape[0], key_heads, parts, width), all_strides, self._dtype)
            targets = both.data_ptr(), both.data_ptr() + 2 * size
        else:
            dk, dv = into[1:] or (empty(shape, strides, self._dtype) for _ in range(2))
            targets, strides = (dk.data_ptr(), dv.data_ptr()), dk.stride()
        of_keys.launch(
            gpu.sm_count, at + 4 * self._key_schedule, *numbers, *self._key_sizes, *maps,
            gpu.heads_map(targets[0], shape[1:], strides),
            gpu.heads_map(targets[1], shape[1:], strides), *self._scales,
        )  # fmt: skip
        if parts > 1:
            dk, dv = both.sum(3, dtype=self._dtype).unbind()
        return dq, dk, dv, deltas

    def sinks_gradient(self, sinks: Tensor, notes: Tensor, deltas: Tensor) -> Tensor:
        log_sums = notes[self._log_sums :].view(torch.float32).view(deltas.shape)
        # Rounding may put a huge sink far above its own log-sum-exp.
        weights = torch.sub(sinks[:, None], log_sums, alpha=math.log(2)).clamp_(max=0).exp_()
        return weights.mul_(deltas).sum(1).neg_()
