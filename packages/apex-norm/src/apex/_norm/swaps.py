"""The norms that `apex.fuse` moves onto our kernels."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Iterator, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex._core import modes
from apex._core.equivalence import Recognizer
from apex._core.swap import Norm, Swap, Unproven, probe
from apex._core.terms import Symbol, Term, attribute_name, given, match, unknown
from apex._norm.rows import normalize

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PARAMETER_TYPES = (Tensor, nn.Parameter, type(None))


class Formula(NamedTuple):
    """The norm that a module computes, with the names of its parameters."""

    weight: str | None
    bias: str | None
    shape: tuple[int, ...] | None  # None stands for the input's last dimension.
    eps: float | None
    centered: bool
    zero_centered: bool


def _spellings() -> Iterator[tuple[Symbol, bool, bool]]:
    """Each way to write a norm, whether it is centered, and whether its gain is zero-centered."""
    x, (weight, bias, shape, eps) = given(), map(unknown, ("weight", "bias", "shape", "eps"))
    for gain, offset in ((weight, False), (1 + weight, True)):
        yield x.derive("layer_norm", x, shape, gain, bias, eps), True, offset
        yield x.derive("rms_norm", x, shape, gain, eps), False, offset
    for centered, offset, biased in itertools.product((False, True), repeat=3):
        h = x - x.mean(-1, keepdim=True) if centered else x
        y = h * (h.square().mean(-1, keepdim=True) + eps).rsqrt()
        for scaled in [y * (1 + weight)] if offset else [y * weight, y]:
            yield scaled + bias if biased else scaled, centered, offset


_SPELLINGS = list(_spellings())


@functools.lru_cache(maxsize=256)
def _interpret(term: Term) -> Formula | None:
    for spelling, centered, zero_centered in _SPELLINGS:
        found = match(spelling, term)
        if found is None:
            continue
        parameters = found.get("weight"), found.get("bias")
        shape = found["shape"][1:] if isinstance(found.get("shape"), Term) else None
        named = all(tensor is None or attribute_name(tensor) for tensor in parameters)
        fixed = "shape" not in found or (shape and all(type(size) is int for size in shape))
        if named and fixed and isinstance(found["eps"], (float, int, type(None))):
            weight, bias = map(attribute_name, parameters)
            return Formula(weight, bias, shape, found["eps"], centered, zero_centered)
    return None


def _with_dtypes(term: Term) -> tuple[Formula, dict[tuple[Any, ...], torch.dtype]] | None:
    """A formula does not show casts, so each state of each module has its own output dtypes."""
    formula = _interpret(term)
    return None if formula is None else (formula, {})


_recognize = Recognizer(_with_dtypes, casts=True)


@functools.lru_cache(maxsize=None)
def _default_eps(dtype: torch.dtype) -> float:
    """`RMSNorm(eps=None)` means the epsilon of the input's dtype or of fp32, by version."""
    x = torch.full((1,), 2**-8, dtype=dtype, device="cpu")
    return torch.finfo(torch.float32 if F.rms_norm(x, (1,)) > 0.9 else dtype).eps


def _norm(module: Any, x: Tensor) -> Norm | None:
    """What the module would do to `x`, or None if that is not for the kernels."""
    known = _recognize(module)
    if known is None:
        return None
    formula, output_dtypes = known
    weight: Any = getattr(module, formula.weight, False) if formula.weight else None
    bias: Any = getattr(module, formula.bias, False) if formula.bias else None
    shape = formula.shape or x.shape[-1:]
    key = [modes.autocast_dtype(x), x.dtype]
    for parameter in (weight, bias):
        # A formula also holds for parameters that broadcast in some other way.
        if type(parameter) not in _PARAMETER_TYPES:
            return None
        if parameter is not None and (
            parameter.shape != shape or not parameter.is_floating_point()
        ):
            return None
        key.append(None if parameter is None else parameter.dtype)
    # The original is asked once for each mix of dtypes, since models and versions answer unalike.
    dtype = output_dtypes.get(tuple(key))
    if dtype is None:
        dtype = output_dtypes[tuple(key)] = probe(module, x).dtype
    if dtype not in _KERNEL_DTYPES or x.dtype not in _KERNEL_DTYPES or not shape:
        return None
    eps = _default_eps(dtype) if formula.eps is None else formula.eps
    return Norm(weight, bias, shape, eps, formula.centered, formula.zero_centered, dtype)


def _forward(module: Any, x: Tensor) -> Tensor | None:
    norm = _norm(module, x)
    if norm is None:
        return None
    weight, bias, shape, eps, centered, zero_centered, dtype = norm
    return normalize(x, weight, bias, None, eps, centered, zero_centered, dtype, shape)


def choose(module: nn.Module) -> Swap | None:
    known = _recognize(module)
    if known is not None:
        return Swap("LayerNorm" if known[0].centered else "RMSNorm", _forward, norm=_norm)
    if isinstance(module, nn.GroupNorm):
        raise Unproven("our kernel would change its output's layout; see apex.contrib.group_norm")
    names = " ".join(ancestor.__name__.lower() for ancestor in type(module).__mro__)
    if ("layernorm" in names or "rmsnorm" in names) and "fused" not in names:
        raise Unproven("its forward is not one of the known formulas")
    return None
