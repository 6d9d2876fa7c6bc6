"""The declaration of the gates, and their public function."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._core.checks import check_like, refuse
from apex._core.declare import Operator
from apex._core.tensors import compute_type
from apex._linear_attention.gates import launch


class Options(NamedTuple):
    pass


def _check(options: Options, a: Tensor, b: Any, log_rate: Tensor, shift: Tensor) -> Options:
    if not (a.dim() and a.shape[-1] and a.is_floating_point()):
        refuse("a", "a floating-point tensor of shape [..., at least 1 head]", a)
    if b is not None and (b.shape != a.shape or b.dtype is not a.dtype or b.device != a.device):
        refuse("b", f"{a.dtype} of shape {tuple(a.shape)} on {a.device}, as a is", b)
    check_like("log_rate", log_rate, a.shape[-1:], a)
    check_like("shift", shift, a.shape[-1:], a)
    return options


def _reference(options: Options, a: Tensor, b: Any, log_rate: Tensor, shift: Tensor) -> Any:
    wide = compute_type(a.dtype)
    x = a.to(wide) + shift.to(wide)
    g = -log_rate.to(wide).exp() * functional.softplus(x, threshold=40)
    return g.contiguous(), None if b is None else torch.sigmoid(b).contiguous()


def _examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    yield Options(), sample(2, 5, 3), sample(2, 5, 3), sample(3), sample(3)


gates = Operator(
    "delta_gates",
    Options,
    inputs="a b log_rate shift",
    results="g beta",
    check=_check,
    reference=_reference,
    forward=launch.Forward,
    backward=launch.Backward,
    examples=_examples,
    inline=True,
)


def delta_gates(
    a: Tensor, b: Tensor | None, log_rate: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor | None]:
    """`g = -exp(log_rate) * softplus(a + shift)` in fp32, and `beta = sigmoid(b)`.

    `a`, `b`             [..., heads], of one dtype. Without `b`, beta is None.
    `log_rate`, `shift`  [heads]. Checkpoints call them `A_log` and `dt_bias`.
    """
    return gates((), a, b, log_rate, shift)  # type: ignore[no-any-return]
