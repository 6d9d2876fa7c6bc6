"""The launches of a branch and its norm."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core.declare import Needs, Tensors
from apex._core.draws import threshold
from apex._core.errors import KernelUnavailable
from apex._core.gpu import get_gpu
from apex._core.tensors import addressable, ceil_div, pointer
from apex._norm.branch import plans, reference
from apex._norm.row_norm.launch import load_summation, type_names
from apex._norm.row_norm.plans import GRAD_COLUMNS

# Each block writes partial sums, which cost more than further blocks gain.
SUMMING_BLOCKS = 4  # For each SM.


def _samples(x: Tensor, parameters: Tensors) -> int:
    """Into how many runs the rows fall, so that each parameter has one row, or one for each run."""
    leading = tuple(x.shape[:-1])
    shapes = [(1,) * (x.dim() - p.dim()) + tuple(p.shape[:-1]) for p in parameters if p is not None]
    varying = {shape for shape in shapes if math.prod(shape) != 1}
    runs = {leading[:at] + (1,) * (len(leading) - at) for at in range(len(leading) + 1)}
    if len(varying) > 1 or not varying <= runs or not 0 < math.prod(leading) < 2**31:
        cause = "there are no rows or too many, or the parameters vary along other dimensions"
        raise KernelUnavailable(cause, expected=True)
    return math.prod(varying.pop()) if varying else 1


def _step(parameter: Any) -> int | None:
    """The distance between its rows, or None if the kernel cannot read them where they lie."""
    if parameter is None:
        return 0
    dims = [dim for dim in zip(parameter.shape[:-1], parameter.stride()) if dim[0] > 1]
    even = all(outer == size * inner for (_, outer), (size, inner) in zip(dims, dims[1:]))
    step: int = dims[-1][1] if dims else 0
    return step if even and parameter.stride(-1) == 1 and step % 8 == 0 else None


class _Operands:
    """Copies the matrices and parameters that a kernel cannot read where they lie."""

    def __init__(self, matrices: Tensors, parameters: Tensors) -> None:
        steps = list(map(_step, parameters))
        self._stay = [t is None or t.is_contiguous() for t in matrices]
        self._stay += [step is not None for step in steps]
        self._all_stay = all(self._stay)
        self._steps = steps
        self._copies_steps = [
            0 if p is None or p.numel() == p.shape[-1] else p.shape[-1] for p in parameters
        ]

    def __call__(self, *tensors: Any) -> tuple[Sequence[int], Sequence[Any], Tensors]:
        """Their addresses, the parameters' steps, and what must live until the launch."""
        addresses, bits = list(map(pointer, tensors)), 0
        for address in addresses:
            bits |= address
        if self._all_stay and not bits & 15:
            return addresses, self._steps, tensors
        stay = [stays and not address & 15 for stays, address in zip(self._stay, addresses)]
        moved = [t if stays else addressable(t) for t, stays in zip(tensors, stay)]
        choices = zip(stay[-len(self._steps) :], self._steps, self._copies_steps)
        steps = [step if stays else other for stays, step, other in choices]
        return list(map(pointer, moved)), steps, moved


def _form(options: Any, cols: int, gate: Any, weight: Any, seed: Any) -> plans.Form:
    flags = options.norm, options.centered, options.zero_centered, seed is not None
    return plans.Form._make((cols, *type_names(gate, weight), *map(bool, flags)))


def _scalars(options: Any) -> tuple[int, float, float]:
    return threshold(options.dropout), reference.dropout_scale(options.dropout), options.eps


class Forward:
    def __init__(self, options: Any, needs: Needs, x: Tensor, *others: Any) -> None:
        residual, gate, weight, bias, seed = others
        cols, samples = x.shape[-1], _samples(x, others[1:4])
        self.types = options.dtype if options.norm else None, options.sum_dtype
        form = _form(options, cols, gate, weight, seed)
        variant = plans.forward(form, *type_names(x, residual, bias, *self.types))
        self.kernel, rows = get_gpu(x.get_device()).load(variant), x.numel() // cols
        self.blocks = ceil_div(rows, plans.groups_of(variant))
        self.scalars = rows, rows // samples, cols, *_scalars(options)
        self.operands = _Operands((x, residual), others[1:4])

    def run(
        self, x: Tensor, residual: Any, gate: Any, weight: Any, bias: Any, seed: Any
    ) -> Tensors:
        seed = None if seed is None else seed.contiguous()
        addresses, steps, held = self.operands(x, residual, gate, weight, bias)
        y, total = [torch.empty_like(held[0], dtype=t) if t else None for t in self.types]
        self.kernel.launch(
            self.blocks, *addresses, pointer(seed), pointer(y), pointer(total), *steps,
            *self.scalars,
        )  # fmt: skip
        return (total, None) if y is None else (y, total)


class Backward:
    def __init__(self, options: Any, needs: Needs, *tensors: Any) -> None:
        reference.check_needs(options, needs)
        self.options = options
        dy, dtotal, h, x, gate, weight, bias, seed = self._completed(tensors)
        like = dtotal if dy is None else dy
        cols, gpu = like.shape[-1], get_gpu(like.get_device())
        samples = _samples(like, (gate, weight, bias))
        per_sample = like.numel() // cols // samples
        # Without a norm, the residual's gradient is the one that came.
        self.passes_on = dy is None and needs[1] is dtotal.dtype and dtotal.is_contiguous()
        self.types = needs[0], None if self.passes_on else needs[1]
        matrices = dict(zip("YDHSXR", type_names(dy, dtotal, h, x, *self.types)))
        tables = tuple(need is not None for need in needs[2:5])
        form = _form(options, cols, gate, weight, seed)
        variant = plans.backward(form, matrices, tables, per_sample == 1)
        self.kernel, teams = gpu.load(variant), ceil_div(per_sample, plans.groups_of(variant))
        if any(tables):
            resident = min(self.kernel.resident_blocks, SUMMING_BLOCKS * gpu.sm_count)
            teams = min(teams, max(1, resident // samples))
        self.blocks, self.table = teams * samples, teams * samples * cols
        self.scalars = teams, per_sample, cols, *_scalars(options)
        self.operands = _Operands((dy, dtotal, h, x), (gate, weight))
        self.sums = [
            (place, parameter.shape, parameter.numel(), need)
            for place, (parameter, need) in enumerate(zip((gate, weight, bias), needs[2:]), 2)
            if need
        ]
        self.summations = self._summations(gpu)

    def _completed(self, tensors: Tensors) -> Tensors:
        """The norm's gradient and the sum's come first."""
        if not self.options.norm:
            return None, tensors[0], *tensors[2:]
        if tensors[0] is None:
            return torch.zeros_like(tensors[2], dtype=self.options.dtype), *tensors[1:]
        return tensors

    def _summations(self, gpu: Any) -> list[tuple[Any, int, int, int]]:
        """Each launch, with its first and last table and their width. One serves two alike."""
        found, first = [], 0
        while first < len(self.sums):
            width = self.sums[first][2]
            last = first + (first + 1 < len(self.sums) and self.sums[first + 1][2] == width)
            types = type_names(self.sums[first][3], self.sums[last][3])
            found.append((load_summation(gpu, *types), first, last, width))
            first = last + 1
        return found

    def run(self, *tensors: Any) -> Tensors:
        dy, dtotal, h, x, gate, weight, _, seed = self._completed(tensors)
        seed = None if seed is None else seed.contiguous()
        addresses, steps, held = self.operands(dy, dtotal, h, x, gate, weight)
        like = held[dy is None]
        dx, dresidual = [torch.empty_like(like, dtype=t) if t else None for t in self.types]
        size = len(self.sums) * self.table
        partials = like.new_empty(size, dtype=torch.float32) if size else None
        self.kernel.launch(
            self.blocks, *addresses, pointer(seed), pointer(dx), pointer(dresidual),
            pointer(partials), *steps, *self.scalars,
        )  # fmt: skip
        found = [dx, dtotal if self.passes_on else dresidual, None, None, None, None]
        for kernel, first, last, width in self.summations:
            self._add_up(kernel, partials, first, last, width, found)
        return found

    def _add_up(
        self, kernel: Any, partials: Any, first: int, last: int, width: int, found: list[Any]
    ) -> None:
        sums = self.sums[first : last + 1]
        if width == self.table:  # One block had each sample.
            for at, (place, shape, _, dtype) in enumerate(sums, first):
                found[place] = (
                    partials.narrow(0, at * width, width).view(shape).to(dtype, copy=True)
                )
            return
        for place, shape, _, dtype in sums:
            found[place] = partials.new_empty(shape, dtype=dtype)
        kernel.launch(
            ceil_div(width, GRAD_COLUMNS), partials.data_ptr() + 4 * first * self.table,
            found[sums[0][0]].data_ptr(), found[sums[-1][0]].data_ptr(), self.table // width,
            width, blocks_y=len(sums),
        )  # fmt: skip
