"""The cross entropy of a linear layer's logits, which are scaled and then capped."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import compat
from apex._core.checks import check_floating, check_like, refuse
from apex._core.declare import Operator
from apex._core.tensors import compute_type
from apex._transformer.cross_entropy import op as plain
from apex._transformer.linear_cross_entropy import launch, steps


class Options(NamedTuple):
    ignore_index: int = -100
    smoothing: float = 0.0
    reduction: str = "mean"
    dtype: torch.dtype | None = None  # Of the matrix products: autocast's, or else the weight's.
    accumulator: torch.dtype | None = None  # Of the weight's gradient.
    chunk_size: int = 0  # 0 leaves the choice to the plan.
    scale: float = 1.0
    softcap: float = 0.0  # 0 is no cap.
    figures: int = 0  # Also return so many rows of `steps.figures`: 0, 2 or 5.


def check_options(
    smoothing: float, reduction: str, chunk_size: int | None, softcap: float | None
) -> None:
    plain.check_options(smoothing, reduction)
    if chunk_size is not None and (isinstance(chunk_size, (bool, float)) or chunk_size < 1):
        raise ValueError(f"chunk_size must be a positive int or None, got {chunk_size!r}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number or None, got {softcap!r}")


def _product_dtype(options: Options, tensor: Tensor) -> torch.dtype:
    cast = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return options.dtype if cast and options.dtype is not None else tensor.dtype


def check(options: Options, x: Tensor, weight: Tensor, *others: Any) -> Options:
    bias, labels, weights = others
    if type(weight) not in (Tensor, torch.nn.Parameter) and compat.is_dtensor(weight):
        raise RuntimeError(
            "weight is a DTensor, but must be whole. With FSDP2, call this inside the forward of "
            "the module that fully_shard wrapped, as apex.fuse(model, loss=True) does. With tensor "
            "parallelism, pass weight.full_tensor()."
        )
    check_floating("weight", weight, "classes", "width")
    classes, width = weight.shape
    if classes == 0 or width == 0:
        refuse("weight", "of shape [classes, width] with neither of them 0", weight)
    if x.dim() != 2 or x.shape[1] != width:
        refuse("input", f"of shape [..., {width}] to match weight", x)
    if bias is not None and bias.shape != (classes,):
        refuse("bias", f"of shape ({classes},) to match weight", bias)
    dtype, device = _product_dtype(options, weight), weight.device
    for name, tensor in (("input", x), ("bias", bias)):
        if tensor is not None and (_product_dtype(options, tensor), tensor.device) != (
            dtype,
            device,
        ):
            refuse(name, f"{dtype} on {device} to match weight", tensor)
    plain.check_labels("target", labels, x.shape[:1], x)
    if weights is not None:
        check_like("class_weight", weights, (classes,), x)
    ignore_index, smoothing, reduction, _, accumulator, chunk_size, scale, softcap, figures = (
        options
    )
    narrow = weight.dtype is dtype is torch.bfloat16 and accumulator is None
    dtypes = dtype, dtype if narrow else compute_type(dtype)
    return Options(ignore_index, smoothing, reduction, *dtypes, chunk_size, scale, softcap, figures)


def _logits(options: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.to(options.dtype)
    logits = functional.linear(x.to(options.dtype), weight.to(options.dtype), bias)
    return steps.capped(options, logits if options.scale == 1 else logits * options.scale)


def reference(options: Options, *inputs: Any) -> tuple[Tensor, Tensor | None]:
    logits, labels, weights = _logits(options, *inputs[:3]), inputs[3], inputs[4]
    reduced = plain.Options(options.ignore_index, options.smoothing, options.reduction)
    loss = plain.reference(reduced, logits, labels, weights)
    return loss, steps.figures(options, logits, labels, weights) if options.figures else None


def extras(options: Any, needs: Any, *inputs: Any) -> tuple[Tensor | None, ...]:
    """The factor that the gradients of a reduced loss still lack, and those gradients."""
    x, weight, bias, labels, weights = inputs
    if options.reduction == "none" or not any(needs):
        return None, None, None, None
    logits = _logits(options, x, weight, bias)
    divisor = plain.parts(logits, labels, weights, options.ignore_index)[4].sum()
    if launch.defers(options, weight):
        return launch.factor_of(options, divisor), None, None, None
    dlogits = steps.gradient(options, logits, labels, weights)
    return (
        launch.factor_of(options, divisor),
        (dlogits @ weight.to(logits.dtype)).to(launch.dx_dtype(options, weight))
        if needs[0]
        else None,
        (dlogits.t() @ x.to(logits.dtype)).to(options.accumulator) if needs[1] else None,
        dlogits.sum(0) if needs[2] else None,
    )


def examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    x, weight, labels = sample(6, 8), sample(13, 8, scale=0.5), sample.integers(13, 6)
    yield Options(3, 0.1, chunk_size=4, scale=0.5), x, weight, sample(13), labels, sample(13).abs()
    yield Options(reduction="none", softcap=2.0, figures=2), x, weight, None, labels, None
    yield Options(reduction="sum", figures=5), x, weight, None, labels, None


linear_cross_entropy = Operator(
    "linear_cross_entropy",
    Options,
    inputs="input weight bias target class_weight",
    results="loss figures",
    constants="target class_weight figures",
    check=check,
    reference=reference,
    extras=extras,
    forward=launch.Forward,
    backward=launch.Backward,
    examples=examples,
    products=True,
    anywhere=lambda options: True,
    consumes=True,
)
