"""Rotary embedding of queries and keys, in the forms that models have, after their norms."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core.checks import check_floating, check_like, refuse
from apex._core.declare import Operator
from apex._core.tensors import compute_type
from apex._transformer.rotary.op import check_table
from apex._transformer.rotary_qk import launch

PAIRS = ("halves", "adjacent", "adjacent_to_halves")


class Options(NamedTuple):
    eps: float = 1e-6
    zero_centered: bool = False
    pairs: str = "halves"
    sections: int = 1
    per_pair: bool = False
    last: bool = False
    heads_dim: int = 1
    # `check` fills these in for backward, which without norms has neither q nor k.
    q_heads: int = 0
    k_heads: int | None = None


def _check_options(options: Options) -> None:
    if not options.eps >= 0:
        raise ValueError(f"eps must be 0 or more, got {options.eps}")
    if options.pairs not in PAIRS:
        raise ValueError(f"pairs must be one of {PAIRS}, got {options.pairs!r}")
    if options.heads_dim not in (1, 2):
        raise ValueError(f"heads_dim must be 1 or 2, got {options.heads_dim!r}")
    if not options.sections >= 1 or options.sections % 1:
        raise ValueError(f"sections must be a whole number of 1 or more, got {options.sections!r}")


def _check_tables(options: Options, q: Tensor, cos: Tensor, sin: Tensor) -> None:
    batch, positions = q.shape[0], q.shape[3 - options.heads_dim]
    shared = cos.dim() == 2 or (cos.dim() == 3 and (cos.shape[0] == 1 or cos.shape[0] == batch))
    if not shared or cos.shape[-2] != positions:
        shapes = f"[{batch} or 1, {positions}, width] or [{positions}, width]"
        refuse("cos", f"of shape {shapes} to match q", cos)
    check_table("cos", cos, q, options.per_pair)
    if launch.gaps_of(options, cos)[0] % options.sections:
        refuse("cos", f"of a width that gives {options.sections} sections whole pairs", cos)
    if sin.shape != cos.shape or sin.dtype != cos.dtype or sin.device != cos.device:
        refuse("sin", f"like cos, {cos.dtype} of shape {tuple(cos.shape)} on {cos.device}", sin)


def check(options: Options, q: Tensor, k: Any, *others: Any) -> Options:
    cos, sin, q_weight, k_weight = others
    _check_options(options)
    eps, zero_centered, pairs, sections, per_pair, last, dim, _, _ = options
    dim = int(dim)
    given = eps, zero_centered, pairs, int(sections), per_pair, last, dim
    middle = ("heads", "positions") if dim == 1 else ("positions", "heads")
    check_floating("q", q, "batch", *middle, "channels")
    batch, positions, channels = q.shape[0], q.shape[3 - dim], q.shape[3]
    if channels == 0:
        refuse("q", "of a shape with at least one channel", q)
    if k is not None:
        sizes = (k.shape[0], k.shape[3 - dim], k.shape[3]) if k.dim() == 4 else None
        if sizes != (batch, positions, channels) or k.dtype != q.dtype or k.device != q.device:
            shape = f"heads, {positions}" if dim == 1 else f"{positions}, heads"
            wanted = f"{q.dtype} of shape [{batch}, {shape}, {channels}] on {q.device} to match q"
            refuse("k", wanted, k)
    _check_tables(Options(*given), q, cos, sin)
    if k is None and k_weight is not None:
        raise RuntimeError("k_weight is given without k; pass both or neither")
    if k is not None and (q_weight is None) != (k_weight is None):
        raise RuntimeError("only one of q_weight and k_weight is given; pass both or neither")
    if q_weight is not None:
        check_like("q_weight", q_weight, (channels,), q)
    if k_weight is not None:
        check_like("k_weight", k_weight, (channels,), q)
        if k_weight.dtype != q_weight.dtype:
            refuse("k_weight", f"{q_weight.dtype} to match q_weight", k_weight)
    return Options(*given, q.shape[dim], None if k is None else k.shape[dim])


def _parted(x: Tensor, gap: int) -> tuple[Tensor, Tensor]:
    """The first and the second channel of each pair."""
    both = x.reshape(*x.shape[:-1], x.shape[-1] // (2 * gap), 2, gap)
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    return both.select(-2, 0).reshape(shape), both.select(-2, 1).reshape(shape)


def _joined(low: Tensor, high: Tensor, gap: int) -> Tensor:
    shape = (*low.shape[:-1], low.shape[-1] // gap, gap)
    both = torch.cat((low.reshape(shape), high.reshape(shape)), -1)
    return both.reshape(*low.shape[:-1], 2 * low.shape[-1])


def _rotate(options: Options, x: Tensor, cos: Tensor, sin: Tensor, transpose: bool) -> Tensor:
    half, before, after = launch.gaps_of(options, cos)
    cos, sin = [table.to(x.dtype).unsqueeze(options.heads_dim - 4) for table in (cos, sin)]
    cos_low, cos_high = (cos, cos) if options.per_pair else _parted(cos, after)
    sin_low, sin_high = (sin, sin) if options.per_pair else _parted(sin, after)
    if transpose:
        before, after, sin_low, sin_high = after, before, -sin_high, -sin_low
    first = x.shape[3] - 2 * half if options.last else 0
    low, high = _parted(x.narrow(3, first, 2 * half), before)
    turned = _joined(low * cos_low - high * sin_low, high * cos_high + low * sin_high, after)
    return torch.cat((x[..., :first], turned, x[..., first + 2 * half :]), -1)


def _by_position(options: Options, x: Tensor, dtype: torch.dtype) -> Tensor:
    dim = options.heads_dim
    return x.to(dtype).transpose(dim, 2).contiguous().transpose(dim, 2)


def _norm(options: Options, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's reciprocal root mean square, and the gain."""
    rstd = ((x * x).mean(-1, keepdim=True) + options.eps).rsqrt()
    return rstd, weight.to(x.dtype) + 1 if options.zero_centered else weight.to(x.dtype)


def reference(options: Options, q: Tensor, k: Any, *others: Any) -> tuple[Any, Any]:
    cos, sin, *weights = others
    results = []
    for heads, weight in zip((q,) if k is None else (q, k), weights):
        x = heads.to(compute_type(q.dtype))
        if weight is not None:
            rstd, gain = _norm(options, x, weight)
            x = x * rstd * gain
        results.append(_by_position(options, _rotate(options, x, cos, sin, False), q.dtype))
    return results[0], None if k is None else results[1]


def reference_backward(options: Options, needs: Any, *tensors: Any) -> Sequence[Any]:
    dq, dk, q, k, cos, sin, *weights = tensors
    found: list[Any] = [None] * 6
    for side, (dy, x) in enumerate(zip(launch.both_gradients(options, dq, dk), (q, k))):
        if dy is None:
            continue
        dx = _rotate(options, dy.to(compute_type(dy.dtype)), cos, sin, True)
        if x is not None:
            rstd, gain = _norm(options, x.to(dx.dtype), weights[side])
            normed = x.to(dx.dtype) * rstd
            found[4 + side] = (dx * normed).sum((0, 1, 2)).to(weights[side].dtype)
            dx = rstd * (dx * gain - normed * (dx * gain * normed).mean(-1, keepdim=True))
        found[side] = _by_position(options, dx, dy.dtype)
    return [gradient if need else None for gradient, need in zip(found, needs)]


def saves(options: Options, inputs: Sequence[Any], outputs: Any) -> Sequence[Any]:
    return (None, None, *inputs[2:]) if inputs[4] is None else inputs


def examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    q, k = sample(2, 5, 3, 24).transpose(1, 2), sample(2, 2, 5, 24)
    weights = sample(24), sample(24)
    yield Options(0.1, True), q, k, sample(2, 5, 16), sample(2, 5, 16), *weights
    yield Options(), q, k, sample(1, 5, 24), sample(1, 5, 24), None, None
    form = Options(pairs="adjacent_to_halves", per_pair=True, last=True, heads_dim=2)
    yield form, q, None, sample(3, 8), sample(3, 8), weights[0], None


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
