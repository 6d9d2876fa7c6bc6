"""Applies a linear layer to tensors that lie side by side, without concatenating them.

Each meets its own columns of the weight. That spares the copy, and in backward the copies that
make each part's gradient contiguous.
"""

from __future__ import annotations

import ast
from typing import Any, Container, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._fuse.parts.linear import dense_of, in_dtype, is_linear
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, is_plain, names_of
from apex._fuse.swap import count

NAME = "concatenated input"
LEAST_INPUT = 2**24  # A smaller copy costs less than one more product.


class Parts(NamedTuple):
    tensors: Sequence[Tensor]


def side_by_side(cat: Any, tensors: Sequence[Any], dim: Any) -> Any:
    if cat is torch.cat and all(map(is_plain, tensors)):
        first = tensors[0]
        is_last = first.dim() > 1 and dim in (-1, first.dim() - 1)
        if is_last and len({(x.shape[:-1], x.device) for x in tensors}) == 1:
            return Parts(tensors)
    return cat(tensors, dim=dim)


def project_parts(owner: nn.Module, layer: nn.Module, parts: Any) -> Any:
    if type(parts) is not Parts:
        count(owner, NAME, "its inputs are not plain tensors on a GPU that lie side by side")
        return layer(parts)
    first, widths = parts.tensors[0], [x.shape[-1] for x in parts.tensors]
    cast = modes.autocast_dtype(first)
    dense = dense_of(layer, first.dtype, cast, False) if isinstance(layer, nn.Module) else None
    if dense is None or dense.a is not None or dense.transposed or not is_plain(dense.weight):
        reason = "its layer has a hook, an adapter or another format"
    elif first.shape[:-1].numel() * sum(widths) < LEAST_INPUT:
        reason = "its input is too small to gain"
    elif sum(widths) != dense.weight.shape[1] or any(width % 8 for width in widths):
        reason = "its parts would not meet aligned columns of the weight"
    elif not _computes_in(dense.compute, cast, dense.weight, *parts.tensors):
        reason = "its parts differ in dtype"
    else:
        count(owner, NAME)
        return _product(parts.tensors, widths, dense).view(*first.shape[:-1], -1)
    count(owner, NAME, reason)
    return layer(torch.cat(list(parts.tensors), -1))


def _computes_in(dtype: torch.dtype, cast: Any, *tensors: Tensor) -> bool:
    allowed = (dtype, torch.float32) if cast is dtype else (dtype,)
    return all(tensor.dtype in allowed for tensor in tensors)


def _product(tensors: Sequence[Tensor], widths: Sequence[int], dense: Any) -> Tensor:
    first, *others = (in_dtype(x, dense.compute).flatten(0, -2) for x in tensors)
    weights = in_dtype(dense.weight, dense.compute).split(widths, 1)
    y: Tensor = nn.functional.linear(first, weights[0], dense.bias)
    for x, weight in zip(others, weights[1:]):
        y = y.addmm_(x, weight.t())
    return y


def _reader(definition: Any, block: list[Any], place: int, name: Any) -> Any:
    """The statement that alone reads `name`, if nothing in between could write to the parts."""
    for at, statement in enumerate(block[place + 1 :], place + 1):
        if source.mentions(statement, name):
            is_only = len(source.reads(statement, name)) == 1
            is_only = is_only and source.is_dead(definition, block, at, name)
            return (
                statement if is_only and isinstance(statement, (ast.Assign, ast.Return)) else None
            )
        if not source.match("A = B.unsqueeze(C)", statement):
            break
    return None


def rewrite(definition: Any, namespace: Any, layers: Container[str]) -> bool:
    changed = False
    for block in source.blocks(definition):
        for place, statement in enumerate(block):
            found = source.match("H = torch.cat([A, B], dim=DIM)", statement)
            name = found and source.assigned(statement)
            reader = name and _reader(definition, block, place, name)
            calls = [n for n in ast.walk(reader) if isinstance(n, ast.Call)] if reader else []
            own = len(calls) == 1 and source.match("self.LAYER(H)", calls[0], H=name)
            if not (found and own and own["LAYER"] in layers):
                continue
            if not source.may_write_later(definition, statement, found["A"], found["B"]):
                template = "_apex_side_by_side(torch.cat, [A, B], DIM)"
                statement.value = source.fill(template, statement, **found)
                calls[0].args[:0] = [source.fill("self", calls[0]), calls[0].func]
                calls[0].func, changed = source.fill("_apex_project_parts", calls[0]), True
    return changed


HELPERS = (side_by_side, project_parts)


def _offer(module: nn.Module) -> Edit | None:
    layers = names_of(module, is_linear)
    return Edit(rewrite, (layers,), HELPERS) if layers else None


RULE = Rule(NAME, _offer)
