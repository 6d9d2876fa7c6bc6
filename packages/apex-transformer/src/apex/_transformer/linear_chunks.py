"""A linear layer, its cross entropy and their gradients, a chunk of tokens at a time."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.dispatch import Operation
from apex._core.tensors import ceil_div
from apex._transformer import loss, loss_launch, loss_reference
from apex._transformer.loss_reference import compute_type

# Every chunk reads and writes the weight's whole gradient, so few large chunks are fastest.
CHUNK_BYTES = 512 * 2**20
_TILE = 128  # Chunks and padded vocabularies are whole tiles of the matrix products.

IN_PLACE = Operation("cross_entropy_in_place", loss_launch.in_place, loss_reference.in_place)


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    dtype: torch.dtype  # Of the matrix products.
    accumulator: torch.dtype  # Of the weight's gradient.
    chunk_size: int  # 0 leaves the choice to `chunk_rows`.


def chunk_rows(rows: int, row_bytes: int) -> int:
    """The size of the fewest equal chunks that fit `CHUNK_BYTES`."""
    most = max(1, CHUNK_BYTES // row_bytes // _TILE) * _TILE
    chunks = max(1, ceil_div(rows, most))
    return max(1, ceil_div(rows, chunks * _TILE)) * _TILE


def _cast_and_pad(tensor: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    if len(tensor) == length:
        return tensor.to(dtype)
    padded = tensor.new_empty(length, *tensor.shape[1:], dtype=dtype)
    padded[: len(tensor)] = tensor
    padded[len(tensor) :] = 0
    return padded


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """`total += left @ right`, or `=` if `first`. `total` may be wider than the factors."""
    beta = 0 if first else 1
    if total.dtype is left.dtype:
        total.addmm_(left, right, beta=beta)
    elif compat.has_matmul_out_dtype(total):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        # A sum over thousands of tokens needs headroom in fp16.
        product = left.new_empty(total.shape).addmm_(left, right, beta=0, alpha=1 / 64)
        (total.zero_() if first else total).add_(product, alpha=64)


def sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weights: Tensor | None,
    dlosses: Tensor | None,
    wanted: Sequence[bool],
    options: Options,
) -> list[Tensor]:
    """Return losses and shares, then the `wanted` ones of dx, dweight and dbias.

    Without `dlosses`, those are the gradients of the losses' sum.
    """
    ignore_index, smoothing, dtype, _, chunk_size = options
    rows, classes = len(x), len(weight)
    # cuBLAS is several times slower on rows that are not multiples of 16 bytes.
    padded = ceil_div(classes, _TILE) * _TILE if classes % 8 else classes
    weight = _cast_and_pad(weight, padded, dtype)
    bias = None if bias is None else _cast_and_pad(bias, padded, dtype)
    step = chunk_size or chunk_rows(rows, padded * weight.element_size())

    outputs = allocate(x, weight, wanted, options)
    losses, shares, dx, dweight, dbias = outputs
    scratch = weight.new_empty(min(step, rows), padded)
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        inputs = x[chunk].to(dtype)
        logits = scratch[: len(inputs)]
        if bias is None:
            torch.mm(inputs, weight.t(), out=logits)
        else:
            torch.addmm(bias, inputs, weight.t(), out=logits)
        problem = (logits[:, :classes], labels[chunk], weights)
        if any(wanted):
            scales = None if dlosses is None else dlosses[chunk]
            losses[chunk], shares[chunk] = IN_PLACE(*problem, scales, ignore_index, smoothing)
        else:
            losses[chunk], shares[chunk], _ = loss.FORWARD(*problem, ignore_index, smoothing)
        # `logits` now holds their gradient, and its padding is still zero.
        if wanted[0]:
            torch.mm(logits, weight, out=dx[chunk])
        if wanted[1]:
            _add_product(dweight, logits.t(), inputs, first=start == 0)
        if wanted[2]:
            dbias += logits.sum(0, dtype=dbias.dtype)
    if rows == 0:
        dweight.zero_()
    if padded != classes:
        outputs[3:] = dweight[:classes], dbias[:classes]
    return present(outputs, wanted)


def allocate(x: Tensor, weight: Tensor, wanted: Sequence[bool], options: Options) -> list[Tensor]:
    """Losses, shares, dx, dweight and dbias. A gradient that is not wanted is empty."""
    wide = compute_type(options.dtype)
    return [
        x.new_empty(x.shape[0], dtype=wide),
        x.new_empty(x.shape[0], dtype=wide),
        x.new_empty(x.shape if wanted[0] else 0, dtype=options.dtype),
        x.new_empty(weight.shape if wanted[1] else 0, dtype=options.accumulator),
        x.new_zeros(weight.shape[0] if wanted[2] else 0, dtype=wide),
    ]


def present(outputs: list[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return outputs[:2] + [gradient for gradient, keep in zip(outputs[2:], wanted) if keep]
