"""RMS norms that take a gate as their second input, however a model spells them."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Iterator, NamedTuple

import torch
from torch import nn

from apex._core import modes
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, Term, attribute_name, given, match, unknown
from apex._fuse.rule import Replacement, Rule, Unproven, is_plain, public, why_not_plain
from apex._fuse.swap import class_forward, probe
from apex._models.tower.arguments import parameters_of

KERNEL = "apex.linear_attention:gated_rms_norm"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_RANKS = (2, 3, 4)
_MISFIT = "its formula, its weight or the dtypes are not those of our kernels"


class Formula(NamedTuple):
    weight: str
    eps: float
    activation: str
    gate_first: bool
    groups: int | None  # Either their count, or their size.
    size: int | None


def _normalised(h: Symbol) -> Symbol:
    return h * (h.square().mean(-1, keepdim=True) + unknown("eps")).rsqrt()


def _norms(h: Symbol, rank: int) -> Iterator[Symbol]:
    """Each way to write the norm of `h` times its weight."""
    weight, size, groups = map(unknown, ("weight", "size", "groups"))
    *rows, width = (h.shape[axis] for axis in range(rank))
    yield _normalised(h) * weight
    yield _normalised(h.view(*rows, width // size, size)).view(*rows, width // size * size) * weight
    parts = groups, width // groups
    yield (_normalised(h.view(*rows, *parts)) * weight.view(*parts)).view(*rows, width)


@functools.lru_cache(maxsize=256)
def _interpret(term: Term, rank: int) -> Formula | None:
    x, z = given(0), given(1)
    gates = [(z.derive("silu", z), "silu"), (z * z.sigmoid(), "silu"), (z.sigmoid(), "sigmoid")]
    for (gate, activation), first in itertools.product(gates, (False, True)):
        for norm in _norms(x * gate if first else x, rank):
            found = match(norm if first else norm * gate, term) or {}
            weight, counts = attribute_name(found.get("weight")), ("groups", "size")
            are_counts = all(type(n) is int and n > 0 for n in (found.get(c, 1) for c in counts))
            if weight and are_counts and type(found["eps"]) in (float, int) and found["eps"] >= 0:
                return Formula(weight, found["eps"], activation, first, *map(found.get, counts))
    return None


def _recognizer(rank: int) -> Recognizer[tuple[Formula, dict[Any, torch.dtype]]]:
    def with_dtypes(term: Term) -> Any:
        """A formula does not show casts, so each state of a module has its own output dtypes."""
        formula = _interpret(term, rank)
        return formula and (formula, {})

    return Recognizer(with_dtypes, count=2, casts=True, rank=rank)


_RECOGNIZERS = {rank: _recognizer(rank) for rank in _RANKS}


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    original = class_forward(module)
    named: Any = [kwargs.get(name) for name in parameters_of(original)[len(args) : 2]]
    if len(args) + len(kwargs) != 2 or len(args) + len(named) != 2:
        raise Unproven("it is called with other arguments than its input and a gate")
    x, gate = [*args, *named][:2]
    if not (is_plain(x) and is_plain(gate)):
        raise Unproven(why_not_plain(x, gate))
    known = _RECOGNIZERS[x.dim()](module, original) if x.dim() in _RANKS else None
    if known is None or x.shape != gate.shape or not x.numel():
        raise Unproven(_MISFIT)
    (name, eps, activation, gate_first, groups, size), dtypes = known
    weight, width = getattr(module, name, None), x.shape[-1]
    if not is_plain(weight) or weight.shape != (width,) or width % (groups or size or 1):  # type: ignore[union-attr]
        raise Unproven(_MISFIT)
    key = modes.autocast_dtype(x), x.dtype, gate.dtype, weight.dtype  # type: ignore[union-attr]
    if key not in dtypes:
        dtypes[key] = probe(module, x, gate).dtype
    if not all(dtype in _DTYPES for dtype in (*key[1:], dtypes[key])):
        raise Unproven(_MISFIT)
    return public(KERNEL)(
        x, gate, weight, eps, activation=activation, gate_first=gate_first,
        groups=groups or width // (size or width), dtype=dtypes[key],
    )  # fmt: skip


def _offer(module: nn.Module) -> Replacement | None:
    if next(module.parameters(recurse=False), None) is None:
        return None
    forward = class_forward(module)
    has_gate = len(parameters_of(forward)) > 1
    if has_gate and any(recognize(module, forward) for recognize in _RECOGNIZERS.values()):
        return Replacement(_forward, any_arguments=True)
    name = type(module).__name__  # It decides only what is reported.
    if has_gate and "Gated" in name and "Norm" in name and "Fused" not in name:
        raise Unproven("its forward is not a formula that we know")
    return None


RULE = Rule("gated RMSNorm", _offer, [KERNEL])
