"""The steps of `plain.py` on kernels. They take `Array`s, and add their launches to a program.

Only kernels use a weight's copy, so `refreshed` and `turned_again` have no plain form.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, type_name
from apex._dense.four_bit import FourBitWeight, coded_arguments
from apex._dense.fp8 import plans
from apex._dense.fp8.rounded import Rounded
from apex._dense.products import choose, cublaslt
from apex._dense.steps.planned import Planned, halves
from apex._dense.steps.program import Array

_NONE, _FIRST, _EACH = range(3)  # The scales of its factors that a product applies.


def _read(source: Any, dtype: torch.dtype) -> tuple[plans.Source, Sequence[Any], Sequence[int]]:
    """The kind of a source, and the arrays and numbers that a kernel takes for it."""
    if isinstance(source, FourBitWeight):
        scales = "u8" if source.nested else "f32"
        kind = plans.Source(plans.CODES, type_name(dtype), "f32", scales, type_name(source.dtype))
        return kind, *coded_arguments(source)
    kind = plans.Source(plans.E4M3)
    if source.dtype is not torch.uint8:
        kind = plans.Source(plans.NUMBERS, type_name(dtype), type_name(source.dtype))
    return kind, (source, *[None] * 5), (0, 0)


def _decoded(values: Tensor, coarse: bool) -> Tensor:
    bits = values.to(torch.int16)
    if coarse:
        return (bits << 8).view(torch.float16).float()
    return (((bits & 128) << 8) | ((bits & 127) << 7)).view(torch.float16).float() * 256


def _by_pytorch(left: Tensor, right: Tensor, out: Tensor, *coarse: bool) -> None:
    out.copy_(_decoded(left, coarse[0]).mm(_decoded(right, coarse[1])))


class Steps:
    def __init__(self, steps: Planned) -> None:
        self._steps, self._new = steps, steps.program.new

    def _blank(self, shape: Sequence[int], coarse: bool = False) -> Rounded:
        values = self._new(shape, torch.uint8)
        return Rounded(values, self._new((values.rows,), torch.float32), coarse)

    def rounded(self, source: Any, dtype: torch.dtype) -> Rounded:
        out, (kind, arrays, shifts) = self._blank(source.shape), _read(source, dtype)
        rows, cols = out.values.rows, out.values.cols
        self._steps.launch(
            plans.rows(kind, cols), rows, (*arrays, *out[:2], None, None), *shifts, cols
        )
        return out

    def _kept(self, copy: Array, shape: Sequence[int]) -> tuple[Rounded, Rounded]:
        (rows, cols), starts = shape, plans.copy_parts(*shape)
        floats, part = copy._replace(dtype=torch.float32), self._steps.part
        return (
            Rounded(part(copy, starts[0], (rows, cols)), part(floats, starts[2] // 4, (rows,))),
            Rounded(part(copy, starts[1], (cols, rows)), part(floats, starts[3] // 4, (cols,))),
        )

    def refreshed(
        self, copy: Array, source: Array, dtype: torch.dtype
    ) -> tuple[Rounded, Rounded, Array]:
        """The weight rounded and turned, and the two numbers that `turned_again` needs."""
        (rows, cols), (kind, arrays, shifts) = source.shape, _read(source, dtype)
        rounded, seen = self._kept(copy, source.shape)[0], self._new((2,), torch.float32)
        state, hashes = (copy.columns(start, 1) for start in plans.copy_parts(rows, cols)[4:6])
        variant = plans.rows(kind, cols, kept=True)
        self._steps.launch(variant, rows, (*arrays, *rounded[:2], hashes, state), *shifts, cols)
        return rounded, self.turned_again(copy, source, dtype, seen, backward=False), seen

    def turned_again(
        self, copy: Array, source: Array, dtype: torch.dtype, seen: Array, backward: bool = True
    ) -> Rounded:
        (rows, cols), (kind, arrays, shifts) = source.shape, _read(source, dtype)
        (rounded, turned), (tiles, strips) = (
            self._kept(copy, source.shape),
            plans.turn_grid(rows, cols),
        )
        blocks = min(tiles, plans.KEPT_BLOCKS_PER_SM * get_gpu(self._steps.device).sm_count)
        state = copy.columns(plans.copy_parts(rows, cols)[4], 1)
        arrays, sizes = (
            (*arrays, rounded.scales, *turned[:2], state, seen),
            (rows, cols, strips, tiles),
        )
        self._steps.launch(plans.turn_kept(kind, backward), blocks, arrays, *shifts, *sizes)
        return turned

    def _turned(
        self, source: Any, dtype: Any, own: Array, other: Any = None, *, shares: bool
    ) -> Rounded:
        common, rows, cols = None, own.cols, source.shape[-1]
        if shares:
            common = self._new((1,), torch.float32)
            self._steps.launch(plans.common_scale(), 1, (own, other, common), rows)
        height = ceil_div(rows, plans.MULTIPLE) * plans.MULTIPLE
        out, (kind, arrays, shifts) = self._blank((cols, height), bool(other)), _read(source, dtype)
        variant = plans.turn(kind, shares, out.coarse)
        blocks, strips = plans.turn_grid(rows, cols)
        stride = source.strides[0] if isinstance(source, Array) else cols
        arrays = (*arrays, own, other, common, *out[:2])
        self._steps.launch(variant, blocks, arrays, *shifts, stride, rows, height, cols, strips)
        return out

    def turned_weight(self, source: Any, scales: Array, dtype: torch.dtype) -> Rounded:
        return self._turned(source, dtype, scales, shares=True)

    def turned_input(self, source: Any, scales: Array, dtype: torch.dtype) -> Rounded:
        source = source.values if isinstance(source, Rounded) else source
        return self._turned(source, dtype, scales, shares=False)

    def turned_gradient(self, dz: Rounded, input_scales: Array) -> Rounded:
        return self._turned(dz.values, None, dz.scales, input_scales, shares=True)

    def _product(
        self, x: Rounded, weight: Rounded, out: Array, scales: int, bias: Any, add: bool
    ) -> bool:
        """Add cuBLASLt's product, unless it has no algorithm."""
        left, right, coarse = x.values, weight.values.t(), (x.coarse, weight.coarse)
        plan = cublaslt.plan(
            self._steps.device, left.dtype, out.dtype, False,
            cublaslt.PLAIN if bias is None else cublaslt.BIAS, out.rows, out.cols, left.cols,
            left.strides, right.strides, out.strides, 16,
            cublaslt.Fp8(coarse, scales == _EACH, choose.fast_sums(left.cols, any(coarse))),
        )  # fmt: skip
        if plan is None:
            return False
        workspace = (
            self._new((plan.workspace_bytes,), torch.uint8) if plan.workspace_bytes else None
        )
        applied = (None, None) if scales == _NONE else (x.scales, weight.scales)
        arrays = (*applied, left, right, out, workspace, bias, None)
        self._steps.program.add(plan.run_scaled, arrays, 1.0, add)
        return True

    def linear(
        self, x: Rounded, weight: Rounded, dtype: torch.dtype, bias: Any = None, onto: Any = None
    ) -> Array:
        shape = (*x.values.shape[:-1], weight.values.rows)
        out: Array = onto or self._new(shape, dtype)
        scales = _EACH if choose.scales_in_product(self._steps.device) else _NONE
        if x.coarse or weight.coarse:  # All lines of a turned factor have the same scale.
            scales = _FIRST
        if bias is not None and dtype is torch.float32:  # The library would read it as bf16.
            scales = _NONE
        if scales != _NONE and self._product(x, weight, out, scales, bias, add=onto is not None):
            return out
        # fp16 lacks the range for sums without their scales.
        wide = torch.float32 if dtype is torch.float16 else dtype
        sums = out if onto is None and wide is dtype else self._new(shape, wide)
        if not self._product(x, weight, sums, _NONE, None, add=False):
            arrays = x.values, weight.values.t(), sums
            self._steps.program.add(_by_pytorch, arrays, x.coarse, weight.coarse, on_tensors=True)
        plan = plans.apply_scales(type_name(wide), type_name(dtype))
        self._steps.tiled(plan, 8, out)[0](sums, x.scales, weight.scales, bias, onto, out)
        return out

    def gate(self, both: Sequence[Array], activation: int, *, wide: bool) -> tuple[Array, Rounded]:
        gate, up = halves(both)
        h, out = self._new(gate.shape, gate.dtype), self._blank(gate.shape)
        variant = plans.gate_forward(type_name(h.dtype), activation, h.cols)
        arrays = (gate, up, h if wide else None, *out[:2])
        self._steps.launch(variant, h.rows, arrays, gate.strides[0], h.cols)
        return h, out

    def gate_backward(
        self,
        dh: Array,
        both: Sequence[Array],
        activation: int,
        *,
        wide: bool,
        again: bool,
        h_scales: Any,
    ) -> tuple[list[Array], list[Rounded], Any, Any]:
        grads = [self._new(z.shape, z.dtype) for z in both]
        values = [self._new(z.shape, torch.uint8) for z in both]
        scales = self._new((dh.rows,), torch.float32)
        h = self._new(dh.shape, dh.dtype) if again else None
        narrow = h_scales and Rounded(self._new(dh.shape, torch.uint8), h_scales)
        arrays = (
            dh, *halves(both), *(halves(grads) if wide else (None, None)), *halves(values), scales,
            h, *(narrow or (None, None))[:2],
        )  # fmt: skip
        variant = plans.gate_backward(type_name(dh.dtype), activation, dh.cols)
        self._steps.launch(variant, dh.rows, arrays, both[0].strides[0], dh.cols)
        return grads, [Rounded(each, scales) for each in values], h, narrow
