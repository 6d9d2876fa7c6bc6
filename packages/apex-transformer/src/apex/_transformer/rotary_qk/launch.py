"""The launches for rotating queries and keys. They take any strides."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex._core.compat.tensors import allocator
from apex._core.gpu import get_gpu
from apex._core.tensors import addressable, ceil_div, pointer, type_name
from apex._transformer.rotary_qk import plans
from apex._transformer.rows import require_indexable


def both_gradients(options: Any, dq: Any, dk: Any) -> tuple[Tensor, Any]:
    """Zeros stand in for the gradient of a result that was not used."""
    if dq is None:
        return _zeros(options, dk, options.q_heads), dk
    is_due = dk is None and options.k_heads is not None
    return dq, _zeros(options, dq, options.k_heads) if is_due else dk


def _zeros(options: Any, like: Tensor, heads: int) -> Tensor:
    shape = list(like.shape)
    shape[options.heads_dim] = heads
    return like.new_zeros(shape)


def gaps_of(options: Any, cos: Tensor) -> tuple[int, int, int]:
    """The number of pairs, and the distance between partners in the input and in the result."""
    half = cos.shape[-1] if options.per_pair else cos.shape[-1] // 2
    apart = max(1, half // options.sections)
    return (
        half,
        apart if options.pairs == "halves" else 1,
        1 if options.pairs == "adjacent" else apart,
    )


def _steps(x: Tensor) -> list[int]:
    """The stride of a dimension of size 1 is arbitrary."""
    return [step * (size > 1) for size, step in zip(x.shape[:-1], x.stride())]


class _Heads:
    """How the kernels reach tensors like `x`."""

    def __init__(self, x: Tensor, heads_dim: int, alignment: int) -> None:
        self.shape, steps = tuple(x.shape), _steps(x)
        self.heads, channels = x.shape[heads_dim], x.shape[3]
        token = self.heads * channels
        self.dense = (x.shape[3 - heads_dim] * token, channels, token)
        self.layout = (self.dense[0], self.dense[heads_dim], self.dense[3 - heads_dim], 1)
        self.direct = x.stride(3) == 1 and not any(step % alignment for step in steps)
        self.strides = steps[0], steps[heads_dim], steps[3 - heads_dim]
        self.alignment = alignment * x.element_size()

    def empty(self, like: Tensor) -> Tensor:
        return allocator(like)(self.shape, self.layout, like.dtype)

    def reach(self, x: Tensor) -> tuple[Tensor, Sequence[int]]:
        if self.direct and not x.data_ptr() % self.alignment:
            return x, self.strides
        return self.empty(x).copy_(x), self.dense


class _NoHeads:
    """Stands for keys that are not given."""

    heads = 0

    def empty(self, like: None) -> None:
        return None

    def reach(self, x: None) -> tuple[None, Sequence[int]]:
        return None, (0, 0, 0)


class _Tables:
    """How the kernels reach tables like these. They copy neither slices nor complex numbers."""

    def __init__(self, problem: plans.Problem, cos: Tensor, sin: Tensor) -> None:
        step, size = max(1, problem.step), cos.element_size()
        vector = problem.vector * step if problem.step else problem.alignment
        self.strides = [0, *_steps(cos)][-2:]
        self.direct = (
            cos.stride() == sin.stride()
            and cos.stride(-1) == step
            and not any(stride % vector or stride >> 32 for stride in self.strides)
        )
        self.step, self.misaligned = step, (min(16, vector * size) - 1) & ~((step - 1) * size)
        positions, row = cos.shape[-2], cos.shape[-1] * step
        require_indexable("entries of a sequence's table", positions * row)
        self.dense = positions * row * (cos.dim() == 3 and cos.shape[0] > 1), row

    def reach(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Sequence[int]]:
        if self.direct and not (cos.data_ptr() | sin.data_ptr()) & self.misaligned:
            return cos, sin, self.strides
        if self.step == 1:
            return addressable(cos), addressable(sin), self.dense
        both = torch.stack((cos, sin), -1).contiguous()
        return both[..., 0], both[..., 1], self.dense


class _Launch:
    transpose = False

    def __init__(self, choose: Callable[..., plans.GroupPlan], options: Any, *inputs: Any) -> None:
        q, k, cos, sin, weight, _ = inputs
        positions, channels = q.shape[3 - options.heads_dim], q.shape[3]
        half, before, after = gaps_of(options, cos)
        self.problem = plans.Problem(
            type_name(q.dtype),
            type_name(cos.dtype),
            None if weight is None else type_name(weight.dtype),
            channels,
            half,
            channels - 2 * half if options.last else 0,
            (after, before, after) if self.transpose else (before, after, after),
            (2 if cos.stride(-1) == 2 else 1) if options.per_pair else 0,
        )
        self.options, self.tables = options, _Tables(self.problem, cos, sin)
        self.q, self.k = self.heads(q), self.heads(k)
        tokens = q.shape[0] * positions
        require_indexable("heads of all tokens", tokens * max(self.q.heads, self.k.heads))
        plan, self.gpu = choose(self.problem), get_gpu(q.get_device())
        self.kernel = self.gpu.load(plan.variant)
        self.q_blocks, k_blocks = self.share(
            plan.blocks(tokens, self.q.heads), plan.blocks(tokens, self.k.heads)
        )
        self.blocks = self.q_blocks + k_blocks
        self.sizes = self.q.heads, self.k.heads, tokens, positions, self.q_blocks
        self.norm = options.eps, float(options.zero_centered)

    def heads(self, x: Tensor | None) -> Any:
        return (
            _NoHeads() if x is None else _Heads(x, self.options.heads_dim, self.problem.alignment)
        )

    def share(self, q_blocks: int, k_blocks: int) -> tuple[int, int]:
        return q_blocks, k_blocks


class Forward(_Launch):
    def __init__(self, options: Any, needs: Any, *inputs: Any) -> None:
        super().__init__(plans.forward, options, *inputs)

    def run(self, q: Tensor, k: Any, cos: Tensor, sin: Tensor, *weights: Any) -> Sequence[Any]:
        (q, q_strides), (k, k_strides) = self.q.reach(q), self.k.reach(k)
        cos, sin, rows = self.tables.reach(cos, sin)
        q_out, k_out = self.q.empty(q), self.k.empty(k)
        held = [addressable(weight) for weight in weights if weight is not None]
        self.kernel.launch(
            self.blocks, q.data_ptr(), pointer(k), q_out.data_ptr(), pointer(k_out), cos.data_ptr(),
            sin.data_ptr(), *((held[0].data_ptr(), held[-1].data_ptr()) if held else (0, 0)),
            *q_strides, *k_strides, *self.sizes, *rows, *self.norm, self.transpose,
        )  # fmt: skip
        return q_out, k_out


class _PlainBackward(Forward):
    """The gradient of a rotation is the transposed rotation."""

    transpose = True

    def __init__(self, options: Any, needs: Any, dq: Any, dk: Any, *saved: Any) -> None:
        super().__init__(options, needs, *both_gradients(options, dq, dk), *saved[2:])
        self.needs = needs

    def run(self, *tensors: Any) -> Sequence[Any]:
        found = super().run(*both_gradients(self.options, *tensors[:2]), *tensors[4:])
        return self.needs[0] and found[0], self.needs[1] and found[1], None, None, None, None


class _NormedBackward(_Launch):
    def __init__(self, options: Any, needs: Any, dq: Any, dk: Any, *saved: Any) -> None:
        super().__init__(plans.backward, options, *saved)
        self.dq, self.dk = map(self.heads, both_gradients(options, dq, dk))
        self.needs, self.adder = needs, None
        if needs[4] or needs[5]:
            self.adder = self.gpu.load(plans.weights(type_name(saved[4].dtype)))

    def share(self, q_blocks: int, k_blocks: int) -> tuple[int, int]:
        """As many blocks as run at once, which all walk equally far."""
        room = max(1, plans.RESIDENT * self.gpu.sm_count - 1)
        walk = max(1, ceil_div(q_blocks + k_blocks, room))
        return ceil_div(q_blocks, walk), ceil_div(k_blocks, walk)

    def run(self, dq_out: Any, dk_out: Any, q: Tensor, k: Any, *rest: Any) -> Sequence[Any]:
        dq_out, dk_out = both_gradients(self.options, dq_out, dk_out)
        (dq_out, dq_strides), (dk_out, dk_strides) = self.dq.reach(dq_out), self.dk.reach(dk_out)
        (q, q_strides), (k, k_strides) = self.q.reach(q), self.k.reach(k)
        cos, sin, rows = self.tables.reach(rest[0], rest[1])
        held = [addressable(weight) for weight in rest[2:] if weight is not None]
        channels = self.problem.channels
        found = [self.q.empty(q), self.k.empty(k), None, None, None, None]
        partials = q.new_empty(channels * self.blocks, dtype=torch.float32) if self.adder else None
        tensors = dq_out, dk_out, q, k, found[0], found[1], cos, sin, held[0], held[-1], partials
        self.kernel.launch(
            self.blocks, *map(pointer, tensors), *dq_strides, *dk_strides, *q_strides, *k_strides,
            *self.sizes, *rows, *self.norm,
        )  # fmt: skip
        if self.adder is not None:
            found[4 : 4 + len(held)] = map(torch.empty_like, held)
            addresses = map(pointer, (partials, found[4], found[5]))
            self.adder.launch(channels, *addresses, self.q_blocks, self.blocks)
        return [need and gradient for need, gradient in zip(self.needs, found)]


def backward(options: Any, needs: Any, *tensors: Any) -> Any:
    return (_PlainBackward if tensors[-2] is None else _NormedBackward)(options, needs, *tensors)
