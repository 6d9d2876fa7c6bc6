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


def both_gradients(options: Any, dq: Any, dk: Any) -> tuple[Tensor, Tensor]:
    """Zeros stand in for the gradient of a result that was not used."""
    if dq is None:
        return dk.new_zeros(dk.shape[0], options.q_heads, *dk.shape[2:]), dk
    return dq, dq.new_zeros(dq.shape[0], options.k_heads, *dq.shape[2:]) if dk is None else dk


class _Heads:
    """How the kernels reach tensors like `x`, which is [batch, heads, positions, channels]."""

    def __init__(self, x: Tensor, vector: int) -> None:
        _, heads, positions, channels = self.shape = tuple(x.shape)
        self.dense = (positions * heads * channels, channels, heads * channels, 1)
        # The stride of a dimension of size 1 is arbitrary.
        steps = [step * (size > 1) for size, step in zip(x.shape[:3], x.stride())]
        self.direct = x.stride(3) == 1 and not any(step % vector for step in steps)
        self.strides, self.alignment = steps, vector * x.element_size()

    def empty(self, like: Tensor) -> Tensor:
        return allocator(like)(self.shape, self.dense, like.dtype)

    def reach(self, x: Tensor) -> tuple[Tensor, Sequence[int]]:
        if self.direct and not x.data_ptr() % self.alignment:
            return x, self.strides
        return self.empty(x).copy_(x), self.dense[:3]


class _Launch:
    def __init__(self, choose: Callable[..., plans.GroupPlan], options: Any, *inputs: Any) -> None:
        q, k, cos, _, weight, _ = inputs
        batch, q_heads, positions, channels = q.shape
        tokens, k_heads = batch * positions, k.shape[1]
        require_indexable("heads of all tokens", tokens * max(q_heads, k_heads))
        weight = None if weight is None else type_name(weight.dtype)
        dtypes = type_name(q.dtype), type_name(cos.dtype), weight
        self.problem = plans.Problem(*dtypes, channels, cos.shape[2] // 2)
        plan, self.gpu = choose(self.problem), get_gpu(q.get_device())
        self.kernel = self.gpu.load(plan.variant)
        self.q, self.k = _Heads(q, self.problem.vector), _Heads(k, self.problem.vector)
        self.q_blocks, k_blocks = self.share(
            plan.blocks(tokens, q_heads), plan.blocks(tokens, k_heads)
        )
        self.blocks = self.q_blocks + k_blocks
        self.numbers = (
            q_heads, k_heads, tokens, positions, self.q_blocks, cos.shape[0] == 1,
            options.eps, float(options.zero_centered),
        )  # fmt: skip

    def share(self, q_blocks: int, k_blocks: int) -> tuple[int, int]:
        return q_blocks, k_blocks


class Forward(_Launch):
    transpose = False

    def __init__(self, options: Any, needs: Any, *inputs: Any) -> None:
        super().__init__(plans.forward, options, *inputs)

    def run(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *weights: Any) -> Sequence[Any]:
        (q, q_strides), (k, k_strides) = self.q.reach(q), self.k.reach(k)
        q_out, k_out, cos, sin = (
            self.q.empty(q),
            self.k.empty(k),
            addressable(cos),
            addressable(sin),
        )
        held = [] if weights[0] is None else [addressable(weight) for weight in weights]
        self.kernel.launch(
            self.blocks, q.data_ptr(), k.data_ptr(), q_out.data_ptr(), k_out.data_ptr(),
            cos.data_ptr(), sin.data_ptr(), *([weight.data_ptr() for weight in held] or (0, 0)),
            *q_strides, *k_strides, *self.numbers, self.transpose,
        )  # fmt: skip
        return q_out, k_out


class _PlainBackward(Forward):
    """The gradient of a rotation is the transposed rotation."""

    transpose = True

    def __init__(self, options: Any, needs: Any, dq: Any, dk: Any, *saved: Any) -> None:
        super().__init__(options, needs, *both_gradients(options, dq, dk), *saved[2:])
        self.options, self.needs = options, needs

    def run(self, *tensors: Any) -> Sequence[Any]:
        found = super().run(*both_gradients(self.options, *tensors[:2]), *tensors[4:])
        return self.needs[0] and found[0], self.needs[1] and found[1], None, None, None, None


class _NormedBackward(_Launch):
    def __init__(self, options: Any, needs: Any, dq: Any, dk: Any, *saved: Any) -> None:
        super().__init__(plans.backward, options, *saved)
        self.dq, self.dk = [_Heads(d, self.problem.vector) for d in both_gradients(options, dq, dk)]
        self.options, self.needs, self.adder = options, needs, None
        if needs[4] or needs[5]:
            self.adder = self.gpu.load(plans.weights(type_name(saved[4].dtype)))

    def share(self, q_blocks: int, k_blocks: int) -> tuple[int, int]:
        """As many blocks as run at once, which all walk equally far."""
        room = max(1, plans.RESIDENT * self.gpu.sm_count - 1)
        walk = max(1, ceil_div(q_blocks + k_blocks, room))
        return ceil_div(q_blocks, walk), ceil_div(k_blocks, walk)

    def run(self, dq_out: Any, dk_out: Any, q: Tensor, k: Tensor, *rest: Tensor) -> Sequence[Any]:
        dq_out, dk_out = both_gradients(self.options, dq_out, dk_out)
        (dq_out, dq_strides), (dk_out, dk_strides) = self.dq.reach(dq_out), self.dk.reach(dk_out)
        (q, q_strides), (k, k_strides) = self.q.reach(q), self.k.reach(k)
        held, channels = [addressable(tensor) for tensor in rest], self.problem.channels
        found = [self.q.empty(q), self.k.empty(k), None, None, None, None]
        partials = q.new_empty(channels * self.blocks, dtype=torch.float32) if self.adder else None
        self.kernel.launch(
            self.blocks, *map(pointer, (dq_out, dk_out, q, k, found[0], found[1], *held, partials)),
            *dq_strides, *dk_strides, *q_strides, *k_strides, *self.numbers,
        )  # fmt: skip
        if self.adder is not None:
            found[4:] = torch.empty_like(held[2]), torch.empty_like(held[3])
            addresses = map(pointer, (partials, found[4], found[5]))
            self.adder.launch(channels, *addresses, self.q_blocks, self.blocks)
        return [need and gradient for need, gradient in zip(self.needs, found)]


def backward(options: Any, needs: Any, *tensors: Any) -> Any:
    return (_PlainBackward if tensors[-1] is None else _NormedBackward)(options, needs, *tensors)
