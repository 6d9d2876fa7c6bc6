"""Launchers of the elementwise kernels. Arguments have been validated; any strides are taken.

`reference.py` states what each computes. `overwrite` lets one reuse its first argument's memory.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from apex._core.gpu import Kernel, get_gpu
from apex._core.tensors import addressable, pointer, type_name, widest_vector
from apex._core.variant import Variant
from apex._dense import plans
from apex._dense.settings import NONE


@functools.lru_cache(maxsize=None)
def load(make: Callable[[str], Variant], device: int, dtype: torch.dtype) -> Kernel:
    return get_gpu(device).load(make(type_name(dtype)))


@functools.lru_cache(maxsize=4096)
def tile(
    make: Callable[..., plans.Plan],
    device: int,
    dtype: torch.dtype,
    rows: int,
    cols: int,
    multiple: int,
    *options: Any,
) -> tuple[Kernel, int, tuple[int, ...]]:
    """The kernel, its blocks, and its last arguments. Vectors must divide `multiple`."""
    name, gpu = type_name(dtype), get_gpu(device)
    vec = widest_vector(4 if dtype is torch.float32 else 8, multiple)
    variant, tiling = make(name, vec, *options)
    strips, groups, shift = tiling.grid(rows, cols, vec, gpu.sm_count)
    return gpu.load(variant), strips * groups, (rows, cols, strips, groups, shift)


def activation_forward(z: Tensor, bias: Tensor | None, activation: int, overwrite: bool) -> Tensor:
    rows, cols = z.shape
    kernel, blocks, grid = tile(
        plans.activation_forward, z.get_device(), z.dtype, rows, cols, cols, activation
    )
    z, bias = addressable(z), None if bias is None else addressable(bias)
    a = z if overwrite else torch.empty_like(z)
    kernel.launch(blocks, z.data_ptr(), pointer(bias), a.data_ptr(), *grid)
    return a


def activation_backward(
    da: Tensor,
    saved: Tensor | None,
    bias: Tensor | None,
    activation: int,
    bias_type: torch.dtype | None,
    recompute: bool,
    overwrite: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    rows, cols = da.shape
    device = da.get_device()
    kernel, blocks, grid = tile(
        plans.activation_backward, device, da.dtype, rows, cols, cols, activation
    )
    da = addressable(da)
    saved = None if saved is None else addressable(saved)
    bias = None if bias is None else addressable(bias)
    dz = da if overwrite or activation == NONE else torch.empty_like(da)
    a = torch.empty_like(da) if recompute else None
    partials = dbias = None
    groups = grid[3]
    if bias_type is not None:
        finish = load(plans.bias_gradient, device, bias_type)
        partials = da.new_empty(groups * cols, dtype=torch.float32)
        dbias = da.new_empty(cols, dtype=bias_type)
    kernel.launch(
        blocks, da.data_ptr(), pointer(saved), pointer(bias), dz.data_ptr(), pointer(a),
        pointer(partials), *grid,
    )  # fmt: skip
    if dbias is not None:
        blocks = -(-cols // plans.GRADIENT_COLUMNS)
        finish.launch(blocks, pointer(partials), dbias.data_ptr(), groups, cols)
    return dz, dbias, a


def _by_rows(matrix: Tensor) -> Tensor:
    """Rows may lie apart, as the halves of a packed gate and up do."""
    if matrix.stride(1) == 1 and not matrix.data_ptr() & 15:
        return matrix
    return addressable(matrix)


def gate_forward(gate: Tensor, up: Tensor, overwrite: bool) -> Tensor:
    rows, cols = gate.shape
    gate, up = _by_rows(gate), _by_rows(up)
    gate_stride, up_stride = gate.stride(0), up.stride(0)
    multiple = (cols | gate_stride | up_stride) & 7
    kernel, blocks, grid = tile(
        plans.gate_forward, gate.get_device(), gate.dtype, rows, cols, multiple
    )
    h = gate if overwrite and gate_stride == cols else gate.new_empty(rows, cols)
    kernel.launch(
        blocks, gate.data_ptr(), up.data_ptr(), h.data_ptr(), gate_stride, up_stride, *grid
    )
    return h


def gate_backward(
    dh: Tensor, gate: Tensor, up: Tensor, recompute: bool, overwrite: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows, cols = dh.shape
    dh, gate, up = addressable(dh), _by_rows(gate), _by_rows(up)
    gate_stride, up_stride = gate.stride(0), up.stride(0)
    multiple = (cols | gate_stride | up_stride) & 7
    kernel, blocks, grid = tile(
        plans.gate_backward, dh.get_device(), dh.dtype, rows, cols, multiple
    )
    dgate, dup = dh if overwrite else torch.empty_like(dh), torch.empty_like(dh)
    h = torch.empty_like(dh) if recompute else None
    kernel.launch(
        blocks, dh.data_ptr(), gate.data_ptr(), up.data_ptr(), dgate.data_ptr(), dup.data_ptr(),
        pointer(h), gate_stride, up_stride, *grid,
    )  # fmt: skip
    return dgate, dup, h


@functools.lru_cache(maxsize=1024)
def cast_grid(*sizes: int) -> tuple[int, tuple[int, ...]]:
    """The blocks, then every slot's size and first block."""
    padded = (*sizes, *[0] * (plans.CAST_SLOTS - len(sizes)))
    starts = [0]
    for size in padded:
        starts.append(starts[-1] - -size // plans.CAST_BLOCK)
    return starts.pop(), (*padded, *starts)


def cast_parameters(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    dtype, slots = x.dtype, plans.CAST_SLOTS
    kernel = load(plans.cast_parameters, x.get_device(), dtype)
    sources = list(map(addressable, parameters))
    targets = [torch.empty_like(source, dtype=dtype) for source in sources]
    for start in range(0, len(sources), slots):
        some = sources[start : start + slots]
        unused = [0] * (slots - len(some))
        blocks, table = cast_grid(*map(Tensor.numel, some))
        kernel.launch(
            blocks, *map(Tensor.data_ptr, some), *unused,
            *map(Tensor.data_ptr, targets[start : start + slots]), *unused, *table,
        )  # fmt: skip
    return targets
