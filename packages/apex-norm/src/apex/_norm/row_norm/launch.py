"""The launches of LayerNorm and RMSNorm.

A small call costs more on the host than on the GPU, so `run` is written out plainly.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from apex._core.declare import Needs, Tensors
from apex._core.errors import KernelUnavailable
from apex._core.gpu import Gpu, get_gpu
from apex._core.tensors import addressable, ceil_div, type_name
from apex._norm.row_norm import plans, reference


class Loaded:
    """The kernels of the first plan for `problem` whose clusters fit the GPU."""

    def __init__(self, gpu: Gpu, problem: plans.Problem) -> None:
        if not problem.cols:
            raise KernelUnavailable("the rows are empty", expected=True)
        chip = plans.Chip(gpu.max_shared_bytes, plans.MAX_CLUSTER if gpu.has_clusters else 1)
        while True:
            plan = plans.plan(problem, chip)
            self.kernels = [gpu.load(variant) for variant in plan.variants]
            last, cluster = self.kernels[-1], plan.layout.cluster
            resident = last.resident_clusters(cluster) if cluster > 1 else None
            if resident != 0:
                break
            chip = chip._replace(max_cluster=cluster // 2)  # A part of a GPU may be too small.
        self.layout, self.parts, self.most_teams = plan.layout, plan.parts, 2**63
        if plan.per_sm:
            resident = resident or last.resident_blocks // plan.parts
            resident = min(resident, plan.per_sm * gpu.sm_count // cluster)
            self.most_teams = max(1, resident // plan.block_multiple) * plan.block_multiple

    def teams(self, rows: int) -> int:
        """How many blocks, or clusters of them, share the rows."""
        return min(ceil_div(rows, self.layout.groups), self.most_teams)


_load = functools.lru_cache(maxsize=1024)(Loaded)


@functools.lru_cache(maxsize=None)
def load_summation(gpu: Gpu, dweight: str | None, dbias: str | None) -> Any:
    return gpu.load(plans.parameter_grads_variant(dweight, dbias))


def _addressable(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else addressable(tensor) for tensor in tensors]


def _all_contiguous(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.is_contiguous() for tensor in tensors)


def type_names(*typed: Any) -> list[Any]:
    """The prelude's name for each dtype, or for that of each tensor. None stays None."""
    return [None if t is None else type_name(getattr(t, "dtype", t)) for t in typed]


class Forward:
    def __init__(
        self, options: Any, needs: Needs, x: Tensor, weight: Any, bias: Any, residual: Any
    ) -> None:
        cols, centered = math.prod(options.shape), options.centered
        self.y_type = None if options.dtype is x.dtype else options.dtype
        self.total_type = None if residual is None else torch.promote_types(x.dtype, residual.dtype)
        types = type_names(x, options.dtype, weight, bias, residual, self.total_type)
        problem = plans.ForwardProblem._make((cols, centered, *types, options.zero_centered))
        loaded = _load(get_gpu(x.get_device()), problem)
        rows = x.numel() // cols
        self.kernels, self.parts = loaded.kernels, loaded.parts
        self.sizes = rows, cols, options.eps
        self.blocks = loaded.teams(rows) * loaded.layout.cluster
        self.scratch = rows * loaded.parts * 4 if loaded.layout.split else 0
        self.memory_efficient = options.memory_efficient
        self.statistics = (1 + centered, rows) if any(needs) or self.memory_efficient else None
        self.dense = _all_contiguous(x, weight, bias, residual)
        if options.passes:
            self.run = self._run_and_pass  # type: ignore[method-assign]

    def _run_and_pass(self, x: Tensor, weight: Any, bias: Any, residual: Any) -> Tensors:
        y, _, _, statistics = Forward.run(self, x, weight, bias, residual)
        return y, x.detach(), None, statistics

    def run(self, x: Tensor, weight: Any, bias: Any, residual: Any) -> Tensors:
        if not self.dense:
            x, weight, bias, residual = _addressable(x, weight, bias, residual)
        x_at = x.data_ptr()
        weight_at = 0 if weight is None else weight.data_ptr()
        bias_at = 0 if bias is None else bias.data_ptr()
        residual_at = 0 if residual is None else residual.data_ptr()
        if (x_at | weight_at | bias_at | residual_at) & 15:
            return self.run(*_addressable(x, weight, bias, residual))

        rows, cols, eps = self.sizes
        y = torch.empty_like(x) if self.y_type is None else torch.empty_like(x, dtype=self.y_type)
        total = statistics = None
        total_at = statistics_at = parts_at = 0
        if residual is not None:
            total = torch.empty_like(x, dtype=self.total_type)
            total_at = total.data_ptr()
        if self.statistics:
            statistics = x.new_empty(self.statistics, dtype=torch.float32)
            statistics_at = statistics.data_ptr()
        if self.scratch:
            parts = x.new_empty(self.scratch, dtype=torch.float32)
            parts_at = parts.data_ptr()
        for kernel in self.kernels:
            kernel.launch(
                self.blocks, x_at, residual_at, weight_at, bias_at, y.data_ptr(), total_at,
                statistics_at, parts_at, rows, cols, eps, blocks_y=self.parts,
            )  # fmt: skip
        if self.memory_efficient:
            return y, total, statistics, None
        return y, total, None, statistics


class Backward:
    """`saved` is what was normalized; or y if `memory_efficient`, and only then is `bias` read."""

    def __init__(self, options: Any, needs: Needs, *tensors: Any) -> None:
        dy, dtotal, dstatistics, saved, weight, bias, _ = tensors
        cols, gpu = math.prod(options.shape), get_gpu(saved.get_device())
        # The kernel always writes dx, which is also the gradient of a residual of its dtype.
        dx = needs[0] or needs[3] or saved.dtype
        dresidual = None if needs[3] is dx else needs[3]
        types = type_names(
            saved, options.dtype if dy is None else dy, dx, weight, needs[1], needs[2],
            dtotal if dstatistics is None else torch.float32, dresidual,
            bias if options.memory_efficient else None,
        )  # fmt: skip
        flags = options.zero_centered, options.memory_efficient
        problem = plans.BackwardProblem._make((cols, options.centered, *types, *flags))
        loaded = _load(gpu, problem)
        self.tables = (needs[1] is not None) + (needs[2] is not None)
        if self.tables:
            self.summation = load_summation(gpu, problem.dweight, problem.dbias)
        rows = saved.numel() // cols
        self.options, self.needs, self.types = options, needs, (dx, dresidual)
        self.kernels, self.parts = loaded.kernels, loaded.parts
        self.sizes = rows, cols, max(options.eps, reference.LEAST_GAIN)
        self.teams = loaded.teams(rows)
        self.blocks = self.teams * loaded.layout.cluster
        # One buffer has the partial sums of the parameters, then those of each row's parts.
        self.partials = self.tables * self.teams * (cols + -cols % 4)
        self.scratch = self.partials + (rows * loaded.parts * 2 if loaded.layout.split else 0)
        self.dense = dy is not None and dstatistics is None and _all_contiguous(*tensors)
        # `empty_like` without keywords is the quickest allocation.
        self.like_saved = dx is saved.dtype
        self.like_weight = [weight is not None and need is weight.dtype for need in needs]

    def run(self, *tensors: Any) -> Tensors:
        dy, dtotal, _, saved, weight, bias, statistics = tensors
        if not self.dense:
            dy, dtotal, saved, weight, bias, statistics = _addressable(
                *reference.completed(self.options, *tensors), *tensors[3:]
            )
        saved_at, dy_at = saved.data_ptr(), dy.data_ptr()
        dtotal_at = 0 if dtotal is None else dtotal.data_ptr()
        weight_at = 0 if weight is None else weight.data_ptr()
        bias_at = 0 if bias is None else bias.data_ptr()
        if (saved_at | dy_at | dtotal_at | weight_at | bias_at) & 15:
            return self.run(*_addressable(*tensors))

        rows, cols, least_gain = self.sizes
        dx_type, dresidual_type = self.types
        x_need, weight_need, bias_need, residual_need = self.needs
        dx = torch.empty_like(saved) if self.like_saved else torch.empty_like(saved, dtype=dx_type)
        dresidual, dweight, dbias = dx if residual_need else None, None, None
        dresidual_at = scratch_at = first_at = second_at = 0
        if dresidual_type is not None:
            dresidual = torch.empty_like(saved, dtype=dresidual_type)
            dresidual_at = dresidual.data_ptr()
        if self.scratch:
            scratch = statistics.new_empty(self.scratch)
            scratch_at = scratch.data_ptr()
        for kernel in self.kernels:
            kernel.launch(
                self.blocks, dy_at, saved_at, dtotal_at, weight_at, bias_at,
                statistics.data_ptr(), dx.data_ptr(), dresidual_at, scratch_at,
                scratch_at + 4 * self.partials, rows, cols, least_gain, blocks_y=self.parts,
            )  # fmt: skip

        if bias_need:
            like, shape = self.like_weight[2], self.options.shape
            dbias = torch.empty_like(weight) if like else dx.new_empty(shape, dtype=bias_need)
            first_at = second_at = dbias.data_ptr()
        if weight_need:
            like, shape = self.like_weight[1], self.options.shape
            dweight = torch.empty_like(weight) if like else dx.new_empty(shape, dtype=weight_need)
            first_at = dweight.data_ptr()
        if self.tables:
            self.summation.launch(
                -(-cols // plans.GRAD_COLUMNS), scratch_at, first_at, second_at, self.teams, cols,
                blocks_y=self.tables,
            )  # fmt: skip
        return dx if x_need else None, dweight, dbias, dresidual
