"""The launches of the experts. Each pair of a token and an expert gets a row, sorted by expert."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from apex._core import compat
from apex._core.declare import Needs, Tensors
from apex._core.errors import KernelUnavailable
from apex._core.gpu import Gpu, Kernel, get_gpu
from apex._core.tensors import addressable, ceil_div, type_name
from apex._dense.experts import plans, products
from apex._dense.experts.products import Layer


@functools.lru_cache(maxsize=None)
def _load(gpu: Gpu, plan: Any, *problem: Any) -> Kernel:
    return gpu.load(plan(*problem))


def _addressable(tensors: Tensors) -> list[Any]:
    return [None if tensor is None else addressable(tensor) for tensor in tensors]


class _Launch:
    """What both directions share."""

    def __init__(self, options: Any, inputs: Tensors, backward: bool) -> None:
        x, indices, shares, _, down, bias, *adapters = inputs
        self.transposed, self.experts, self.width = options.transposed, len(down), x.shape[-1]
        self.mid = down.shape[1 if self.transposed else 2]
        self.pairs, self.choices, self.shape = shares.numel(), shares.shape[-1], x.shape
        if not (self.pairs and down.numel()):
            raise KernelUnavailable("a tensor is empty", expected=True)
        if self.pairs > plans.MAX_PAIRS:
            cause = f"{self.pairs} pairs of a token and an expert are too many"
            raise KernelUnavailable(cause, f"Kernels take up to {plans.MAX_PAIRS}.")
        self.gpu, dtype = get_gpu(x.get_device()), type_name(x.dtype)
        self.index = "i64" if indices.dtype is torch.int64 else "i32"
        self._spread = _load(self.gpu, plans.move, "spread", dtype, self.width)
        self._collect = _load(self.gpu, plans.move, "collect", dtype, self.width)
        limit = math.inf if options.limit is None else options.limit
        self._numbers = limit, options.alpha, options.up_offset
        self._gate = _load(
            self.gpu, plans.gate, backward, dtype, type_name(shares.dtype), self.mid,
            options.activation, options.interleaved, self._numbers != (math.inf, 1, 0),
            None if bias is None else self.index, options.gated,
        )  # fmt: skip
        self._gate_blocks = ceil_div(self.pairs, plans.PAIRS_PER_BLOCK)
        self._blocks = ceil_div(x.numel(), plans.THREADS * plans.vector(dtype, self.width))
        self._sizes = x.numel(), self.width, self.choices
        self.Products: Any = products.OneByOne
        stacks = [stack for stack in (down, *adapters) if stack is not None]
        if all(compat.has_grouped_mm(stack, self.gpu.arch) for stack in stacks):
            # On compute capability 10, PyTorch may leave the result of an empty sum unwritten.
            clear = _load(self.gpu, plans.clear) if backward and self.gpu.arch >= 100 else None
            self.Products = functools.partial(products.Grouped, clear=clear)

    def layers(self, ends: Tensor, gate_up: Tensor, down: Tensor, *adapters: Any) -> list[Layer]:
        way = self.Products(ends)
        return [
            Layer(way, gate_up, self.transposed, *adapters[:2]),
            Layer(way, down, self.transposed, *adapters[2:]),
        ]

    def gate(self, bias: Tensor | None, indices: Tensor, *tensors: Tensor) -> None:
        self._gate.launch(
            self._gate_blocks, *map(Tensor.data_ptr, tensors),
            0 if bias is None else bias.data_ptr(), indices.data_ptr(), self.pairs, self.mid,
            *self._numbers,
        )  # fmt: skip

    def spread(self, tokens: Tensor, places: Tensor) -> Tensor:
        tokens, rows = addressable(tokens), tokens.new_empty(self.pairs, self.width)
        pointers = tokens.data_ptr(), rows.data_ptr(), places.data_ptr()
        self._spread.launch(self._blocks, *pointers, *self._sizes)
        return rows

    def collect(self, rows: Tensor, places: Tensor) -> Tensor:
        tokens = rows.new_empty(self.shape)
        pointers = rows.data_ptr(), tokens.data_ptr(), places.data_ptr()
        self._collect.launch(self._blocks, *pointers, *self._sizes)
        return tokens


class Forward(_Launch):
    def __init__(self, options: Any, needs: Needs, *inputs: Any) -> None:
        super().__init__(options, inputs, backward=False)
        self.route = _load(self.gpu, plans.route, self.index)
        self.keeps = any(needs)

    def run(self, *inputs: Any) -> Tensors:
        x, indices, shares, gate_up, down, bias, *adapters = _addressable(inputs)
        places = x.new_empty(self.pairs, dtype=torch.int32)
        ends = places.new_empty(self.experts)
        pointers = indices.data_ptr(), places.data_ptr(), ends.data_ptr()
        self.route.launch(self.experts, *pointers, self.pairs)
        first, second = self.layers(ends, gate_up, down, *adapters)
        both = first.forward(self.spread(x, places))
        h = x.new_empty(self.pairs, self.mid)
        self.gate(bias, indices, both, shares, places, h)
        extras = (both, places, ends) if self.keeps else (None, None, None)
        del both
        return (self.collect(second.forward(h), places), *extras)


class Backward(_Launch):
    def __init__(self, options: Any, needs: Needs, dy: Tensor, *saved: Any) -> None:
        super().__init__(options, saved[: len(needs)], backward=True)
        self.x_need, _, self.shares_need, gate_up_need, down_need, self.bias_need = needs[:6]
        self.first_needs, self.second_needs = (gate_up_need, *needs[6:8]), (down_need, *needs[8:])

    def run(self, dy: Tensor, x: Tensor, *saved: Any) -> Tensors:
        indices, shares, gate_up, down, bias, *adapters, both, places, ends = _addressable(saved)
        first, second = self.layers(ends, gate_up, down, *adapters)
        grads = self.spread(dy, places)
        h = second.input_gradient(grads)  # It is the gradient of h until the gate has run.
        dboth, dshares = torch.empty_like(both), torch.empty_like(shares)
        self.gate(bias, indices, h, both, shares, places, dboth, dshares)
        ddown, *dsecond = second.gradients(grads, h, self.second_needs)
        del grads, h
        dx = self.collect(first.input_gradient(dboth), places) if self.x_need else None
        rows = self.spread(x, places) if any(self.first_needs) else None
        dgate_up, *dfirst = first.gradients(dboth, rows, self.first_needs)
        dbias = first.bias_gradient(dboth) if self.bias_need else None
        dshares_due = dshares if self.shares_need else None
        return dx, None, dshares_due, dgate_up, ddown, dbias, *dfirst, *dsecond
