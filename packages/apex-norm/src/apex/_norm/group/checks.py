"""Argument checks that every entry point of GroupNorm shares."""

from __future__ import annotations

from torch import Tensor

from apex._norm.checks import check_eps, check_like


def wants_silu(act: str | None) -> bool:
    if not act:
        return False
    if not isinstance(act, str) or act.lower() not in ("silu", "swish"):
        raise ValueError(f"act must be 'silu', 'swish' or None, got {act!r}")
    return True


def check_arguments(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> None:
    if x.dim() < 2 or groups < 1 or x.shape[1] % groups or not x.is_floating_point():
        raise RuntimeError(
            "input must be a floating-point tensor of [samples, channels, ...] whose channels "
            f"divide into {groups} groups, got {x.dtype} of shape {tuple(x.shape)}"
        )
    check_eps(eps)
    if weight is not None:
        check_like("weight", weight, (x.shape[1],), x)
    if bias is not None:
        check_like("bias", bias, (x.shape[1],), x)
