"""Declares the experts. A pair's *share* is its routing weight."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._core.checks import check_floating, check_like, refuse
from apex._core.declare import Operator
from apex._dense import checks
from apex._dense.activations import GELU_TANH, SILU
from apex._dense.experts import launch, reference


class Options(NamedTuple):
    activation: int


def check(
    options: Options, x: Tensor, indices: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor
) -> Options:
    checks.check_input("input", x)
    fits = indices.dim() == x.dim() and indices.shape[:-1] == x.shape[:-1]
    if not fits or indices.dtype not in (torch.int64, torch.int32) or indices.device != x.device:
        shape = ", ".join([*map(str, x.shape[:-1]), "choices"])
        refuse("expert_indices", f"int64 or int32 of shape [{shape}] on {x.device}", indices)
    check_like("routing_weights", shares, indices.shape, x)
    check_floating("down_weight", down, "experts", "in", "mid")
    experts, _, mid = down.shape
    if not experts:
        refuse("down_weight", "that of at least one expert", down)
    checks.check_like("down_weight", down, (experts, x.shape[-1], mid), x)
    checks.check_like("gate_up_weight", gate_up, (experts, 2 * mid, x.shape[-1]), x)
    return options


def examples(sample: Any) -> list[tuple[Any, ...]]:
    def example(activation: int, tokens: tuple[int, ...], indices: Tensor) -> tuple[Any, ...]:
        weights = sample(4, 16, 24, scale=0.25), sample(4, 24, 8, scale=0.25)
        return Options(activation), sample(*tokens, 24), indices, sample(*indices.shape), *weights

    # In the second, some pairs have no expert, and some experts no pair.
    return [
        example(SILU, (7,), sample.integers(4, 7, 2)),
        example(GELU_TANH, (2, 3), 2 * sample.integers(3, 2, 3, 3)),
    ]


experts = Operator(
    "experts",
    Options,
    inputs="x indices shares gate_up down",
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
