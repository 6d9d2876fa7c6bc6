"""Recognizes LayerNorm and RMSNorm, however a model spells them."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Iterator, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex._core import modes
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, Term, attribute_name, given, match, unknown
from apex._fuse.rule import is_plain
from apex._fuse.swap import fusion_of, part_of, probe

KERNEL = "apex.normalization:normalize"
ADAPTIVE, ADD = "apex.normalization:adaptive_norm", "apex.normalization:add_branch"
_WIDEST_BRANCH = 8192
_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PARAMETER_TYPES = (*modes.PLAIN_TYPES, type(None))


class Norm(NamedTuple):
    """What a norm would do to an input."""

    weight: Tensor | None
    bias: Tensor | None
    shape: tuple[int, ...]
    eps: float
    centered: bool
    zero_centered: bool
    dtype: torch.dtype  # Of the output.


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


def formula_of(module: nn.Module) -> Formula | None:
    known = _recognize(module)
    return None if known is None else known[0]


def norm_for(module: Any, x: Tensor) -> Norm | None:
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


def is_fused_norm(module: nn.Module) -> bool:
    fusion = fusion_of(module)
    return fusion is not None and fusion.part is norm_for


def norm_of(module: Any, x: Any) -> Norm | None:
    """What calling `module` would do to `x`, if that is a norm and nothing else."""
    return part_of(module, x) if is_fused_norm(module) and is_plain(x) else None  # type: ignore[no-any-return]


def fits_branch(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether the kernels of `ADAPTIVE` and `ADD` take `x`, with such a gate, weight or bias."""
    shapes = [parameter.shape for parameter in parameters if parameter is not None]
    on_device = all(each is None or each.device == x.device for each in parameters)
    return on_device and x.dtype in _KERNEL_DTYPES and _fit_branch(x.shape, *shapes)


@functools.lru_cache(maxsize=256)
def _fit_branch(whole: torch.Size, *shapes: torch.Size) -> bool:
    """Each has one row, or all such have one for each index of the same leading dimensions."""
    if not (whole and whole.numel() and whole[-1] % 4 == 0 and whole[-1] <= _WIDEST_BRANCH):
        return False
    *leading, cols = whole
    runs = [(*leading[:at], *[1] * (len(leading) - at), cols) for at in range(len(whole))]
    padded = {(*[1] * (len(whole) - len(shape)), *shape) for shape in shapes} - {runs[0]}
    return len(padded) <= 1 and padded.issubset(runs)
