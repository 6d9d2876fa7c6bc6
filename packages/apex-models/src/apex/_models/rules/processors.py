"""Edits the *processor* to which an attention module hands its work, as those of diffusers do.

The processor's `__call__` is copied as a `forward` is, and so are the functions to which it passes
the module. In the copies the module is called `self`, so that other rules' edits apply. A processor
may be exchanged at any time, so each call looks its copy up.
"""

from __future__ import annotations

import ast
import functools
from types import FunctionType
from typing import Any, Container, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from apex._fuse.parts.linear import is_dense
from apex._fuse.parts.norm import is_fused_norm
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, Unproven, names_of
from apex._fuse.swap import count, fusion_of
from apex._models.libraries import diffusers
from apex._models.proof.rotation import rotation_of
from apex._models.rules import concatenation, projections, rotary, whole_rows
from apex._models.tower.memory import kept

NAME = "attention processor"
_ATTENTIONS = ("scaled_dot_product_attention", diffusers.ATTENTION)


class Joined(NamedTuple):
    """`torch.cat(parts, dim)`, put off until the rotation, since a part is a pending norm."""

    parts: Sequence[Any]
    dim: int


def join(cat: Any, parts: Sequence[Any], dim: Any) -> Any:
    if cat is torch.cat and all(type(part) is rotary.Pending for part in parts):
        return Joined(parts, dim)
    return cat(list(map(settle, parts)), dim=dim)


def settle(value: Any) -> Any:
    if type(value) is Joined:
        return torch.cat(list(map(settle, value.parts)), value.dim)
    return rotary.done(value)


def _cut(value: Any, axis: int, start: int, size: int) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_cut(each, axis, start, size) for each in value)
    return value.narrow(axis, start, size) if isinstance(value, Tensor) else value


def _table_axis(function: Any, x: Joined, args: Any, kwargs: Any) -> int | None:
    """If `function` turns each position by its own row of the tables, the axis of those rows."""
    tensors: list[Any] = []
    first, length = x.parts[0], sum(part.x.shape[x.dim] for part in x.parts)
    if len({(p.x.dim(), p.x.shape[-1], p.norm.dtype) for p in x.parts}) > 1:
        return None
    try:
        arguments = rotary.described((first, *args, *kwargs.values()), tensors)
    except Unproven:
        return None
    rotation = rotation_of(function, arguments, tuple(kwargs))
    if rotation is None or rotation.returns is not None or x.dim not in rotation.axes:
        return None
    axis: int = rotation.axes.index(x.dim)
    return axis if all(table.shape[axis : axis + 1] == (length,) for table in tensors[1:]) else None


def turn(owner: nn.Module, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Joined parts are rotated one by one, each with its own norm and its rows of the tables."""
    axis = _table_axis(function, x, args, kwargs) if type(x) is Joined else None
    if axis is None:
        return rotary.rotate(
            owner, function, settle(x) if type(x) is Joined else x, *args, **kwargs
        )
    start, turned = 0, []
    for part in x.parts:
        size = part.x.shape[x.dim]
        tables, values = _cut((args, list(kwargs.values())), axis, start, size)
        turned.append(rotary.rotate(owner, function, part, *tables, **dict(zip(kwargs, values))))
        start += size
    return torch.cat(turned, x.dim)


def attend(function: Any, q: Any, k: Any, v: Any, /, **options: Any) -> Any:
    """A layer that is recomputed can keep the result."""
    if not diffusers.is_attention(function, options):
        return function(q, k, v, **options)
    return kept.attention(lambda: (whole_rows.attend(function, q, k, v, options), None), q, k, v)[0]


def _statements(block: list[Any]) -> list[Any]:
    """In the order in which they can run. An `if` stands for its test."""
    return [
        part
        for each in block
        for part in (
            [each.test, *_statements(each.body + each.orelse)]
            if isinstance(each, ast.If)
            else [each]
        )
    ]


def _put_off(earlier: list[Any], name: Any, norms: Container[str], later: list[Any]) -> bool:
    """Put off the norm that gives `name` its value, through at most one `cat` with another."""
    last = next((each for each in reversed(earlier) if source.mentions(each, name)), None)
    found = source.match("H = self.NORM(H)", last, H=name)
    if last is None or any(map(source.may_write, earlier[earlier.index(last) :])):
        return False
    if found and found["NORM"] in norms:
        last.value = source.fill("_apex_put_off(self.NORM, H)", last, **found)
        return True
    found = source.match("H = torch.cat([A, B], dim=DIM)", last, H=name)
    if not found or not all(isinstance(found[key], ast.Name) for key in "AB"):
        return False
    others = [found[key] for key in "AB" if found[key].id != name.id]
    before, after = earlier[: earlier.index(last)], earlier[earlier.index(last) + 1 :]
    if len(others) != 1 or any(source.mentions(each, others[0]) for each in (*after, *later)):
        return False
    if not sum(_put_off(before, part, norms, [last, *later]) for part in (name, *others)):
        return False
    last.value = source.fill("_apex_join(torch.cat, [A, B], DIM)", last, **found)
    return True


def _rotate(definition: Any, namespace: dict[str, Any], norms: Container[str]) -> bool:
    changed, statements = False, _statements(definition.body)
    local = {node.name for node in statements if isinstance(node, ast.FunctionDef)}
    for place, statement in enumerate(statements):
        name, call = source.assigned(statement), getattr(statement, "value", None)
        if not (name and isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            continue
        takes_it = call.args[1:] and getattr(call.args[0], "id", None) == name.id
        if not takes_it or not (call.func.id in local or rotary.is_rotation(call, namespace)):
            continue
        call.args = [source.fill("self", call), call.func, *call.args]
        call.func, changed = source.fill("_apex_turn", call), True
        # The rotation may be skipped, so the name is settled after its outermost statement.
        outer = next(each for each in definition.body if statement in ast.walk(each))
        later = statements[place + 1 :]
        is_read = any(source.mentions(each, name) for each in later if each in ast.walk(outer))
        is_alone = not is_read and source.mentions(statement, name) == 2
        if is_alone and _put_off(statements[:place], name, norms, later):
            settling = source.fill("H = _apex_settle(H)", statement, H=name)
            definition.body.insert(definition.body.index(outer) + 1, settling)
    return changed


def _name_self(definition: Any, owner: int) -> bool:
    """Rename the parameter in that place, unless an inner scope has a say in its name."""
    names = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
    nodes = list(ast.walk(definition))
    if owner >= len(names) or any(isinstance(node, ast.Nonlocal) for node in nodes):
        return False
    new = {"self": "_apex_self", names[owner]: "self"}
    parameters = [node for node in nodes if isinstance(node, ast.arg) and node.arg in new]
    if len(parameters) > len(new.keys() & names):
        return False
    for parameter in parameters:
        parameter.arg = new[parameter.arg]
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = new.get(node.id, node.id)
    return True


def _edit(facts: Any, owner: int, definition: Any, namespace: dict[str, Any]) -> bool:
    if not _name_self(definition, owner):
        return False
    layers, split, norms, rotates = facts
    changed = projections.join_three(definition, layers, crossing=True)
    changed |= concatenation.rewrite(definition, namespace, split)
    changed |= rotates and _rotate(definition, namespace, norms)
    for call in [node for node in ast.walk(definition) if isinstance(node, ast.Call)]:
        called = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
        is_spread = any(isinstance(node, ast.Starred) for node in call.args)
        is_global = isinstance(call.func, ast.Name) and call.func.id in namespace
        if called in _ATTENTIONS and len(call.args) == 3 and not is_spread:
            call.func, call.args = source.fill("_apex_attend", call), [call.func, *call.args]
            changed = True
        elif is_global and call.args and getattr(call.args[0], "id", None) == "self":
            holes = {"F": call.func, "FACTS": ast.copy_location(ast.Constant(facts), call)}
            call.func, changed = source.fill("_apex_enter(F, FACTS)", call, **holes), True
    return changed


@functools.lru_cache(maxsize=256)
def _copy(function: Any, facts: tuple[Any, ...], owner: int) -> Any:
    """`owner` is the module's place among the arguments."""
    helpers = {f"_apex_{helper.__name__}": helper for helper in _HELPERS}
    return source.rewritten(function, functools.partial(_edit, facts, owner), helpers, False)


def enter(function: Any, facts: tuple[Any, ...]) -> Any:
    return (type(function) is FunctionType and _copy(function, facts, 0)) or function


_OTHERS = (rotary.put_off, projections.share, projections.take, *concatenation.HELPERS)
_HELPERS = (enter, attend, join, settle, turn, *_OTHERS)


def process(facts: Any, processor: Any, owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    fusion, (layers, norms) = fusion_of(owner), facts
    excluded = (fusion and fusion.options.exclude) or ()
    joined, split = (
        () if name in excluded else layers for name in (projections.JOINT, concatenation.NAME)
    )
    facts = joined, split, norms, rotary.NAME not in excluded
    copy = _copy(type(processor).__call__, facts, 1)
    if copy is None:
        count(owner, NAME, "its processor has no source, or no step that we fuse")
        return processor(owner, *args, **kwargs)
    count(owner, NAME)
    return copy(processor, owner, *args, **kwargs)


def _rewrite(definition: ast.FunctionDef, namespace: Any, facts: Any) -> bool:
    changed = False
    for call in [node for node in ast.walk(definition) if isinstance(node, ast.Call)]:
        start = ast.Call(call.func, call.args[:1], [])
        if source.match(f"self.{diffusers.PROCESSOR}(self)", start) is not None:
            call.args = [ast.copy_location(ast.Constant(facts), call), call.func, *call.args]
            call.func, changed = source.fill("_apex_process", call), True
    return changed


def _offer(module: nn.Module) -> Edit | None:
    if not callable(getattr(module, diffusers.PROCESSOR, None)):
        return None
    facts = names_of(module, is_dense), names_of(module, is_fused_norm)
    return Edit(_rewrite, (facts,), (process,))


RULE = Rule(NAME, _offer, [rotary.KERNEL, projections.THREE])
