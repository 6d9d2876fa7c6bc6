"""Adds the product to a program."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from apex._core.dispatch import report_fallback
from apex._core.errors import CompileError, KernelUnavailable
from apex._core.gpu import Gpu, get_gpu
from apex._core.tensors import ceil_div, type_name
from apex._core.variant import Variant
from apex._dense.products.hopper import plans
from apex._dense.steps.program import Array, Program


def fits(array: Array) -> bool:
    """Whether its lines are contiguous, and each begins at a multiple of 16 bytes."""
    stride = max(array.strides)
    sized = 0 < array.rows < 2**31 - 512 and 0 < array.cols < 2**24 and stride < 2**24
    return sized and min(array.strides) == 1 and not (stride | array.start | array.cols) % 8


def joined_low(terms: Sequence[tuple[Array, Array]], by_rows: bool) -> Array | None:
    """The one matrix whose columns are each term's low, if the product can take these terms."""
    first, last = terms[0][0], terms[-1][0]
    low = first.columns(0, last.start - first.start + last.cols)
    fit = all(fits(a) and fits(b) and (b.strides[1] == 1) == by_rows for a, b in terms)
    return low if fit and first.memory == last.memory and low.cols <= plans.MOST_RANK else None


def right_form(right: Array) -> tuple[int, ...]:
    lines = right if right.strides[1] == 1 else right.t()
    return lines.rows, lines.cols, lines.strides[0], plans.BOX


def loaded(gpu: Gpu, variant: Variant) -> Any:
    """The kernel, or None."""
    try:
        return gpu.load(variant)
    except KernelUnavailable as error:
        if isinstance(error, CompileError):
            report_fallback("A dense layer's matrix product", error)
        return None


def partial_rows(rows: int) -> int:
    """How many rows of column sums the product leaves."""
    return ceil_div(rows, plans.ROWS)


def product(
    program: Program,
    device: int,
    left: Array,
    rights: Sequence[Array],
    epilogue: int,
    activation: int = 0,
    *,
    terms: Sequence[tuple[Array, Array]] = (),
    bias: Array | None = None,
    z: Sequence[Array] = (),
    dz: Sequence[Array] = (),
    h: Array | None = None,
    partials: Array | None = None,
    least_use: float = 0.0,
) -> bool:
    """Add the step `epilogue(left @ right + bias)`, or add nothing and return False.

    A gate has two `rights` forward, and two of `z` and of `dz`. See hopper_product.cu.
    `terms` is empty, or has for each of `rights` a pair (low, factor), whose product is added.
    `least_use` is the share of the GPU that the tiles must keep busy, over all their rounds.
    """
    gpu, right, strides = get_gpu(device), rights[0], {array.strides for array in (*z, *dz)}
    if left.dtype is torch.float32 or not all(map(fits, (left, *rights, *z, *dz))):
        return False
    if len(strides) > 1 or rights[-1].strides != right.strides or left.strides[1] != 1:
        return False
    rows, cols, depth, by_rows = left.rows, right.cols, left.cols, right.strides[1] == 1
    low = joined_low(terms, by_rows) if terms else None
    if terms and low is None:
        return False
    variant = plans.product(type_name(left.dtype), epilogue, activation, by_rows, bool(terms))
    kernel = loaded(gpu, variant)  # For few rows too, so that no later batch waits for it.
    if kernel is None:
        return False
    height, clusters = plans.CLUSTER * plans.ROWS, gpu.sm_count // plans.CLUSTER
    tiles = ceil_div(rows, height) * ceil_div(cols * len(rights), plans.COLS)
    room = ceil_div(tiles, clusters) * clusters * height * plans.COLS
    blocks = plans.CLUSTER * min(tiles, kernel.resident_clusters(plans.CLUSTER))
    if not blocks or rows * cols * len(rights) < least_use * room:
        return False
    lefts, factors = [left], [[right, rights[-1]]]
    sizes = (strides.pop()[0] if strides else cols, rows, cols, depth, 0, 0)
    if low is not None:
        lefts, factors = [left, low], [*factors, [terms[0][1], terms[-1][1]]]
        sizes = (*sizes[:4], low.cols, terms[-1][0].start - low.start)
    mapped, forms = [], []
    for one, pair in zip(lefts, factors):
        mapped += [one, *pair]
        forms += [(rows, one.cols, one.strides[0], plans.ROWS), *map(right_form, pair)]
    unused = [b""] * (6 - len(mapped))

    def run(partials: int, *addresses: int) -> None:
        maps = [gpu.tensor_map(address, *form) for address, form in zip(addresses[6:], forms)]
        kernel.launch(blocks, *addresses[:6], *maps, *unused, partials, *sizes)

    pairs = [*(*z, None, None)[:2], *(*dz, None, None)[:2]]
    program.add(run, (partials, bias, *pairs, h, *mapped))
    return True
