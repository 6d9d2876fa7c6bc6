"""Gives an attention module one launch for its rotary embedding, and for the norms of q and k."""

from __future__ import annotations

import ast
from typing import Any, Container, NamedTuple

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._core.equivalence import Recognizer
from apex._core.swap import Norm, is_plain
from apex._core.terms import Symbol, Term, given, match
from apex._models import source
from apex._models.hub import unwrapped
from apex._models.norms import norm_of
from apex._models.others import public

KERNEL = "apex.transformer.functional:fused_apply_rotary_pos_emb_qk"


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
            return public(KERNEL)(q.x, k.x, cos, sin, first.weight, second.weight, **options)
    q, k = _done(q), _done(k)
    return (public(KERNEL) if _fits(function, q, k, cos, sin) else called)(q, k, cos, sin)


def rewrite(definition: ast.FunctionDef, namespace: dict[str, Any], norms: Container[str]) -> bool:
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


HELPERS = {"_apex_put_off": put_off, "_apex_rotate": rotate}
