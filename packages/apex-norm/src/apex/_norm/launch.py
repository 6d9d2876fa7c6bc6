"""Launchers of LayerNorm and RMSNorm. Arguments have been validated; any strides are taken.

A small call costs more on the host than on the GPU, so all that depends only on dtypes and the
width is looked up at once.
"""

from __future__ import annotations

import functools
from typing import Optional, Tuple

import torch
from torch import Tensor

from apex._core.gpu import Gpu, Kernel, get_gpu
from apex._core.tensors import type_name
from apex._norm import plans
from apex._norm.settings import LEAST_GAIN, Settings

# y, x + residual, mean, rstd
Outputs = Tuple[Tensor, Optional[Tensor], Optional[Tensor], Optional[Tensor]]
# dx, dresidual, dweight, dbias
Gradients = Tuple[Tensor, Optional[Tensor], Optional[Tensor], Optional[Tensor]]
# Their dtypes, or None where one is not wanted.
GradientTypes = Tuple[
    torch.dtype, Optional[torch.dtype], Optional[torch.dtype], Optional[torch.dtype]
]


class Loaded:
    """A plan's kernels on one GPU, and their grid."""

    def __init__(self, gpu: Gpu, plan: plans.Plan) -> None:
        self.kernels = [gpu.load(variant) for variant in plan.variants]
        self.groups, self.cluster = plan.layout.groups, plan.layout.cluster
        self.parts, self.split = plan.parts, plan.layout.split
        self.most_blocks = 2**63
        if plan.layout.stages:
            last, multiple = self.kernels[-1], plan.block_multiple
            if self.cluster > 1:
                resident = last.resident_clusters(self.cluster)
            else:
                resident = last.resident_blocks // plan.parts
            self.most_blocks = max(1, resident // multiple) * multiple


def addressable(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it is not contiguous from a 16-byte boundary on."""
    if tensor.is_contiguous() and not tensor.data_ptr() & 15:
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def optional_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else type_name(dtype)


def _chip(gpu: Gpu) -> plans.Chip:
    return plans.Chip(gpu.max_shared_bytes, gpu.has_clusters)


@functools.lru_cache(maxsize=1024)
def _load_forward(
    device: int,
    cols: int,
    centered: bool,
    zero_centered: bool,
    x: torch.dtype,
    y: torch.dtype,
    weight: torch.dtype | None,
    bias: torch.dtype | None,
    residual: torch.dtype | None,
) -> Loaded:
    stream = None if residual is None else torch.promote_types(x, residual)
    optional = map(optional_name, (weight, bias, residual, stream))
    problem = plans.Forward(cols, centered, type_name(x), type_name(y), *optional)  # type: ignore[arg-type]
    gpu = get_gpu(device)
    plan = plans.forward_plan(problem._replace(zero_centered=zero_centered), _chip(gpu))
    return Loaded(gpu, plan)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
    keep_statistics: bool = True,
) -> Outputs:
    _, cols, eps, centered, dtype, zero_centered, _ = settings
    loaded = _load_forward(
        x.get_device(), cols, centered, zero_centered, x.dtype, dtype,
        None if weight is None else weight.dtype,
        None if bias is None else bias.dtype,
        None if residual is None else residual.dtype,
    )  # fmt: skip
    x = addressable(x)
    y = torch.empty_like(x) if dtype is x.dtype else torch.empty_like(x, dtype=dtype)
    rows = x.numel() // cols
    stream = mean = rstd = None
    weight_at = bias_at = residual_at = stream_at = mean_at = rstd_at = parts_at = 0
    if weight is not None:
        weight = addressable(weight)
        weight_at = weight.data_ptr()
    if bias is not None:
        bias = addressable(bias)
        bias_at = bias.data_ptr()
    if residual is not None:
        residual = addressable(residual)
        stream = torch.empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))
        residual_at, stream_at = residual.data_ptr(), stream.data_ptr()
    if keep_statistics:
        rstd = x.new_empty(rows, dtype=torch.float32)
        rstd_at = rstd.data_ptr()
        if centered:
            mean = torch.empty_like(rstd)
            mean_at = mean.data_ptr()
    if loaded.split:
        parts = x.new_empty(rows * loaded.parts * 4, dtype=torch.float32)
        parts_at = parts.data_ptr()
    blocks = min(-(-rows // loaded.groups), loaded.most_blocks) * loaded.cluster
    for kernel in loaded.kernels:
        kernel.launch(
            blocks, x.data_ptr(), residual_at, weight_at, bias_at, y.data_ptr(), stream_at,
            mean_at, rstd_at, parts_at, rows, cols, eps, blocks_y=loaded.parts,
        )  # fmt: skip
    return y, stream, mean, rstd


@functools.lru_cache(maxsize=1024)
def _load_backward(
    device: int,
    cols: int,
    centered: bool,
    zero_centered: bool,
    from_output: bool,
    saved: torch.dtype,
    dy: torch.dtype,
    dstream: torch.dtype | None,
    weight: torch.dtype | None,
    bias: torch.dtype | None,
    wanted: GradientTypes,
) -> tuple[Loaded, Kernel | None]:
    dx, dresidual, dweight, dbias = wanted
    problem = plans.Backward(
        cols,
        centered,
        saved=type_name(saved),
        dy=type_name(dy),
        dx=type_name(dx),
        weight=optional_name(weight),
        dweight=optional_name(dweight),
        dbias=optional_name(dbias),
        dstream=optional_name(dstream),
        dresidual=optional_name(dresidual),
        zero_centered=zero_centered,
        from_output=from_output,
        bias=optional_name(bias),
    )
    gpu = get_gpu(device)
    loaded = Loaded(gpu, plans.backward_plan(problem, _chip(gpu)))
    if dweight is None and dbias is None:
        return loaded, None
    return loaded, gpu.load(plans.parameter_grads_variant(problem.dweight, problem.dbias))


def backward(
    saved: Tensor,
    dy: Tensor,
    dstream: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    settings: Settings,
    wanted: GradientTypes,
) -> Gradients:
    """`saved` is what was normalized, or y if `memory_efficient`. Statistics are contiguous."""
    shape, cols, eps, centered, _, zero_centered, from_output = settings
    if not from_output:
        bias = None
    loaded, summation = _load_backward(
        saved.get_device(), cols, centered, zero_centered, from_output, saved.dtype, dy.dtype,
        None if dstream is None else dstream.dtype,
        None if weight is None else weight.dtype,
        None if bias is None else bias.dtype,
        wanted,
    )  # fmt: skip
    dx_type, dresidual_type, dweight_type, dbias_type = wanted
    saved, dy = addressable(saved), addressable(dy)
    dx = torch.empty_like(saved, dtype=dx_type)
    rows = saved.numel() // cols
    blocks = min(-(-rows // loaded.groups), loaded.most_blocks)
    dresidual = dweight = dbias = None
    weight_at = bias_at = dstream_at = dresidual_at = partials_at = parts_at = 0
    if weight is not None:
        weight = addressable(weight)
        weight_at = weight.data_ptr()
    if bias is not None:
        bias = addressable(bias)
        bias_at = bias.data_ptr()
    if dstream is not None:
        dstream = addressable(dstream)
        dstream_at = dstream.data_ptr()
    if dresidual_type is not None:
        dresidual = torch.empty_like(saved, dtype=dresidual_type)
        dresidual_at = dresidual.data_ptr()
    tables = (dweight_type is not None) + (dbias_type is not None)
    if tables:
        partials = rstd.new_empty(tables * blocks * (cols + -cols % 4))
        partials_at = partials.data_ptr()
    if loaded.split:
        parts = rstd.new_empty(rows * loaded.parts * 2)
        parts_at = parts.data_ptr()
    for kernel in loaded.kernels:
        kernel.launch(
            blocks * loaded.cluster, dy.data_ptr(), saved.data_ptr(), dstream_at, weight_at,
            bias_at, 0 if mean is None else mean.data_ptr(), rstd.data_ptr(), dx.data_ptr(),
            dresidual_at, partials_at, parts_at, rows, cols, max(eps, LEAST_GAIN),
            blocks_y=loaded.parts,
        )  # fmt: skip
    if summation is not None:
        first_at = second_at = 0
        if dbias_type is not None:
            dbias = rstd.new_empty(shape, dtype=dbias_type)
            first_at = second_at = dbias.data_ptr()
        if dweight_type is not None:
            dweight = rstd.new_empty(shape, dtype=dweight_type)
            first_at = dweight.data_ptr()
        summation.launch(
            -(-cols // plans.GRAD_COLUMNS), partials_at, first_at, second_at, blocks, cols,
            blocks_y=tables,
        )  # fmt: skip
    return dx, dresidual, dweight, dbias
