"""The launches of the experts. Each pair of a token and an expert gets a row, sorted by expert."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from apex._core import compat
from apex._core.declare import Needs, Tensors
from apex._core.errors import KernelUnavailable
from apex._core.gpu import Gpu, Kernel, get_gpu
from apex._core.tensors import addressable, ceil_div, type_name
from apex._dense.experts import plans, products


@functools.lru_cache(maxsize=None)
def _load(gpu: Gpu, plan: Any, *problem: Any) -> Kernel:
    return gpu.load(plan(*problem))


class _Launch:
    """What both directions share."""

    def __init__(
        self, options: Any, x: Tensor, shares: Tensor, down: Tensor, backward: bool
    ) -> None:
        self.experts, self.width, self.mid = down.shape
        self.pairs, self.choices, self.shape = shares.numel(), shares.shape[-1], x.shape
        if not (self.pairs and down.numel()):
            raise KernelUnavailable("a tensor is empty", expected=True)
        if self.pairs > plans.MAX_PAIRS:
            cause = f"{self.pairs} pairs of a token and an expert are too many"
            raise KernelUnavailable(cause, f"Kernels take up to {plans.MAX_PAIRS}.")
        self.gpu, dtype = get_gpu(x.get_device()), type_name(x.dtype)
        self._spread = _load(self.gpu, plans.move, "spread", dtype, self.width)
        self._collect = _load(self.gpu, plans.move, "collect", dtype, self.width)
        problem = backward, dtype, type_name(shares.dtype), self.mid, options.activation
        self.gate = _load(self.gpu, plans.gate, *problem)
        self.gate_blocks = ceil_div(self.pairs, plans.PAIRS_PER_BLOCK)
        self._blocks = ceil_div(x.numel(), plans.THREADS * plans.vector(dtype, self.width))
        self._sizes = x.numel(), self.width, self.choices
        self.Products: Any = products.OneByOne
        if compat.has_grouped_mm(down, self.gpu.arch):
            # On compute capability 10, PyTorch may leave the result of an empty sum unwritten.
            clear = _load(self.gpu, plans.clear) if backward and self.gpu.arch >= 100 else None
            self.Products = functools.partial(products.Grouped, clear=clear)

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
    def __init__(self, options: Any, needs: Needs, *inputs: Tensor) -> None:
        x, indices, shares, _, down = inputs
        super().__init__(options, x, shares, down, backward=False)
        self.route = _load(self.gpu, plans.route, "i64" if indices.dtype is torch.int64 else "i32")
        self.keeps = any(needs)

    def run(self, *inputs: Tensor) -> Tensors:
        x, indices, shares, gate_up, down = map(addressable, inputs)
        places = x.new_empty(self.pairs, dtype=torch.int32)
        ends = places.new_empty(self.experts)
        pointers = indices.data_ptr(), places.data_ptr(), ends.data_ptr()
        self.route.launch(self.experts, *pointers, self.pairs)
        products = self.Products(ends)
        both = products.apply(self.spread(x, places), gate_up.mT)
        h = x.new_empty(self.pairs, self.mid)
        self.gate.launch(
            self.gate_blocks, both.data_ptr(), shares.data_ptr(), places.data_ptr(), h.data_ptr(),
            self.pairs, self.mid,
        )  # fmt: skip
        extras = (both, places, ends) if self.keeps else (None, None, None)
        del both
        return (self.collect(products.apply(h, down.mT), places), *extras)


class Backward(_Launch):
    def __init__(self, options: Any, needs: Needs, dy: Tensor, *saved: Tensor) -> None:
        super().__init__(options, saved[0], saved[2], saved[4], backward=True)
        self.needs = needs

    def run(self, dy: Tensor, x: Tensor, indices: Tensor, *saved: Tensor) -> Tensors:
        shares, gate_up, down, both, places, ends = map(addressable, saved)
        x_need, _, shares_need, gate_up_need, down_need = self.needs
        products, grads = self.Products(ends), self.spread(dy, places)
        h = products.apply(grads, down)  # It is the gradient of h until the gate has run.
        dboth, dshares = torch.empty_like(both), torch.empty_like(shares)
        self.gate.launch(
            self.gate_blocks, h.data_ptr(), both.data_ptr(), shares.data_ptr(), places.data_ptr(),
            dboth.data_ptr(), dshares.data_ptr(), self.pairs, self.mid,
        )  # fmt: skip
        ddown = products.weight_gradient(grads, h) if down_need else None
        del grads, h
        dx = self.collect(products.apply(dboth, gate_up), places) if x_need else None
        dgate_up = products.weight_gradient(dboth, self.spread(x, places)) if gate_up_need else None
        return dx, None, dshares if shares_need else None, dgate_up, ddown
