"""The steps of linear cross entropy that lie between its products, as kernels and in PyTorch.

Each falls back on its own, so that the logits come in chunks on every device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.dispatch import Operation
from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, compute_type, pointer, type_name
from apex._transformer.cross_entropy import op
from apex._transformer.cross_entropy.launch import problem_of, targets
from apex._transformer.linear_cross_entropy import plans


def capped(options: Any, logits: Tensor) -> Tensor:
    x = logits.to(compute_type(logits.dtype))
    return options.softcap * (x / options.softcap).tanh() if options.softcap else x


def figures(options: Any, x: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Of capped logits, the first `options.figures` of five rows, with zeros for ignored tokens.

    They are the entropy; 1 if no class is likelier than the label; the mean logit; the log of the
    summed squares of the probabilities; and the loss.
    """
    x, classes, ignored, _, _ = op.parts(x.detach(), labels, None, options.ignore_index)
    probabilities, hits = x.softmax(1), x.gather(1, classes)[:, 0] == x.amax(1)
    found = [torch.special.entr(probabilities).sum(1), hits.to(x.dtype)]
    if options.figures > 2:
        unreduced = op.Options(options.ignore_index, options.smoothing)
        losses = op.reference(unreduced, x, labels, weights)
        found += [x.mean(1), probabilities.square().sum(1).log(), losses]
    return torch.stack(found).masked_fill(ignored, 0)


def gradient(options: Any, x: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """That of each row's loss with respect to its logits before the cap, from the capped ones."""
    x, classes, ignored, weight, _ = op.parts(x, labels, weights, options.ignore_index)
    hit = (1 - options.smoothing) * weight[:, None]
    spread = x.new_ones(x.shape[1]) if weights is None else weights.to(x.dtype)
    spread = spread * (options.smoothing / x.shape[1])
    dx = ((hit + spread.sum()) * x.softmax(1) - spread).scatter_add(1, classes, -hit)
    dx = dx * (1 - (x / options.softcap).square()) if options.softcap else dx
    return dx.masked_fill(ignored[:, None], 0)


def out_rows(options: Any, overwrites: bool) -> int:
    """A kernel that makes no gradient has time for the first two figures, wanted or not."""
    return 2 + max(min(options.figures, 4), 0 if overwrites else 2)


def _in_place(
    logits: Tensor,
    labels: Tensor,
    weights: Any,
    dlosses: Any,
    out: Tensor,
    options: Any,
    overwrites: bool,
) -> None:
    """Write each row's loss and share to the first two rows of `out`, which has `out_rows`.

    The others get the `figures` but the loss. With `overwrites`, `logits` becomes its gradient.
    """
    gpu, smoothing = get_gpu(logits.get_device()), options.smoothing
    problem = problem_of(logits, weights, smoothing)._replace(capped=options.softcap > 0)
    kernel = gpu.load(plans.in_place(problem, overwrites, gpu.max_shared_bytes, options.figures))
    held = (*targets(labels, weights, smoothing), None if dlosses is None else dlosses.contiguous())
    kernel.launch(
        logits.shape[0], logits.data_ptr(), *map(pointer, held), out.data_ptr(), logits.stride(0),
        out.stride(0), options.ignore_index, logits.shape[1], smoothing, options.softcap,
    )  # fmt: skip


def _in_place_reference(
    logits: Tensor,
    labels: Tensor,
    weights: Any,
    dlosses: Any,
    out: Tensor,
    options: Any,
    overwrites: bool,
) -> None:
    x, unreduced = capped(options, logits), op.Options(options.ignore_index, options.smoothing)
    out[0] = op.reference(unreduced, x, labels, weights)
    out[1] = op.parts(x, labels, weights, options.ignore_index)[4]
    if options.figures:
        out[2:] = figures(options, x, labels, weights)[:4]
    if overwrites:
        dx = gradient(options, x, labels, weights)
        if dlosses is not None:
            dx = dx * dlosses.masked_fill(labels.long() == options.ignore_index, 0)[:, None]
        logits.copy_(dx)


def _scale(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`gradient * scale` in `dtype`, in the same memory if it can be. Nobody else may hold it."""
    variant = plans.scale_gradient(type_name(gradient.dtype), type_name(dtype))
    kernel = get_gpu(gradient.get_device()).load(variant)
    result = gradient if dtype is gradient.dtype else torch.empty_like(gradient, dtype=dtype)
    count = gradient.numel()
    blocks = ceil_div(count, plans.SCALE_BLOCK)
    kernel.launch(blocks, gradient.data_ptr(), result.data_ptr(), scale.data_ptr(), count)
    return result


def _scale_reference(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (gradient.to(scale.dtype) * scale).masked_fill_(gradient == 0, 0).to(dtype)


IN_PLACE = Operation("cross_entropy_in_place", _in_place, _in_place_reference)
SCALE = Operation("scale_gradient", _scale, _scale_reference)
