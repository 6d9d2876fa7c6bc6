"""Rotary embedding of [batch, heads, positions, channels] queries and keys, after their norms."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core.checks import check_floating, check_like, refuse
from apex._core.declare import Operator
from apex._core.tensors import compute_type
from apex._transformer.rotary.op import check_table, turn
from apex._transformer.rotary_qk import launch


class Options(NamedTuple):
    eps: float = 1e-6
    zero_centered: bool = False
    # `check` fills these in for backward, which without norms has neither q nor k.
    q_heads: int = 0
    k_heads: int = 0


def check(options: Options, q: Tensor, k: Tensor, *others: Any) -> Options:
    cos, sin, q_weight, k_weight = others
    check_floating("q", q, "batch", "heads", "positions", "channels")
    batch, _, positions, channels = q.shape
    if channels == 0:
        refuse("q", "of shape [batch, heads, positions, channels] with at least one channel", q)
    alike = k.dim() == 4 and k.shape[0] == batch and k.shape[2:] == q.shape[2:]
    if not alike or k.dtype != q.dtype or k.device != q.device:
        shape = f"[{batch}, heads, {positions}, {channels}]"
        refuse("k", f"{q.dtype} of shape {shape} on {q.device} to match q", k)
    if cos.dim() != 3 or cos.shape[1] != positions or (cos.shape[0] != 1 and cos.shape[0] != batch):
        refuse("cos", f"of shape [{batch} or 1, {positions}, width] to match q", cos)
    check_table("cos", cos, q)
    if sin.shape != cos.shape or sin.dtype != cos.dtype or sin.device != cos.device:
        refuse("sin", f"like cos, {cos.dtype} of shape {tuple(cos.shape)} on {cos.device}", sin)
    if (q_weight is None) != (k_weight is None):
        raise RuntimeError("only one of q_weight and k_weight is given; pass both or neither")
    if q_weight is not None:
        check_like("q_weight", q_weight, (channels,), q)
        check_like("k_weight", k_weight, (channels,), q)
        if k_weight.dtype != q_weight.dtype:
            refuse("k_weight", f"{q_weight.dtype} to match q_weight", k_weight)
    if not options.eps >= 0:
        raise ValueError(f"eps must be 0 or more, got {options.eps}")
    return Options(options.eps, options.zero_centered, q.shape[1], k.shape[1])


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, transpose: bool) -> Tensor:
    first, rest = x.split((cos.shape[2], x.shape[3] - cos.shape[2]), -1)
    return torch.cat(
        (turn(first, cos[:, None].to(x.dtype), sin[:, None].to(x.dtype), transpose), rest), -1
    )


def _by_position(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _norm(options: Options, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's reciprocal root mean square, and the gain."""
    rstd = ((x * x).mean(-1, keepdim=True) + options.eps).rsqrt()
    return rstd, weight.to(x.dtype) + 1 if options.zero_centered else weight.to(x.dtype)


def reference(options: Options, q: Tensor, k: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    cos, sin, *weights = others
    results = []
    for heads, weight in zip((q, k), weights):
        x = heads.to(compute_type(q.dtype))
        if weight is not None:
            rstd, gain = _norm(options, x, weight)
            x = x * rstd * gain
        results.append(_by_position(_rotate(x, cos, sin, False), q.dtype))
    return results[0], results[1]


def reference_backward(options: Options, needs: Any, *tensors: Any) -> Sequence[Any]:
    dq, dk, q, k, cos, sin, *weights = tensors
    found: list[Any] = [None] * 6
    for side, (dy, x) in enumerate(zip(launch.both_gradients(options, dq, dk), (q, k))):
        dx = _rotate(dy.to(compute_type(dy.dtype)), cos, sin, True)
        if x is not None:
            rstd, gain = _norm(options, x.to(dx.dtype), weights[side])
            normed = x.to(dx.dtype) * rstd
            found[4 + side] = (dx * normed).sum((0, 1, 2)).to(weights[side].dtype)
            dx = rstd * (dx * gain - normed * (dx * gain * normed).mean(-1, keepdim=True))
        found[side] = _by_position(dx, dy.dtype)
    return [gradient if need else None for gradient, need in zip(found, needs)]


def saves(options: Options, inputs: Sequence[Any], outputs: Any) -> Sequence[Any]:
    return (None, None, *inputs[2:]) if inputs[4] is None else inputs


def examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    q, k = sample(2, 5, 3, 24).transpose(1, 2), sample(2, 2, 5, 24)
    weights = sample(24), sample(24)
    yield Options(0.1, True), q, k, sample(2, 5, 16), sample(2, 5, 16), *weights
    yield Options(), q, k, sample(1, 5, 24), sample(1, 5, 24), None, None


rotary_qk = Operator(
    "rotary_qk",
    Options,
    inputs="q k cos sin q_weight k_weight",
    results="rotated_q rotated_k",
    constants="cos sin",
    check=check,
    reference=reference,
    forward=launch.Forward,
    backward=launch.backward,
    saves=saves,
    reference_backward=reference_backward,
    examples=examples,
)
