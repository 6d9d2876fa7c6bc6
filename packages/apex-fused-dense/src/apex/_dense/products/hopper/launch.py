"""Adds the product to a program."""

from __future__ import annotations

from typing import Sequence

import torch

from apex._core.dispatch import report_fallback
from apex._core.errors import CompileError, KernelUnavailable
from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, type_name
from apex._dense.products.hopper import plans
from apex._dense.steps.program import Array, Program


def _fits(array: Array) -> bool:
    """Whether its lines are contiguous, and each begins at a multiple of 16 bytes."""
    stride = max(array.strides)
    sized = 0 < array.rows < 2**31 - 512 and 0 < array.cols < 2**24 and stride < 2**24
    return sized and min(array.strides) == 1 and not (stride | array.start | array.cols) % 8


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
    bias: Array | None = None,
    z: Sequence[Array] = (),
    dz: Sequence[Array] = (),
    h: Array | None = None,
    partials: Array | None = None,
    least_use: float = 0.0,
) -> bool:
    """Add the step `epilogue(left @ right + bias)`, or add nothing and return False.

    A gate has two `rights` forward, and two of `z` and of `dz`. See hopper_product.cu.
    `least_use` is the share of the GPU that the tiles must keep busy, over all their rounds.
    """
    gpu, right, strides = get_gpu(device), rights[0], {array.strides for array in (*z, *dz)}
    if left.dtype is torch.float32 or not all(map(_fits, (left, *rights, *z, *dz))):
        return False
    if len(strides) > 1 or rights[-1].strides != right.strides or left.strides[1] != 1:
        return False
    rows, cols, depth, by_rows = left.rows, right.cols, left.cols, right.strides[1] == 1
    variant = plans.product(type_name(left.dtype), epilogue, activation, by_rows)
    try:  # For few rows too, so that no later batch waits for the compiler.
        kernel = gpu.load(variant)
    except KernelUnavailable as error:
        if isinstance(error, CompileError):
            report_fallback("A dense layer's matrix product", error)
        return False
    height, clusters = plans.CLUSTER * plans.ROWS, gpu.sm_count // plans.CLUSTER
    tiles = ceil_div(rows, height) * ceil_div(cols * len(rights), plans.COLS)
    room = ceil_div(tiles, clusters) * clusters * height * plans.COLS
    blocks = plans.CLUSTER * min(tiles, kernel.resident_clusters(plans.CLUSTER))
    if not blocks or rows * cols * len(rights) < least_use * room:
        return False
    left_form = (rows, depth, left.strides[0], plans.ROWS)
    right_form = (*((depth, cols) if by_rows else (cols, depth)), max(right.strides), plans.BOX)
    sizes = (strides.pop()[0] if strides else cols, rows, cols, depth)

    def run(left: int, right: int, second_right: int, partials: int, *others: int) -> None:
        maps = [gpu.tensor_map(address, *right_form) for address in (right, second_right)]
        kernel.launch(blocks, *others, gpu.tensor_map(left, *left_form), *maps, partials, *sizes)

    pairs = [*(*z, None, None)[:2], *(*dz, None, None)[:2]]
    program.add(run, (left, right, rights[-1], partials, bias, *pairs, h))
    return True
