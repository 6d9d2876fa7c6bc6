"""The norms that move onto our kernels."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn

from apex._fuse.parts.norm import KERNEL, formula_of, norm_for
from apex._fuse.rule import Replacement, Rule, Unproven, public


def _forward(module: Any, x: Tensor) -> Any:
    norm = norm_for(module, x)
    if norm is None:
        raise Unproven("its formula, its weights or the dtypes are not those of our kernels")
    weight, bias, shape, eps, centered, zero_centered, dtype = norm
    return public(KERNEL)(x, weight, bias, None, eps, centered, zero_centered, dtype, shape)


def _offer(centered: bool, module: nn.Module) -> Replacement | None:
    formula = formula_of(module)
    if formula is not None:
        return Replacement(_forward, part=norm_for) if formula.centered == centered else None
    if isinstance(module, nn.GroupNorm):
        raise Unproven("our kernel would change its output's layout; see apex.contrib.group_norm")
    names = " ".join(ancestor.__name__.lower() for ancestor in type(module).__mro__)
    if any(map(formula_of, module.children())):  # An adaptive norm, which holds a plain one.
        return None
    if ("layernorm" in names or "rmsnorm" in names) and not ("fused" in names or "gated" in names):
        odd = "parametrized" in names
        raise Unproven("it is parametrized" if odd else "its forward is not a formula that we know")
    return None


RULES = (
    Rule("LayerNorm", partial(_offer, True), [KERNEL]),
    Rule("RMSNorm", partial(_offer, False), [KERNEL]),
)
