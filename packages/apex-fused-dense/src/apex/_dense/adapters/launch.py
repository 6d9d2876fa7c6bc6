"""Adds the kernels to a program."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Sequence

import torch

from apex._core.errors import KernelUnavailable
from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, type_name
from apex._dense.adapters import plans
from apex._dense.steps.program import Array, Program


def _fits(array: Array) -> bool:
    sized = 0 < array.rows < 2**30 and 0 < array.cols <= array.strides[0] < 2**24
    return sized and array.strides[1] == 1 and not (array.strides[0] | array.start | array.cols) % 8


def through_b(
    program: Program, device: int, parts: Sequence[Sequence[Array]], scale: float, dtype: Any
) -> tuple[Array, list[Array]] | None:
    """The step of that name, or None, having added nothing."""
    gpu, (dzs, bs, lows), count = get_gpu(device), zip(*parts), len(parts)
    rows, rank, name = dzs[0].rows, bs[0].cols, type_name(dzs[0].dtype)
    is_alike = len({(b.cols, b.strides, low.strides) for b, low in zip(bs, lows)}) == 1
    most_rank = plans.MOST_RANK if count > 1 else plans.MOST_RANK_ALONE
    is_served = gpu.arch >= plans.OLDEST_ARCH and name != "f32" and rank <= most_rank
    if not (is_served and is_alike and count <= plans.SLOTS and all(map(_fits, dzs + bs + lows))):
        return None
    try:  # Wheels do not hold them.
        products = gpu.load(plans.products(name, rank))
        sums = gpu.load(plans.sums(name, type_name(dtype), rank))
    except KernelUnavailable:
        return None

    def slots(values: Any, unused: Any = None) -> list[Any]:
        return [*values, *[unused] * (plans.SLOTS - count)]

    *starts, strips = 0, *itertools.accumulate(ceil_div(dz.cols, plans.STRIP) for dz in dzs)
    widths, starts = slots((dz.cols for dz in dzs), 0), slots(starts, strips)
    chunk = plans.chunk_rows(rows, strips, gpu.sm_count)
    chunks = ceil_div(rows, chunk)
    by_strip = program.new((strips, rows, rank), torch.float32)
    by_chunk = program.new((chunks, strips * plans.STRIP, rank), torch.float32)
    program.add(
        partial(products.launch, chunks * strips),
        (*slots(dzs), *slots(bs), *slots(lows), by_strip, by_chunk),
        *widths, *slots((dz.strides[0] for dz in dzs), 0), *starts,
        lows[0].strides[0], strips, rows, chunk,
    )  # fmt: skip
    dlow = program.new((*dzs[0].shape[:-1], count * rank), dzs[0].dtype)
    gradients = [program.new(b.shape, dtype) for b in bs]
    dlow_blocks = ceil_div(rows * dlow.cols // 4 * plans.SUM_LANES, plans.SUM_THREADS)
    blocks = dlow_blocks + ceil_div(strips * plans.STRIP * rank // 4, plans.SUM_THREADS)
    program.add(
        partial(sums.launch, blocks),
        (by_strip, by_chunk, dlow, *slots(gradients)),
        *widths, *starts, count, strips, rows, chunks, dlow_blocks, scale,
    )  # fmt: skip
    return dlow, gradients
