"""Declares the experts. A pair's *share* is its routing weight."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._core.checks import check_floating, check_like, refuse
from apex._core.declare import Operator
from apex._dense import checks
from apex._dense.activations import GELU_TANH, SILU, check_shape
from apex._dense.experts import launch, reference


class Options(NamedTuple):
    activation: int
    transposed: bool = False
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    gated: bool = True


def check(options: Options, x: Tensor, indices: Tensor, shares: Tensor, *weights: Any) -> Options:
    gate_up, down, bias, *adapters = weights
    checks.check_input("input", x)
    fits = indices.dim() == x.dim() and indices.shape[:-1] == x.shape[:-1]
    if not fits or indices.dtype not in (torch.int64, torch.int32) or indices.device != x.device:
        shape = ", ".join([*map(str, x.shape[:-1]), "choices"])
        refuse("expert_indices", f"int64 or int32 of shape [{shape}] on {x.device}", indices)
    check_like("routing_weights", shares, indices.shape, x)
    order = -1 if options.transposed else 1
    check_floating("down_weight", down, "experts", *("in", "mid")[::order])
    experts, mid, width = down.shape[0], down.shape[1:][::order][1], x.shape[-1]
    if not experts:
        refuse("down_weight", "that of at least one expert", down)
    outputs = 2 * mid if options.gated else mid
    layers: Any = (
        ("down", down, (width, mid), *adapters[2:]),
        ("gate_up", gate_up, (outputs, width), *adapters[:2]),
    )
    for name, weight, sides, a, b in layers:
        checks.check_like(f"{name}_weight", weight, (experts, *sides[::order]), x)
        if a is not None:
            checks.check_like(f"a of {name}_lora", a, (experts, a.shape[1], sides[1]), x)
            checks.check_like(f"b of {name}_lora", b, (experts, sides[0], a.shape[1]), x)
    if bias is not None:
        checks.check_like("gate_up_bias", bias, (experts, outputs), x)
    check_shape(options.limit, options.alpha)
    if not options.gated and (
        options.interleaved or options.limit is not None or options.up_offset
    ):
        raise ValueError("interleaved, limit and up_offset need a gate, but gated is False")
    return options


def examples(sample: Any) -> list[tuple[Any, ...]]:
    def example(options: Options, tokens: tuple[int, ...], indices: Tensor) -> tuple[Any, ...]:
        shapes: list[Any] = [(16, 24), (24, 8), None, None, None, None, None]
        if options.transposed:
            shapes = [(24, 16), (8, 24), (16,), (8, 24), (16, 8), (8, 8), (24, 8)]
        weights = [shape and sample(4, *shape, scale=0.25) for shape in shapes]
        return options, sample(*tokens, 24), indices, sample(*indices.shape), *weights

    # In the second, some pairs have no expert, and some experts no pair. A rounding may carry a
    # value across a limit, which changes its slope, so that limit is out of reach.
    return [
        example(Options(SILU), (7,), sample.integers(4, 7, 2)),
        example(Options(GELU_TANH), (2, 3), 2 * sample.integers(3, 2, 3, 3)),
        example(Options(SILU, True, True, 50.0, 1.702, 1.0), (7,), sample.integers(4, 7, 2)),
    ]


experts = Operator(
    "experts",
    Options,
    inputs="x indices shares gate_up down bias gate_up_a gate_up_b down_a down_b",
    results="y",
    constants="indices",
    check=check,
    reference=reference.forward,
    extras=reference.extras,
    forward=launch.Forward,
    backward=launch.Backward,
    examples=examples,
    products=True,
)
