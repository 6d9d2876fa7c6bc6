"""Training calls of FusedDense and the GELU pair, planned once and then run on bare addresses.

A model of GPT-2's size waits for the host, and these blocks are half of its calls. So for each set
of shapes and dtypes, the checks, the rule, the kernels and the library's algorithms are settled on
first use. The steps are those of `chain.py`, which serves every call that does not fit here.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._core import compat, modes
from apex._core.errors import KernelUnavailable
from apex._core.gpu import Kernel
from apex._core.tensors import addressable
from apex._dense import autograd, checks, cublaslt, launch, passes, plans, rule
from apex._dense.cublaslt import AUX, BIAS, DGELU, GELU, PLAIN
from apex._dense.settings import GELU_TANH, NONE, Settings

_MOST_PLANS = 1024
_ALIGNMENT = 256
_FORM = attrgetter("shape", "dtype", "device")


def _forms(*tensors: Tensor | None) -> list[Any]:
    return [_FORM(tensor) for tensor in tensors if tensor is not None]


class _Buffer:
    """Lays several arrays out in one allocation."""

    size = 0

    def add(self, size: int) -> int:
        start = self.size
        self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        return start


class _Sums(NamedTuple):
    """`bias_activation_backward` over a layer's output, and the kernel that finishes its sums."""

    kernel: Kernel
    blocks: int
    grid: tuple[int, ...]
    finish: Kernel | None
    partials: int  # The place in backward's scratch.

    def run(self, da: int, z: int, scratch: int, dbias: Tensor | None) -> None:
        kernel, blocks, grid, finish, partials = self
        partials = 0 if dbias is None else scratch + partials
        kernel.launch(blocks, da, z, 0, da, 0, partials, *grid)
        if finish is not None and dbias is not None:
            cols = grid[1]
            blocks = -(-cols // plans.GRADIENT_COLUMNS)
            finish.launch(blocks, partials, dbias.data_ptr(), grid[3], cols)


class _Layer(NamedTuple):
    forward: cublaslt.Plan
    input_gradient: cublaslt.Plan
    weight_gradient: cublaslt.Plan
    sums: _Sums | None


class Block:
    """One plan. Forward's one buffer, which backward gets, holds the cast parameters, z and h."""

    def __init__(self, x: Tensor, settings: Settings, parameters: tuple[Any, ...]) -> None:
        self.settings, self.pair = settings, len(parameters) == 4
        self.forms = _forms(x, *parameters)
        self.wanted = passes.gradient_types(x, parameters, (x.requires_grad, *[True] * 4))
        self.shape = (*x.shape[:-1], parameters[-2].shape[0])
        self._device, self._dtype, self._rows = x.get_device(), x.dtype, x.shape[:-1].numel()
        kept, scratch = _Buffer(), _Buffer()

        # For each parameter that is cast: its index, and its place in the buffer.
        wide = [i for i, p in enumerate(parameters) if p is not None and p.dtype is not x.dtype]
        self.casts = [(index, kept.add(2 * parameters[index].numel())) for index in wide]
        if wide:
            self.cast = launch.load(plans.cast_parameters, self._device, x.dtype)
            self.cast_grid = launch.cast_grid(*(parameters[index].numel() for index in wide))
            self.unused = (0,) * (plans.CAST_SLOTS - len(wide))

        self.slope_in_product = False
        if self.pair:
            size = 2 * self._rows * parameters[0].shape[0]
            self.z, self.h, self.dz = kept.add(size), kept.add(size), scratch.add(size)
            # The rule looks at the weight as the product gets it.
            weight = x.new_empty(parameters[2].shape[0], 0)
            self.slope_in_product = rule.gelu_gradient_epilogue(weight)
            slope = NONE if self.slope_in_product else GELU_TANH
            self.first = self._layer(
                parameters[0], parameters[1], GELU | AUX, PLAIN, slope, scratch
            )
        backward = DGELU if self.slope_in_product else PLAIN
        self.last = self._layer(parameters[-2], parameters[-1], 0, backward, NONE, scratch)

        layers = (self.first, self.last) if self.pair else (self.last,)
        self.forward_workspace = max(layer.forward.workspace_bytes for layer in layers)
        self.workspace = scratch.add(max(p.workspace_bytes for one in layers for p in one[1:3]))
        self.kept_elements, self.scratch_elements = kept.size // 2, scratch.size // 2

    def _layer(
        self,
        weight: Tensor,
        bias: Tensor | None,
        forward: int,
        backward: int,
        slope: int,
        scratch: _Buffer,
    ) -> _Layer:
        device, dtype, rows = self._device, self._dtype, self._rows
        cols, depth = weight.shape

        def product(out: torch.dtype, epilogue: int, m: int, n: int, *rest: Any) -> cublaslt.Plan:
            found = cublaslt.plan(device, dtype, out, False, epilogue, m, n, *rest, (n, 1), 16)
            if found is None:
                raise cublaslt.Declined
            return found

        forward = (forward if bias is None else forward | BIAS) or PLAIN
        products = (
            product(dtype, forward, rows, cols, depth, (depth, 1), (1, depth)),
            product(dtype, backward, rows, depth, cols, (cols, 1), (depth, 1)),
            product(weight.dtype, PLAIN, cols, depth, rows, (1, cols), (depth, 1)),
        )
        if bias is None and slope == NONE:
            return _Layer(*products, None)
        kernel, blocks, grid = launch.tile(
            plans.activation_backward, device, dtype, rows, cols, cols, slope
        )
        finish = None if bias is None else launch.load(plans.bias_gradient, device, bias.dtype)
        partials = scratch.add(4 * grid[3] * cols)
        return _Layer(*products, _Sums(kernel, blocks, grid, finish, partials))

    def forward(self, x: Tensor, at: list[int]) -> tuple[Tensor, Tensor | None]:
        """`at` has the address of each parameter, or 0, and then that of x."""
        kept = x.new_empty(self.kept_elements) if self.kept_elements else None
        base = 0 if kept is None else kept.data_ptr()
        if self.casts:
            sources, targets = [], []
            for index, start in self.casts:
                sources.append(at[index])
                at[index] = base + start
                targets.append(base + start)
            blocks, table = self.cast_grid
            self.cast.launch(blocks, *sources, *self.unused, *targets, *self.unused, *table)
        size = self.forward_workspace
        scratch = x.new_empty(size, dtype=torch.uint8) if size else None
        workspace = 0 if scratch is None else scratch.data_ptr()
        y, a = x.new_empty(self.shape), at[-1]
        if self.pair:
            self.first.forward.run(a, at[0], base + self.h, workspace, at[1], base + self.z)
            a = base + self.h
        self.last.forward.run(a, at[-3], y.data_ptr(), workspace, at[-2])
        return y, kept

    def backward(
        self, dy: Tensor, x: Tensor, kept: Tensor | None, parameters: list[Any]
    ) -> list[Any]:
        # Hooks on saved tensors may hand back copies that lie otherwise.
        dy, x, base = addressable(dy), addressable(x), 0
        if kept is not None:
            kept = addressable(kept)
            base = kept.data_ptr()
        parameters = [None if tensor is None else addressable(tensor) for tensor in parameters]
        at = [0 if tensor is None else tensor.data_ptr() for tensor in parameters]
        for index, start in self.casts:
            at[index] = base + start
        grads: list[Any] = [None if p is None else torch.empty_like(p) for p in parameters]
        buffer = x.new_empty(self.scratch_elements) if self.scratch_elements else None
        scratch = 0 if buffer is None else buffer.data_ptr()
        workspace, dz, layer = scratch + self.workspace, dy.data_ptr(), self.last

        z = 0  # Set while the first layer's kernel still has to apply GELU's gradient.
        if self.pair:
            layer.weight_gradient.run(dz, base + self.h, grads[2].data_ptr(), workspace)
            if layer.sums is not None:
                layer.sums.run(dz, 0, scratch, grads[3])
            aux, z = (base + self.z, 0) if self.slope_in_product else (0, base + self.z)
            layer.input_gradient.run(dz, at[2], scratch + self.dz, workspace, 0, aux)
            dz, layer = scratch + self.dz, self.first
        if z and layer.sums is not None:
            layer.sums.run(dz, z, scratch, grads[1])
        layer.weight_gradient.run(dz, x.data_ptr(), grads[0].data_ptr(), workspace)
        if not z and layer.sums is not None:
            layer.sums.run(dz, 0, scratch, grads[1])
        dx = None
        if self.wanted[0] is not None:
            dx = torch.empty_like(x)
            layer.input_gradient.run(dz, at[0], dx.data_ptr(), workspace)
        return [dx, *grads]


class PreparedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Block, list[int]], x: Tensor, *parameters: Any) -> Tensor:
        ctx.block, at = call
        y, kept = call[0].forward(x, at)
        ctx.save_for_backward(x, kept, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, kept, *parameters = ctx.saved_tensors
        block = ctx.block
        ordinary = not (torch.is_grad_enabled() or compat.in_function_transform())
        # `module.to()` and assignments to `.data` change a saved tensor, unseen by autograd.
        if ordinary and _forms(x, *parameters) == block.forms:
            try:
                return (None, *block.backward(dy, x, kept, parameters))
            except cublaslt.Declined:
                pass
        return (None, *autograd.from_inputs(dy, x, parameters, block.settings, block.wanted))


_apply = compat.bare_apply(PreparedFunction)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# None for calls that `chain.py` serves.
blocks: dict[tuple[Any, ...], Block | None] = {}


def _plan(x: Tensor, settings: Settings, parameters: tuple[Any, ...]) -> Block | None:
    present = [parameter for parameter in parameters if parameter is not None]
    if rule.is_forced() or x.element_size() != 2 or not rule.activation_epilogue(x, GELU_TANH):
        return None
    if any(p.dtype not in (x.dtype, torch.float32) or p.shape[0] % 8 for p in present):
        return None
    try:
        return Block(x, settings, parameters)
    except KernelUnavailable:  # The general path meets it again, and reports it if that is due.
        return None


def run(x: Tensor, settings: Settings, parameters: tuple[Any, ...], casting: bool) -> Tensor | None:
    """Apply the block to an `x` in the products' dtype, or return None if no plan serves it."""
    if type(x) not in _PLAIN_TYPES or not modes.on_nvidia_gpu(x) or not x.is_contiguous():
        return None
    facts = [x.shape, x.dtype, x.get_device(), x.requires_grad, casting]
    at, bits = [], x.data_ptr()
    for tensor in parameters:
        if tensor is None:
            facts.append(None)
            at.append(0)
        elif type(tensor) in _PLAIN_TYPES and tensor.requires_grad and tensor.is_contiguous():
            facts += (tensor.shape, tensor.dtype, tensor.device)
            at.append(tensor.data_ptr())
            bits |= at[-1]
        else:
            return None
    if bits & 15:
        return None
    key = tuple(facts)
    try:
        block = blocks[key]
    except KeyError:
        checks.check_block(x, parameters, settings, casting)
        if len(blocks) >= _MOST_PLANS:
            blocks.clear()
        block = blocks[key] = _plan(x, settings, parameters)
    if block is None:
        return None
    at.append(x.data_ptr())
    try:
        y: Tensor = _apply((block, at), x, *parameters)
    except cublaslt.Declined:
        blocks[key] = None
        return None
    return y
