"""Gives an attention module one launch for its rotary embedding, and for the norms of q and k."""

from __future__ import annotations

import ast
import re
from typing import Any, Container, NamedTuple

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._fuse.parts.norm import Norm, is_fused_norm, norm_of
from apex._fuse.proof import source
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, Term, given, match
from apex._fuse.rule import Edit, Rule, Unproven, is_plain, names_of, public, why_not_plain
from apex._fuse.swap import count
from apex._models.libraries.kernels import unwrapped

_NAME = "rotary embedding"
KERNEL = "apex.transformer.functional:fused_apply_rotary_pos_emb_qk"
_ROTATING = re.compile("apply.*(rotary|rope)")  # A name decides only what is reported.


def _turned(x: Symbol, cos: Symbol, sin: Symbol) -> Symbol:
    half = x.shape[-1] // 2
    return x * cos + x.derive("cat", (-x[..., half:], x[..., :half]), -1) * sin


def _interpret(term: Term) -> str | None:
    """Whether it rotates "all" the channels of q and k, or the "first" ones."""
    cos, sin = given(2).unsqueeze(1), given(3).unsqueeze(1)
    width = cos.shape[-1]
    whole = [_turned(x, cos, sin) for x in (given(0), given(1))]
    partly = [
        x.derive("cat", (_turned(x[..., :width], cos, sin), x[..., width:]), -1)
        for x in (given(0), given(1))
    ]
    if match(whole, term) is not None:
        return "all"
    return None if match(partly, term) is None else "first"


rotated_channels = Recognizer(_interpret, count=4)


class Pending(NamedTuple):
    """`module(x)`, which is a norm, put off until the rotation."""

    module: nn.Module
    norm: Norm
    x: Tensor

    def transpose(self, *dims: int) -> Pending:
        return Pending(self.module, self.norm, self.x.transpose(*dims))


def put_off(module: nn.Module, x: Any) -> Any:
    norm = norm_of(module, x)
    if norm is None or norm.centered or norm.weight is None or norm.bias is not None:
        return module(x)
    return Pending(module, norm, x) if x.dim() == 4 and len(norm.shape) == 1 else module(x)


def _done(value: Any) -> Any:
    return value.module(value.x) if type(value) is Pending else value


def _fits(function: Any, q: Any, k: Any, cos: Any, sin: Any) -> bool:
    channels = rotated_channels(function)
    if channels is None or not (is_plain(q) and is_plain(k) and is_plain(cos) and is_plain(sin)):
        return False
    if (q.dim(), k.dim(), cos.dim()) != (4, 4, 3) or cos.requires_grad or sin.requires_grad:
        return False
    batch, _, positions, size = q.shape
    width = cos.shape[2]
    return (
        k.shape == (batch, k.shape[1], positions, size)
        and cos.shape == sin.shape
        and cos.shape[:2] in ((batch, positions), (1, positions))
        and (width == size or (channels == "first" and width < size))
        and width % 2 == 0
        and q.dtype is k.dtype
        and cos.dtype is sin.dtype
        and q.device == cos.device
        and _keeps_dtype(cos.dtype, q)
    )


def _keeps_dtype(dtype: torch.dtype, q: Tensor) -> bool:
    """Whether results in the dtype of `q` will do, where PyTorch's would be promoted to `dtype`.

    Under autocast, attention casts fp32 queries and keys back.
    """
    return dtype is q.dtype or (dtype is torch.float32 and modes.autocast_dtype(q) is q.dtype)


def rotate(layer: nn.Module, called: Any, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    function = unwrapped(called, layer)
    if type(q) is Pending and type(k) is Pending:
        first, second = q.norm, k.norm
        alike = first[3:] == second[3:] and first.weight.dtype is second.weight.dtype  # type: ignore[union-attr]
        if alike and _keeps_dtype(first.dtype, q.x) and _fits(function, q.x, k.x, cos, sin):
            options = {"eps": first.eps, "zero_centered": first.zero_centered}
            count(layer, _NAME)
            return public(KERNEL)(q.x, k.x, cos, sin, first.weight, second.weight, **options)
    q, k = _done(q), _done(k)
    if _fits(function, q, k, cos, sin):
        count(layer, _NAME)
        return public(KERNEL)(q, k, cos, sin)
    misfit = "its function, or the shapes or dtypes of its tables, are not our kernel's"
    count(layer, _NAME, misfit if is_plain(q) else why_not_plain(q))
    return called(q, k, cos, sin)


def _rewrite(definition: ast.FunctionDef, namespace: dict[str, Any], norms: Container[str]) -> bool:
    changed = False
    for block in source.blocks(definition):
        for place, statement in enumerate(block):
            found = source.match("Q, K = FUNCTION(Q, K, COS, SIN)", statement)
            if not found or not all(isinstance(node, ast.Name) for node in found.values()):
                continue
            if rotated_channels(unwrapped(namespace.get(found["FUNCTION"].id))) is not None:
                template = "Q, K = _apex_rotate(self, FUNCTION, Q, K, COS, SIN)"
                block[place] = source.fill(template, statement, **found)
                _put_off_norm(block[:place], found["Q"], norms)
                _put_off_norm(block[:place], found["K"], norms)
                changed = True
    names = (node.id for node in ast.walk(definition) if isinstance(node, ast.Name))
    if not changed and any(map(_ROTATING.search, names)):
        raise Unproven("its rotary embedding does not turn q and k together, half against half")
    return changed


def _put_off_norm(earlier: list[Any], name: ast.Name, norms: Container[str]) -> None:
    """If the last statement that mentions `name` gives it the result of a norm, put that off."""
    last = next((step for step in reversed(earlier) if source.mentions(step, name)), None)
    assigned = source.match("NAME = VALUE", last, NAME=name)
    if last is not None and assigned:
        transposed = source.match("VALUE.transpose(1, 2)", assigned["VALUE"])
        call = (transposed or assigned)["VALUE"]
        found = source.match("self.NORM(X)", call)
        if found and found["NORM"] in norms:
            source.replace(last, call, source.fill("_apex_put_off(self.NORM, X)", call, **found))


def _offer(module: nn.Module) -> Edit | None:
    is_composite = next(module.children(), None) is not None
    return (
        Edit(_rewrite, (names_of(module, is_fused_norm),), (put_off, rotate))
        if is_composite
        else None
    )


RULE = Rule(_NAME, _offer, [KERNEL])
