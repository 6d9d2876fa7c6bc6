"""The launches of the joint."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.draws import threshold
from apex._core.gpu import get_gpu
from apex._core.tensors import addressable, ceil_div, pointer, type_name
from apex._transducer.cells import as_int64
from apex._transducer.joint import plans
from apex._transducer.joint.reference import Options, shape_of


class Forward:
    def __init__(self, options: Options, needs: Any, f: Tensor, g: Tensor, *rest: Any) -> None:
        batch, frames, width = f.shape
        vec = plans.vector_length(width)
        plan = plans.forward(type_name(f.dtype), vec, options.relu, options.dropout > 0)
        self.kernel = get_gpu(f.get_device()).load(plan.variant)
        self.check = get_gpu(f.get_device()).load(plans.CHECK)
        self.blocks = plan.blocks(batch, frames, width)
        self.shape = shape_of(options, f, g, rest[2])
        self.mask_shape = (*self.shape[:-1], width // vec) if options.masks and any(needs) else None
        sizes = (options.rows, batch, frames, g.shape[1], width // vec)
        self.scalars = (*sizes, threshold(options.dropout), options.scale)

    def run(self, f: Tensor, g: Tensor, *integers: Any) -> tuple[Tensor, Tensor | None]:
        f, g, integers = addressable(f), addressable(g), as_int64(*integers)
        blocks = ceil_div(f.shape[0], plans.CHECK.threads)
        self.check.launch(blocks, *map(pointer, integers[:3]), *self.scalars[:4])
        h = f.new_empty(self.shape)
        kept = None if self.mask_shape is None else f.new_empty(self.mask_shape, dtype=torch.uint8)
        self.kernel.launch(self.blocks, *map(pointer, (f, g, *integers, h, kept)), *self.scalars)
        return h, kept


class Backward:
    def __init__(self, options: Options, needs: Any, dh: Tensor, *saved: Any) -> None:
        batch, frames, steps, width = len(saved[0]), options.frames, options.steps, dh.shape[-1]
        gpu, dtype, vec = get_gpu(dh.get_device()), type_name(dh.dtype), plans.vector_length(width)
        self.plan = plans.backward(dtype, vec, masked=saved[-1] is not None)
        self.kernel = gpu.load(self.plan.variant)
        self.add_parts = gpu.load(plans.add_parts(dtype, vec))
        self.sizes = (options.rows, batch, frames, steps, width // vec)
        self.needs, self.scale = needs, options.scale

    def run(self, dh: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
        dh, lengths = addressable(dh), as_int64(*saved[:3])
        kept = None if saved[3] is None else saved[3].contiguous()
        plan, (_, batch, frames, steps, _), width = self.plan, self.sizes, dh.shape[-1]
        df, dg = dh.new_empty(batch, frames, width), dh.new_empty(batch, steps, width)
        parts = dh.new_empty(batch, plan.tiles(frames), steps, width, dtype=torch.float32)
        self.kernel.launch(
            plan.blocks(batch, frames, width), *map(pointer, (dh, kept, *lengths, df, parts)),
            *self.sizes, self.scale,
        )  # fmt: skip
        self.add_parts.launch(
            batch * steps, *map(pointer, (parts, *lengths, dg)),
            *self.sizes, plan.frames, self.scale,
        )  # fmt: skip
        return df if self.needs[0] else None, dg if self.needs[1] else None, None, None, None, None
