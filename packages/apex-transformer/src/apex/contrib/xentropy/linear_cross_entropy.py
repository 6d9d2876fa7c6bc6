"""A model's last layer and its cross entropy, without the full logits."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._core import modes
from apex._core.checks import refuse
from apex._core.ranges import in_range
from apex._transformer.cross_entropy.op import check_labels, widened
from apex._transformer.linear_cross_entropy.op import Options, check_options, linear_cross_entropy
from apex._transformer.linear_cross_entropy.plans import whole_tiles

__all__ = [
    "FusedLinearCrossEntropyLoss",
    "TokenStatistics",
    "fused_linear_cross_entropy",
    "fused_linear_log_probs",
]


class TokenStatistics(NamedTuple):
    """Figures of each token, in the shape of the targets and without a gradient.

    They are 0 or False where the target is ignored, and describe the logits as the softmax sees
    them: after their scale, cap and temperature.
    """

    entropy: Tensor
    top1: Tensor  # Whether no class is likelier than the target.
    mean_logit: Tensor
    log_sum_squared_probs: Tensor
    loss: Tensor  # As `reduction="none"` gives it.


def _statistics(figures: list[Tensor]) -> TokenStatistics:
    return TokenStatistics(figures[0], figures[1] > 0, figures[2], figures[3], figures[4])


def _run(
    options: Options, max_targets: int | None, input: Tensor, target: Tensor, *layer: Tensor | None
) -> list[Tensor]:
    """The loss and any figures. `layer` is the weight, the bias and the class weights."""
    if input.dim() == 0:
        refuse("input", "of shape [..., width]", input)
    if max_targets is not None and (isinstance(max_targets, (bool, float)) or max_targets < 0):
        raise ValueError(f"max_targets must be an int from 0 up or None, got {max_targets!r}")
    check_labels("target", target, input.shape[:-1], input)
    x = input.flatten(0, -2) if input.dim() > 1 else input[None]
    labels = widened(target).reshape(-1)
    rows, order = labels.shape[0], None
    # Whole tiles keep the number of shapes small. Gathering pays once it spares a sixteenth.
    if max_targets is not None and 16 * whole_tiles(max(1, int(max_targets))) <= 15 * rows:
        kept = whole_tiles(max(1, int(max_targets)))
        counts = labels != options.ignore_index
        count = in_range(
            "the number of targets, given max_targets,", counts.sum(), 0, int(max_targets)
        )
        # The order depends on the count, so that a compiler keeps its check.
        order = counts.byte().mul(count > 0).sort(descending=True, stable=True)[1][:kept]
        x, labels = x.index_select(0, order), labels[order]
    loss, figures = linear_cross_entropy(options, x, layer[0], layer[1], labels, layer[2])

    def by_token(values: Tensor) -> Tensor:
        values = values if order is None else values.new_zeros(rows).index_copy(0, order, values)
        return values.view(target.shape)

    loss = by_token(loss) if options.reduction == "none" else loss
    return [loss] if figures is None else [loss, *[by_token(row) for row in figures.unbind()]]


def fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
    accumulate_in_fp32: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    max_targets: int | None = None,
    return_statistics: bool = False,
) -> Any:
    """`cross_entropy(linear(input, weight, bias), target)`, `chunk_size` tokens at a time.

    `input` is [..., width], `weight` [classes, width] and `target` [...]. The products run in the
    tensors' dtype, or autocast's, and the result is fp32 (fp64 for fp64). By default a chunk's
    logits take up to 512 MiB. A label out of range is an error.

    The chunks' gradients for a bf16 weight are added up in bf16, as those of micro-batches are,
    unless `accumulate_in_fp32`. For other weights they are always added up in fp32.

    The logits are multiplied by `logit_scale`, and then become `softcap * tanh(logits / softcap)`.
    `max_targets` promises that at most so many targets are not ignored, which spares the products
    of the others. If it is too low, the loss is right or there is an error.

    With `return_statistics` the result is `(loss, TokenStatistics)`, from the same products.
    """
    check_options(label_smoothing, reduction, chunk_size, softcap)
    options = Options(
        ignore_index,
        float(label_smoothing),
        reduction,
        modes.autocast_dtype(weight),
        torch.float32 if accumulate_in_fp32 else None,
        chunk_size or 0,
        float(logit_scale),
        float(softcap or 0),
        5 if return_statistics else 0,
    )
    loss, *figures = _run(options, max_targets, input, target, weight, bias, class_weight)
    return (loss, _statistics(figures)) if return_statistics else loss


def fused_linear_log_probs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    max_targets: int | None = None,
    chunk_size: int | None = None,
    accumulate_in_fp32: bool = False,
    return_metrics: bool = False,
    return_statistics: bool = False,
) -> Any:
    """The differentiable log-probability of each target, or 0 where it is ignored.

    The arguments are those of `fused_linear_cross_entropy`, and `temperature` divides the logits
    after their scale and cap. Backward computes the logits again. `return_metrics` adds each
    token's entropy, and whether no class is likelier than its target. Those two have no gradient,
    and are 0 and False where the target is ignored. `return_statistics` gives
    `(log_probs, TokenStatistics)`, which has those two and more.
    """
    if return_metrics and return_statistics:
        raise ValueError("pass return_metrics or return_statistics, not both")
    check_options(0.0, "none", chunk_size, softcap)
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, got {temperature!r}")
    options = Options(
        ignore_index,
        0.0,
        "none",
        modes.autocast_dtype(weight),
        torch.float32 if accumulate_in_fp32 else None,
        chunk_size or 0,
        float(logit_scale / temperature),
        float((softcap or 0) / temperature),
        5 if return_statistics else 2 if return_metrics else 0,
    )
    losses, *figures = _run(options, max_targets, input, target, weight, bias, None)
    if return_statistics:
        return -losses, _statistics(figures)
    return (-losses, figures[0], figures[1] > 0) if figures else -losses


class FusedLinearCrossEntropyLoss(torch.nn.Module):
    """`fused_linear_cross_entropy` as a module. It is handed the weight, which is often tied."""

    class_weight: Tensor | None
    # A module that was pickled without these two gets them from its class.
    logit_scale: float = 1.0
    softcap: float | None = None

    def __init__(
        self,
        *,
        class_weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        chunk_size: int | None = None,
        accumulate_in_fp32: bool = False,
        logit_scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        check_options(label_smoothing, reduction, chunk_size, softcap)
        self.register_buffer("class_weight", class_weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.chunk_size = chunk_size
        self.accumulate_in_fp32 = accumulate_in_fp32
        self.logit_scale = logit_scale
        self.softcap = softcap

    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        *,
        max_targets: int | None = None,
        return_statistics: bool = False,
    ) -> Any:
        return fused_linear_cross_entropy(
            input,
            weight,
            target,
            bias,
            class_weight=self.class_weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            chunk_size=self.chunk_size,
            accumulate_in_fp32=self.accumulate_in_fp32,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            max_targets=max_targets,
            return_statistics=return_statistics,
        )
