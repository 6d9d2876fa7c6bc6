"""Forward prepares the chunks and scans them. Backward does both again, and adds a third kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.errors import KernelUnavailable
from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, pointer, type_name
from apex._linear_attention.delta import plans


def _in_place(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """`x`, or a copy unless its heads are aligned vectors, and its `Strides`."""
    strides = x.stride()
    if strides[-1] != 1 or (strides[0] | strides[-2] | strides[-3]) & 7 or x.data_ptr() & 15:
        x = x.clone(memory_format=torch.contiguous_format)
        strides = x.stride()
    return x, (strides[0], strides[-3], strides[-2])


def _state(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()


class _Launch:
    def __init__(
        self,
        options: Any,
        needs: Any,
        q: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        bounds: Tensor | None,
    ) -> None:
        self.gpu = gpu = get_gpu(q.get_device())
        (tokens, key_heads, width), (heads, value_width) = q.shape[-3:], v.shape[-2:]
        is_served = q.element_size() == 2 and plans.serves(width, value_width, heads // key_heads)
        if gpu.arch < plans.OLDEST_ARCH or not is_served:
            raise KernelUnavailable(
                "the kernels take 16-bit heads that are 64 or 128 wide, from Ampere on",
                expected=True,
            )
        types = type_name(q.dtype), type_name(g.dtype), type_name(beta.dtype)
        self.plan = plan = plans.plan(
            *types, width, value_width, heads // key_heads, gpu.max_shared_bytes
        )
        later = (plan.states, plan.gradients) if any(needs) else ()
        self.prepare = gpu.load_all((plan.prepare, plan.outputs, *later))[0]
        if bounds is None:
            sequences = q.shape[0] if q.dim() == 4 else 1
            slots = sequences * ceil_div(tokens, plans.CHUNK)
        else:
            sequences = bounds.shape[0] - 1
            slots = tokens // plans.CHUNK + sequences + 1
        self.items = slots * key_heads
        self.scans = sequences * heads
        self.of_keys = (sequences, tokens, key_heads, options.scale)
        self.of_values = (sequences, tokens, heads, options.scale)
        self.eps = options.eps if options.normalize else 0.0
        self.state_shape = (sequences, heads, width, value_width)
        self.mixing_at = self.items * plan.keys_bytes
        self.strips_at = self.mixing_at + self.items * plan.mixing_bytes

    def prepared(
        self, size: int, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, bounds: int, o: int
    ) -> Tensor:
        """`size` bytes, which begin with all chunks' keys and mixing."""
        (q, q_strides), (k, k_strides) = _in_place(q), _in_place(k)
        g, beta, work = g.contiguous(), beta.contiguous(), q.new_empty(size // 2)
        keys = work.data_ptr()
        self.prepare.launch(
            self.items, q.data_ptr(), k.data_ptr(), g.data_ptr(), beta.data_ptr(), bounds,
            keys, keys + self.mixing_at, o, *q_strides, *k_strides, *self.of_keys, self.eps,
        )  # fmt: skip
        return work


class Forward(_Launch):
    def __init__(self, options: Any, needs: Any, *inputs: Any) -> None:
        q, _, v, g, beta, _, bounds = inputs
        super().__init__(options, needs, q, v, g, beta, bounds)
        self.outputs, self.return_state = self.gpu.load(self.plan.outputs), options.return_state
        self.blocks, self.cols = plans.scan_grid(self.scans, v.shape[-1], self.gpu.sm_count)

    def run(self, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        q, k, v, g, beta, initial, bounds = inputs
        bounds, initial = None if bounds is None else bounds.contiguous(), _state(initial)
        (v, v_strides), o = _in_place(v), v.new_empty(v.shape)
        final = v.new_empty(self.state_shape, dtype=torch.float32) if self.return_state else None
        work = self.prepared(self.strips_at, q, k, g, beta, pointer(bounds), o.data_ptr())
        keys = work.data_ptr()
        self.outputs.launch(
            self.blocks, keys, keys + self.mixing_at, v.data_ptr(), pointer(initial),
            pointer(bounds), o.data_ptr(), pointer(final), *v_strides, *self.of_values, self.cols,
        )  # fmt: skip
        return o, final


class Backward(_Launch):
    def __init__(self, options: Any, needs: Any, *tensors: Any) -> None:
        q, _, v, g, beta, _, bounds = tensors[2:]
        super().__init__(options, needs, q, v, g, beta, bounds)
        self.states, self.gradients = map(self.gpu.load, (self.plan.states, self.plan.gradients))
        self.needs, self.size = needs, self.strips_at + self.items * self.plan.strips_bytes
        self.blocks, self.cols = plans.scan_grid(2 * self.scans, v.shape[-1], self.gpu.sm_count)

    def run(self, *tensors: Any) -> list[Tensor | None]:
        d_o, d_final, q, k, v, g, beta, initial, bounds = tensors
        bounds = None if bounds is None else bounds.contiguous()
        work = self.prepared(self.size, q, k, g, beta, pointer(bounds), 0)
        keys = work.data_ptr()
        mixing, strips = keys + self.mixing_at, keys + self.strips_at
        d_o, d_o_strides = _in_place(v.new_zeros(v.shape) if d_o is None else d_o)
        (v, v_strides), initial, d_final = _in_place(v), _state(initial), _state(d_final)
        d_initial = v.new_empty(self.state_shape, dtype=torch.float32) if self.needs[5] else None
        self.states.launch(
            self.blocks, keys, mixing, v.data_ptr(), d_o.data_ptr(), pointer(initial),
            pointer(d_final), pointer(bounds), strips, pointer(d_initial), *v_strides,
            *d_o_strides, *self.of_values, self.cols,
        )  # fmt: skip
        found = [x.new_empty(x.shape) for x in (q, k, v, g, beta)]
        self.gradients.launch(
            self.items, keys, mixing, strips, d_o.data_ptr(), pointer(bounds),
            *[x.data_ptr() for x in found], *d_o_strides, *self.of_keys, self.eps > 0,
        )  # fmt: skip
        d_initial = None if d_initial is None else d_initial.to(self.needs[5])
        return [*[x if need else None for x, need in zip(found, self.needs)], d_initial, None]
