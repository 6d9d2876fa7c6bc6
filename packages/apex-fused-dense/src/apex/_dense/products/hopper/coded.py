"""Adds to a program the product that decodes a four-bit weight as it goes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, type_name
from apex._dense.family import BACKWARD_PATH, FORWARD_PATH
from apex._dense.four_bit import FourBitWeight, coded_arguments
from apex._dense.products import choose
from apex._dense.products.hopper import plans
from apex._dense.products.hopper.launch import fits, joined_low, loaded, right_form
from apex._dense.steps.program import Array, Program


class Choice(NamedTuple):
    kernel: Any
    clusters: int
    height: int


def choice(device: int, left: Array, weight: FourBitWeight, by_rows: bool) -> Choice | None:
    """How to run left @ weight, or without `by_rows` left @ weight.T. None is to decode apart."""
    gpu, cols = get_gpu(device), weight.shape[by_rows]
    is_forced = choose.coded_product(device, BACKWARD_PATH if by_rows else FORWARD_PATH)
    is_16_bit = left.dtype is weight.dtype and left.dtype is not torch.float32
    is_whole = not (weight.block_size % plans.BOX or weight.shape[1] % plans.BOX or cols % 8)
    if is_forced is None or not (is_16_bit and is_whole and fits(left) and 0 < cols < 2**24):
        return None
    if not (is_forced or cols * left.cols >= plans.CODED_SMALLEST):
        return None
    # For many rows too, so that no later batch waits for the compiler.
    kernel = loaded(gpu, plans.coded_product(type_name(left.dtype), bool(weight.nested), by_rows))
    clusters = kernel.resident_clusters(plans.CLUSTER) if kernel else 0
    if not clusters:
        return None
    height, gains = plans.coded_height(left.rows, cols, clusters)
    return Choice(kernel, clusters, height) if gains or is_forced else None


def takes_term(term: tuple[Array, Array], by_rows: bool) -> bool:
    return joined_low([term], by_rows) is not None


def product(
    program: Program,
    device: int,
    chosen: Choice,
    left: Array,
    weight: FourBitWeight,
    out: Array,
    *,
    term: Any,
    bias: Array | None,
    add: bool,
) -> None:
    """Add the step out (+)= that product + low @ factor + bias. `term` is None, or that pair."""
    gpu, rows, cols, depth = get_gpu(device), left.rows, out.cols, left.cols
    kernel, clusters, height = chosen
    tiles = ceil_div(rows, height) * ceil_div(cols, plans.CLUSTER * plans.CODED_COLS)
    mapped = [left, *(term or ())]
    forms: list[tuple[int, ...]] = [
        (rows, one.cols, one.strides[0], height // 2) for one in mapped[:2]
    ]
    forms += map(right_form, mapped[2:])
    codes, shifts = coded_arguments(weight)
    sizes = (*shifts, rows, cols, depth, term[0].cols if term else 0, height)
    blocks, unused = plans.CLUSTER * min(tiles, clusters), [b""] * (3 - len(mapped))

    def run(*addresses: int) -> None:
        maps = [gpu.tensor_map(address, *form) for address, form in zip(addresses[9:], forms)]
        kernel.launch(blocks, *addresses[:6], *maps, *unused, *addresses[6:9], *sizes)

    program.add(run, (*codes, bias, out if add else None, out, *mapped))
