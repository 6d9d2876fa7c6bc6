"""The launches of linear cross entropy, which take a chunk of tokens at a time.

A reduced loss gets its gradients in forward, while each chunk's logits exist, and backward only
scales them. With `reduction="none"` each token's scale is unknown until backward, which therefore
computes the logits again.

In fp16, small gradients survive only by the loss scale, which forward does not know either. So
forward lifts them to the top of fp16's range, and keeps their products in fp32. Where PyTorch has
no such products, backward computes the logits again.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.tensors import compute_type
from apex._transformer.cross_entropy.launch import reduce
from apex._transformer.linear_cross_entropy import plans
from apex._transformer.linear_cross_entropy.steps import IN_PLACE, SCALE, out_rows

_NO_NEEDS = (None, None, None)
_LIFT = 2.0**15  # No logit's gradient exceeds the greatest class weight.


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
        (total.zero_() if first else total).add_(left @ right)


def defers(options: Any, weight: Tensor) -> bool:
    """Whether a reduced loss leaves its gradients to backward."""
    return options.dtype is torch.float16 and not compat.has_matmul_out_dtype(weight)


def dx_dtype(options: Any, weight: Tensor) -> Any:
    lifted = options.dtype is torch.float16 and options.reduction != "none"
    return torch.float32 if lifted and not defers(options, weight) else options.dtype


def sweep(options: Any, needs: Sequence[Any], dlosses: Any, *inputs: Any) -> tuple[Any, ...]:
    """Return the `out` of `IN_PLACE`, and the needed ones of dx, dweight and dbias.

    Those lack the factor `options.scale`. Without `dlosses`, they belong to the losses' sum.
    """
    x, weight, bias, labels, weights = inputs
    dtype, wide, scale = options.dtype, compute_type(options.dtype), options.scale
    rows, classes = len(x), len(weight)
    # cuBLAS is several times slower on rows that are not multiples of 16 bytes.
    padded = plans.whole_tiles(classes) if classes % 8 else classes
    weight = _cast_and_pad(weight, padded, dtype)
    bias = None if bias is None else _cast_and_pad(bias, padded, dtype)
    step = options.chunk_size or plans.chunk_rows(rows, padded * weight.element_size())

    out = x.new_empty(out_rows(options, any(needs)), rows, dtype=wide)
    dx = x.new_empty(x.shape, dtype=dx_dtype(options, weight)) if needs[0] else None
    dweight = x.new_empty(weight.shape, dtype=options.accumulator) if needs[1] else None
    dbias = x.new_zeros(padded, dtype=wide) if needs[2] else None
    scratch = weight.new_empty(min(step, rows), padded)
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        tokens = x[chunk].to(dtype)
        logits = scratch[: len(tokens)]
        if bias is None:
            logits.addmm_(tokens, weight.t(), beta=0, alpha=scale)
        else:
            torch.addmm(bias, tokens, weight.t(), beta=scale, alpha=scale, out=logits)
        scales = None if dlosses is None else dlosses[chunk]
        IN_PLACE(
            logits[:, :classes], labels[chunk], weights, scales, out[:, chunk], options, any(needs)
        )
        # `logits` now holds their gradient, and its padding is still zero.
        if dx is not None and dx.dtype is dtype:
            torch.mm(logits, weight, out=dx[chunk])
        elif dx is not None:
            _add_product(dx[chunk], logits, weight, first=True)
        if dweight is not None:
            _add_product(dweight, logits.t(), tokens, first=start == 0)
        if dbias is not None:
            dbias += logits.sum(0, dtype=wide)
    if rows == 0 and dweight is not None:
        dweight.zero_()
    return (
        out,
        dx,
        *[t if t is None or padded == classes else t[:classes] for t in (dweight, dbias)],
    )


def factor_of(options: Any, divisor: Tensor) -> Tensor:
    """What `sweep` leaves out of a reduced loss's gradients. A mean over no tokens has zeros."""
    if options.reduction == "sum":
        return divisor.new_full((), options.scale)
    factor = divisor.reciprocal().nan_to_num_(math.nan, 0.0, 0.0)
    return factor if options.scale == 1 else factor * options.scale


def _figures(options: Any, out: Tensor) -> Tensor | None:
    if options.figures > 2:
        return torch.cat((out[2:], out[:1]))
    return out[2:].clone() if options.figures else None


def _reduced(options: Any, needs: Sequence[Any], *inputs: Any) -> tuple[Any, ...]:
    """The loss, its figures, the factor that its gradients still lack, and those gradients."""
    _, weight, _, labels, weights = inputs
    now = _NO_NEEDS if defers(options, weight) else needs
    early = lift = None
    if options.dtype is torch.float16 and any(now):
        most = weight.new_ones(()) if weights is None else weights.abs().amax()
        early = lift = _LIFT / most.float().clamp(min=1e-30)
    elif now[1] and weight.numel() >= plans.EARLY_FACTOR_ELEMENTS and weights is None:
        # With the factor applied now, the usual backward has nothing to scale.
        count = (labels.long() != options.ignore_index).sum(dtype=compute_type(options.dtype))
        early = factor_of(options, count)
    dlosses = None if early is None else early.repeat(len(labels))
    out, *gradients = sweep(options, now, dlosses, *inputs)
    loss, divisor = reduce(out[0], out[1], options.reduction)
    if not any(needs):
        factor = None
    elif lift is not None:
        factor = factor_of(options, divisor) / lift
    else:
        factor = factor_of(options, divisor) if early is None else loss.new_ones(())
    return loss, _figures(options, out), factor, *gradients


class Forward:
    def __init__(self, options: Any, needs: Sequence[Any], *tensors: Any) -> None:
        self.options, self.needs = options, needs

    def run(self, *inputs: Any) -> Sequence[Any]:
        if self.options.reduction != "none":
            return _reduced(self.options, self.needs, *inputs)
        out = sweep(self.options, _NO_NEEDS, None, *inputs)[0]
        return out[0].clone(), _figures(self.options, out), *[None] * 4


class Backward:
    def __init__(self, options: Any, needs: Sequence[Any], *tensors: Any) -> None:
        self.options, self.needs = options._replace(figures=0), needs

    def run(self, *tensors: Any) -> Sequence[Any]:
        options, needs = self.options, self.needs
        dloss, inputs, (factor, *gradients) = tensors[0], tensors[1:6], tensors[6:]
        if options.reduction == "none":
            return self._again(dloss * options.scale, inputs)
        if factor is None:  # An earlier backward has used up the gradients.
            _, _, factor, *gradients = _reduced(options, needs, *inputs)
        scale = dloss * factor
        if defers(options, inputs[1]):
            return self._again(scale.expand(len(inputs[0])), inputs)
        return [*[need and SCALE(g, scale, need) for g, need in zip(gradients, needs)], None, None]

    def _again(self, dlosses: Tensor, inputs: Sequence[Any]) -> Sequence[Any]:
        found = sweep(self.options, self.needs, dlosses, *inputs)[1:]
        return [*[need and g.to(need) for g, need in zip(found, self.needs)], None, None]
