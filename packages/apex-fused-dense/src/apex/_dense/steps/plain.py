"""What each step computes, in differentiable PyTorch that changes no tensor.

`planned.py` has the same steps on kernels. There, `spare` lets one overwrite its first argument.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import compat, modes
from apex._core.tensors import compute_type
from apex._dense.activations import (
    GELU_ERF,
    GELU_TANH,
    NONE,
    QUICK_GELU,
    QUICK_GELU_SCALE,
    RELU,
    RELU_SQUARED,
    SIGMOID,
    SILU,
    UNSHAPED,
)
from apex._dense.four_bit import FourBitWeight
from apex._dense.steps.plans import cast_room
from apex._dense.steps.postponed import waiting


def as_matrix(tensor: Tensor) -> Tensor:
    return (
        tensor
        if tensor.dim() == 2
        else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    )


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(compute_type(tensor.dtype))


def activate(z: Tensor, activation: int, *, spare: bool = False) -> Tensor:
    if activation == NONE:
        return z
    if activation == RELU:
        return z.relu()
    if activation == SIGMOID:
        return z.sigmoid()
    if activation == SILU:
        return functional.silu(z)
    if activation == RELU_SQUARED:
        return z.relu() * z.relu()
    if activation == QUICK_GELU:
        return (_wide(z) * (QUICK_GELU_SCALE * _wide(z)).sigmoid()).to(z.dtype)
    if activation == GELU_ERF and not (compat.HAS_SOUND_CPU_GELU or z.is_cuda):
        wide = _wide(z)
        return (wide * (1 + (wide / math.sqrt(2)).erf()) / 2).to(z.dtype)
    return functional.gelu(z, approximate="tanh" if activation == GELU_TANH else "none")


def _slope(saved: Tensor, activation: int) -> Tensor:
    if activation == SIGMOID:
        return saved * (1 - saved)
    if activation == RELU:
        return (~(saved <= 0)).to(saved.dtype)
    if activation == RELU_SQUARED:
        return 2 * saved.relu()
    if activation in (SILU, QUICK_GELU):
        z = saved if activation == SILU else QUICK_GELU_SCALE * saved
        gate = z.sigmoid()
        return gate + z * gate * (1 - gate)
    z = saved.clamp(-40, 40)  # Saturated by then, and an infinite square would make a NaN.
    if activation == GELU_ERF:
        return (1 + (z / math.sqrt(2)).erf()) / 2 + z * (-z * z / 2).exp() / math.sqrt(2 * math.pi)
    scale = 2 * math.sqrt(2 / math.pi)
    gate = (scale * z * (1 + 0.044715 * z * z)).sigmoid()
    return gate + z * gate * (1 - gate) * scale * (1 + 3 * 0.044715 * z * z)


def cast(parameters: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """One vector that holds a copy of each in `dtype`."""
    vectors = [parameter.reshape(-1).to(dtype) for parameter in parameters]
    return torch.cat([functional.pad(v, (0, cast_room(v.numel()) - v.numel())) for v in vectors])


def part(vector: Tensor, start: int, shape: Sequence[int]) -> Tensor:
    return vector.narrow(0, start, math.prod(shape)).reshape(shape)


def precast(weight: Tensor, copy: Tensor) -> Tensor:
    """The copy's values. Autograd does not know how it came about, so here they are made again."""
    return weight.to(copy.dtype)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Matrices one below the other. On kernels, they must lie so already."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def unstacked(matrix: Tensor, parts: Sequence[tuple[int, Any]]) -> list[Any]:
    """For each number of rows and dtype, a copy of the next rows, or None without a dtype."""
    pieces = zip(matrix.split([rows for rows, _ in parts]), parts)
    return [None if dtype is None else one.to(dtype, copy=True) for one, (_, dtype) in pieces]


def columns(x: Tensor, start: int, count: int) -> Tensor:
    return x.narrow(-1, start, count)


def masked(x: Tensor, mask: Tensor, onto: Any = None, *, spare: bool = False) -> Tensor:
    """x where the mask is set and else 0, plus `onto`, which is not used again."""
    kept = torch.where(mask, x, x.new_zeros(()))
    return kept if onto is None else onto + kept


def _scaled(table: Tensor, codes: Tensor, scales: Tensor, block_size: int) -> Tensor:
    values = table.index_select(0, codes.int())
    return values * scales.unsqueeze(1).expand(-1, block_size).reshape(-1)[: codes.shape[0]]


def decode(weight: FourBitWeight, dtype: torch.dtype) -> Tensor:
    scales, nested = weight.scales, weight.nested
    if nested is not None:
        scales = _scaled(nested.table, scales, nested.scales, nested.block_size) + nested.offset
    codes = torch.cat([weight.packed >> 4, weight.packed & 15], 1).reshape(-1)
    values = _scaled(weight.table, codes[: math.prod(weight.shape)], scales, weight.block_size)
    return values.to(weight.dtype).to(dtype).reshape(weight.shape)


def linear(
    x: Tensor, weight: Tensor, bias: Any = None, *, scale: float = 1.0, onto: Any = None
) -> Tensor:
    """scale * x @ weight.T, plus either a bias or `onto`, which is not used again."""
    y = functional.linear(x, weight, bias)
    y = y if scale == 1 else y * scale
    return y if onto is None else onto + y


def decodes_in_product(x: Tensor, weight: FourBitWeight, turned: bool) -> bool:
    """Whether `coded_linear` does so, which then beats a product with an epilogue."""
    return False


def coded_linear(
    x: Tensor, weight: FourBitWeight, turned: bool, bias: Any, term: Any, onto: Any
) -> Tensor:
    """`linear` on the decoded weight or its transpose, plus `linear(*term)` unless that is None."""
    if term is not None:
        bias, onto = None, linear(term[0], term[1], bias, onto=onto)
    matrix = decode(weight, x.dtype)
    return linear(x, matrix.t() if turned else matrix, bias, onto=onto)


def beside(left: Any, x: Tensor, weight: Tensor, scale: float, room: int) -> Tensor:
    """scale * x @ weight.T to the right of `left`, which is None or a result of this step.

    `room` is the width that they will reach in all.
    """
    y = linear(x, weight, scale=scale)
    return y if left is None else torch.cat([left, y], -1)


def through_b(parts: Sequence[Any], scale: float, dtype: torch.dtype) -> Any:
    """For triples (dz, b, low), each dz @ b `beside` the last, and a list of each `outer(dz, low)`.

    None asks for those steps one by one. Only kernels gain by taking them together.
    """
    return None


def last(product: Callable[[], Tensor], x: Tensor, cols: int) -> Tensor:
    """`product()`, which has the rows of x, and which nothing that is saved depends on."""
    # Inside a Function, autograd does not record.
    if modes.is_traced() or torch.is_grad_enabled() or waiting.products is None:
        return product()
    y = x.new_empty((*x.shape[:-1], cols))
    waiting.products.append(lambda: y.copy_(product()))
    return y


def outer(dz: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """dz.T @ x, over all leading dimensions."""
    return as_matrix(dz).t().mm(as_matrix(x)).to(dtype)


def column_sums(dz: Tensor, dtype: torch.dtype) -> Tensor:
    return as_matrix(_wide(dz)).sum(0).to(dtype)


def linear_activation(
    x: Tensor, weight: Tensor, bias: Any, activation: int, *, keep: bool, terms: Sequence[Any] = ()
) -> tuple[Tensor, Any]:
    """The activation of z = x @ weight.T + bias, and z if it is to be kept.

    If `terms` has a pair (low, b), z also gets their narrow low @ b.T.
    """
    z = (
        linear(x, weight, onto=linear(terms[0][0], terms[0][1], bias))
        if terms
        else linear(x, weight, bias)
    )
    return activate(z, activation), z if keep else None


def activation_backward(
    da: Tensor,
    saved: Tensor,
    activation: int,
    bias_type: Any,
    *,
    again: bool = False,
    spare: bool = False,
) -> tuple[Tensor, Any, Any]:
    """dz, the bias gradient if it has a type, and the activation's output if it is wanted `again`.

    `saved` is the output of ReLU or sigmoid, and the input of the others.
    """
    if activation == RELU:
        dz = da.masked_fill(saved <= 0, 0)
    else:
        dz = _wide(da) * _slope(_wide(saved), activation)
    dbias = None if bias_type is None else column_sums(dz, bias_type)
    return dz.to(da.dtype), dbias, activate(saved, activation) if again else None


def through_activation(
    dy: Tensor,
    weight: Tensor,
    saved: Tensor,
    activation: int,
    bias_type: Any,
    *,
    again: bool,
    terms: Sequence[Any] = (),
) -> tuple[Tensor, Any, Any]:
    """The same for da = dy @ weight, plus dlow @ a if `terms` has that pair.

    On kernels, the bias gradient may be left for later.
    """
    onto = linear(terms[0][0], terms[0][1].t()) if terms else None
    da = linear(dy, weight.t(), onto=onto)
    return activation_backward(da, saved, activation, bias_type, again=again)


def _halves(both: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(both) == 2:
        return both
    width = both[0].shape[-1] // 2
    return both[0].narrow(-1, 0, width), both[0].narrow(-1, width, width)


def _limited(gate: Tensor, up: Tensor, shape: Any) -> tuple[Tensor, Tensor]:
    """The activation's input and the other factor, of which alpha is divided out again."""
    if shape == UNSHAPED:
        return _wide(gate), _wide(up)
    limit, alpha, offset = shape
    return alpha * _wide(gate).clamp(max=limit), (_wide(up).clamp(-limit, limit) + offset) / alpha


def gate(
    both: Sequence[Tensor], activation: int, *, spare: bool = False, shape: Any = UNSHAPED
) -> Tensor:
    """activation(gate) * up. `both` is the two, or one tensor whose halves they are."""
    gate, up = _halves(both)
    z, factor = _limited(gate, up, shape)
    return (activate(z, activation) * factor).to(gate.dtype).contiguous()


def linear_gate(
    x: Tensor, weights: Sequence[Tensor], terms: Sequence[Any], activation: int, *, keep: bool
) -> tuple[Tensor, Sequence[Any]]:
    """The gate of x @ weight.T for one packed weight or two, and the products if they are kept.

    `terms` is empty, or has for each weight a pair (low, b), whose narrow low @ b.T is added.
    """
    nothing: list[Any] = [None] * len(weights)
    ontos = [linear(low, b) for low, b in terms] or nothing
    both = [linear(x, weight, onto=onto) for weight, onto in zip(weights, ontos)]
    return gate(both, activation), both if keep else [None] * len(both)


def gate_backward(
    dh: Tensor,
    both: Sequence[Tensor],
    activation: int,
    *,
    again: bool = False,
    spare: bool = False,
    shape: Any = UNSHAPED,
) -> tuple[list[Tensor], Any]:
    """A gradient for each tensor of `both`, and the gate's output if it is wanted `again`."""
    gate, up = _halves(both)
    z, factor = _limited(gate, up, shape)
    value = activate(z, activation)
    of_gate, of_up = factor * _slope(z, activation), value
    if shape != UNSHAPED:
        of_gate = (of_gate * shape[1]).masked_fill(_wide(gate) > shape[0], 0)
        of_up = (of_up / shape[1]).masked_fill(_wide(up).abs() > shape[0], 0)
    grads = [(dh * part).to(dh.dtype).contiguous() for part in (of_gate, of_up)]
    h = (value * factor).to(dh.dtype) if again else None
    return grads if len(both) == 2 else [torch.cat(grads, -1)], h


def through_gate(
    dy: Tensor,
    weight: Tensor,
    terms: Sequence[Any],
    both: Sequence[Tensor],
    activation: int,
    *,
    again: bool,
) -> tuple[list[Tensor], Any]:
    """The same for dh = dy @ weight, plus dlow @ a if `terms` has that pair."""
    onto = linear(terms[0][0], terms[0][1].t()) if terms else None
    return gate_backward(linear(dy, weight.t(), onto=onto), both, activation, again=again)
