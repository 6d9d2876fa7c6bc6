"""A model's last layer and its cross entropy, without the full logits."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core import compat
from apex._transformer import linear_loss, loss
from apex._transformer.checks import check_floating, refuse
from apex._transformer.linear_chunks import Options

__all__ = ["FusedLinearCrossEntropyLoss", "fused_linear_cross_entropy"]


def _product_dtype(tensor: Tensor) -> torch.dtype:
    if tensor.dtype is torch.float64 or not tensor.is_floating_point():
        return tensor.dtype
    return compat.autocast_dtype(tensor.device.type) or tensor.dtype


def _check_layer(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_floating("weight", weight, "classes", "width")
    classes, width = weight.shape
    if classes == 0 or width == 0:
        refuse("weight", "of shape [classes, width] with neither of them 0", weight)
    if input.dim() == 0 or input.shape[-1] != width:
        refuse("input", f"of shape [..., {width}] to match weight", input)
    if bias is not None and bias.shape != (classes,):
        refuse("bias", f"of shape ({classes},) to match weight", bias)
    dtype = _product_dtype(weight)
    for name, tensor in (("input", input), ("bias", bias)):
        if tensor is not None and (_product_dtype(tensor), tensor.device) != (dtype, weight.device):
            refuse(name, f"{dtype} on {weight.device} to match weight", tensor)


def _check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and (isinstance(chunk_size, (bool, float)) or chunk_size < 1):
        raise ValueError(f"chunk_size must be a positive int or None, got {chunk_size!r}")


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
) -> Tensor:
    """`cross_entropy(linear(input, weight, bias), target)`, `chunk_size` tokens at a time.

    `input` is [..., width], `weight` [classes, width] and `target` [...]. The products run in the
    tensors' dtype, or autocast's, and the result is fp32 (fp64 for fp64). By default a chunk's
    logits take up to 512 MiB. A label out of range gives NaN.

    The chunks' gradients for a bf16 weight are added up in bf16, as those of micro-batches are,
    unless `accumulate_in_fp32`. For other weights they are always added up in fp32.
    """
    _check_layer(input, weight, bias)
    _check_chunk_size(chunk_size)
    loss.check_options(label_smoothing, reduction)
    labels = loss.checked_labels("target", target, input.shape[:-1], input).reshape(-1)
    class_weight = loss.checked_weights("class_weight", class_weight, weight.shape[0], input)
    dtype = _product_dtype(weight)
    narrow = weight.dtype is dtype is torch.bfloat16 and not accumulate_in_fp32
    accumulator = dtype if narrow else torch.promote_types(dtype, torch.float32)
    options = Options(ignore_index, float(label_smoothing), dtype, accumulator, chunk_size or 0)
    x = input.reshape(-1, weight.shape[1])
    result = linear_loss.reduced_loss(x, weight, bias, labels, class_weight, options, reduction)
    return result.view(target.shape) if reduction == "none" else result


class FusedLinearCrossEntropyLoss(torch.nn.Module):
    """`fused_linear_cross_entropy` as a module. It is handed the weight, which is often tied."""

    class_weight: Tensor | None

    def __init__(
        self,
        *,
        class_weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        chunk_size: int | None = None,
        accumulate_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        loss.check_options(label_smoothing, reduction)
        _check_chunk_size(chunk_size)
        self.register_buffer("class_weight", class_weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.chunk_size = chunk_size
        self.accumulate_in_fp32 = accumulate_in_fp32

    def forward(
        self, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor:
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
        )
