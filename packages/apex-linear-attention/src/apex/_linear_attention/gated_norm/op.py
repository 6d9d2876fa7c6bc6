"""The declaration of the gated RMS norm, and its public function."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from apex._core.checks import check_like, refuse
from apex._core.declare import Operator
from apex._core.tensors import compute_type
from apex._linear_attention.gated_norm import launch


class Options(NamedTuple):
    eps: float
    silu: bool  # Else the gate is a sigmoid.
    gate_first: bool
    groups: int
    dtype: torch.dtype | None


def _check(options: Options, x: Tensor, gate: Tensor, weight: Tensor) -> Options:
    if not (x.dim() and x.shape[-1] and x.is_floating_point()):
        refuse("x", "a floating-point tensor of shape [..., at least 1 channel]", x)
    check_like("gate", gate, x.shape, x)
    check_like("weight", weight, x.shape[-1:], x)
    groups, dtype = options.groups, options.dtype or x.dtype
    if groups < 1 or groups != int(groups) or x.shape[-1] % groups:
        raise ValueError(f"groups must divide the {x.shape[-1]} channels of x, got {groups!r}")
    if not options.eps >= 0:
        raise ValueError(f"eps must be 0 or more, got {options.eps}")
    if dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise TypeError(f"dtype must be a floating-point dtype or None, got {dtype!r}")
    return Options(options.eps, options.silu, options.gate_first, int(groups), dtype)


def _reference(options: Options, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    wide = compute_type(x.dtype)
    h, z = x.to(wide), gate.to(wide)
    opening = z * z.sigmoid() if options.silu else z.sigmoid()
    h = h * opening if options.gate_first else h
    h = h.reshape(*x.shape[:-1], options.groups, x.shape[-1] // options.groups)
    h = h * ((h * h).mean(-1, keepdim=True) + options.eps).rsqrt()
    y = h.reshape(x.shape) * weight.to(wide)
    return (y if options.gate_first else y * opening).to(options.dtype).contiguous()


def _examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    yield Options(1e-6, True, False, 1, None), sample(2, 3, 16), sample(2, 3, 16), sample(16)
    yield Options(1e-5, False, True, 2, None), sample(5, 32), sample(5, 32), sample(32)


gated_norm = Operator(
    "gated_norm",
    Options,
    inputs="x gate weight",
    results="y",
    check=_check,
    reference=_reference,
    forward=launch.Forward,
    backward=launch.Backward,
    examples=_examples,
    inline=True,
)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    gate_first: bool = False,
    groups: int = 1,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`rms_norm(x) * weight * activation(gate)`, over the last axis.

    `x`, `gate`   [..., channels].
    `weight`      [channels].
    `activation`  "silu" or "sigmoid".
    `gate_first`  Gives `rms_norm(x * activation(gate)) * weight`, as in Mamba 2.
    `groups`      The channels are normalised in so many equal parts.
    `dtype`       That of the result, and by default that of `x`.
    """
    if activation not in ("silu", "sigmoid"):
        raise ValueError(f'activation must be "silu" or "sigmoid", got {activation!r}')
    options = eps, activation == "silu", gate_first, groups, dtype
    return gated_norm(options, x, gate, weight)  # type: ignore[no-any-return]
