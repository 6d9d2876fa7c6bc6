"""Launchers of LayerNorm and RMSNorm. Arguments have been validated; any strides are taken.

A small call costs more on the host than on the GPU, so all that depends only on shapes and dtypes
is worked out once, in an object that eager callers keep.
"""

from __future__ import annotations

import functools
from typing import Any, Optional, Tuple

import torch
from torch import Tensor

from apex._core.gpu import Gpu, Kernel, get_gpu
from apex._core.tensors import addressable, type_name
from apex._norm import plans
from apex._norm.settings import LEAST_GAIN, Settings

# y, x + residual, and the statistics: a row of rstd, then for LayerNorm a row of means.
Outputs = Tuple[Tensor, Optional[Tensor], Optional[Tensor]]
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
        if plan.per_sm:
            last, multiple = self.kernels[-1], plan.block_multiple
            if self.cluster > 1:
                resident = last.resident_clusters(self.cluster)
            else:
                resident = last.resident_blocks // plan.parts
            resident = min(resident, plan.per_sm * gpu.sm_count // self.cluster)
            self.most_blocks = max(1, resident // multiple) * multiple


def _addressable(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else addressable(tensor) for tensor in tensors]


def _all_contiguous(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.is_contiguous() for tensor in tensors)


def dtypes_of(*tensors: Tensor | None) -> list[torch.dtype | None]:
    return [None if tensor is None else tensor.dtype for tensor in tensors]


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


class Forward:
    """The forward pass of all tensors that have the shapes, strides, dtypes and device of these."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        settings: Settings,
    ) -> None:
        _, cols, eps, centered, dtype, zero_centered, _ = self.settings = settings
        others = dtypes_of(weight, bias, residual)
        loaded = _load_forward(
            x.get_device(), cols, centered, zero_centered, x.dtype, dtype, *others
        )
        rows = x.numel() // cols
        self.kernels, self.parts, self.sizes = loaded.kernels, loaded.parts, (rows, cols, eps)
        self.blocks = min(-(-rows // loaded.groups), loaded.most_blocks) * loaded.cluster
        self.scratch = rows * loaded.parts * 4 if loaded.split else 0
        self.types, self.statistics_shape = (x.dtype, *others), (1 + centered, rows)
        self.dense = _all_contiguous(x, weight, bias, residual)
        self.y_type = None if dtype is x.dtype else dtype
        self.stream_type = (
            None if residual is None else torch.promote_types(x.dtype, residual.dtype)
        )

    def run(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        keep_statistics: bool,
    ) -> Outputs:
        if not self.dense:
            x, weight, bias, residual = _addressable(x, weight, bias, residual)
        x_at = x.data_ptr()
        weight_at = 0 if weight is None else weight.data_ptr()
        bias_at = 0 if bias is None else bias.data_ptr()
        residual_at = 0 if residual is None else residual.data_ptr()
        if (x_at | weight_at | bias_at | residual_at) & 15:
            x, weight, bias, residual = _addressable(x, weight, bias, residual)
            return self.run(x, weight, bias, residual, keep_statistics)

        rows, cols, eps = self.sizes
        y = torch.empty_like(x) if self.y_type is None else torch.empty_like(x, dtype=self.y_type)
        stream = statistics = None
        stream_at = statistics_at = parts_at = 0
        if residual is not None:
            stream = torch.empty_like(x, dtype=self.stream_type)
            stream_at = stream.data_ptr()
        if keep_statistics:
            statistics = x.new_empty(self.statistics_shape, dtype=torch.float32)
            statistics_at = statistics.data_ptr()
        if self.scratch:
            parts = x.new_empty(self.scratch, dtype=torch.float32)
            parts_at = parts.data_ptr()
        for kernel in self.kernels:
            kernel.launch(
                self.blocks, x_at, residual_at, weight_at, bias_at, y.data_ptr(), stream_at,
                statistics_at, parts_at, rows, cols, eps, blocks_y=self.parts,
            )  # fmt: skip
        return y, stream, statistics


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
) -> Outputs:
    return Forward(x, weight, bias, residual, settings).run(x, weight, bias, residual, True)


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


class Backward:
    """The backward pass of all tensors that have the shapes, strides, dtypes and device of these.

    `saved` is what was normalized; or y if `memory_efficient`, and only then is `bias` read.
    """

    def __init__(
        self,
        saved: Tensor,
        dy: Tensor,
        dstream: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        settings: Settings,
        wanted: GradientTypes,
    ) -> None:
        self.shape, cols, eps, centered, _, zero_centered, from_output = settings
        loaded, self.summation = _load_backward(
            saved.get_device(), cols, centered, zero_centered, from_output,
            *dtypes_of(saved, dy, dstream, weight, bias if from_output else None), wanted,
        )  # fmt: skip
        rows = saved.numel() // cols
        self.kernels, self.parts, self.wanted = loaded.kernels, loaded.parts, wanted
        self.sizes = (rows, cols, max(eps, LEAST_GAIN))
        self.partial_rows = min(-(-rows // loaded.groups), loaded.most_blocks)
        self.blocks = self.partial_rows * loaded.cluster
        self.tables = (wanted[2] is not None) + (wanted[3] is not None)
        # One buffer has the partial sums of the parameters, then those of each row's parts.
        self.partials = self.tables * self.partial_rows * (cols + -cols % 4)
        self.scratch = self.partials + (rows * loaded.parts * 2 if loaded.split else 0)
        self.dense = _all_contiguous(saved, dy, dstream, weight, bias)
        # `empty_like` without keywords is the quickest allocation.
        self.like_saved = wanted[0] is saved.dtype
        self.like_weight = [weight is not None and dtype is weight.dtype for dtype in wanted[2:]]

    def run(
        self,
        saved: Tensor,
        dy: Tensor,
        dstream: Tensor | None,
        weight: Any,
        bias: Tensor | None,
        statistics: Tensor,
    ) -> Gradients:
        if not self.dense:
            saved, dy, dstream, weight, bias = _addressable(saved, dy, dstream, weight, bias)
        saved_at, dy_at = saved.data_ptr(), dy.data_ptr()
        dstream_at = 0 if dstream is None else dstream.data_ptr()
        weight_at = 0 if weight is None else weight.data_ptr()
        bias_at = 0 if bias is None else bias.data_ptr()
        if (
            saved_at | dy_at | dstream_at | weight_at | bias_at
        ) & 15 or not statistics.is_contiguous():
            return self.run(*_addressable(saved, dy, dstream, weight, bias, statistics))

        rows, cols, least_gain = self.sizes
        dx_type, dresidual_type, dweight_type, dbias_type = self.wanted
        dx = torch.empty_like(saved) if self.like_saved else torch.empty_like(saved, dtype=dx_type)
        dresidual = dweight = dbias = None
        dresidual_at = scratch_at = 0
        if dresidual_type is not None:
            dresidual = torch.empty_like(saved, dtype=dresidual_type)
            dresidual_at = dresidual.data_ptr()
        if self.scratch:
            scratch = statistics.new_empty(self.scratch)
            scratch_at = scratch.data_ptr()
        for kernel in self.kernels:
            kernel.launch(
                self.blocks, dy_at, saved_at, dstream_at, weight_at, bias_at,
                statistics.data_ptr(), dx.data_ptr(), dresidual_at, scratch_at,
                scratch_at + 4 * self.partials, rows, cols, least_gain, blocks_y=self.parts,
            )  # fmt: skip
        if self.summation is None:
            return dx, dresidual, None, None

        first_at = second_at = 0
        if dbias_type is not None:
            like = self.like_weight[1]
            dbias = torch.empty_like(weight) if like else dx.new_empty(self.shape, dtype=dbias_type)
            first_at = second_at = dbias.data_ptr()
        if dweight_type is not None:
            like = self.like_weight[0]
            dweight = (
                torch.empty_like(weight) if like else torch.empty_like(weight, dtype=dweight_type)
            )
            first_at = dweight.data_ptr()
        self.summation.launch(
            -(-cols // plans.GRAD_COLUMNS), scratch_at, first_at, second_at, self.partial_rows,
            cols, blocks_y=self.tables,
        )  # fmt: skip
        return dx, dresidual, dweight, dbias


def backward(
    saved: Tensor,
    dy: Tensor,
    dstream: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    settings: Settings,
    wanted: GradientTypes,
) -> Gradients:
    prepared = Backward(saved, dy, dstream, weight, bias, settings, wanted)
    return prepared.run(saved, dy, dstream, weight, bias, statistics)
