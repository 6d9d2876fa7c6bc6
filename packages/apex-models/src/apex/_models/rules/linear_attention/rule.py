"""Edits the statements around a proven convolution or delta rule.

The calls get the layer's mask, in whose place a packed pass hands on its sequences.
"""

from __future__ import annotations

import ast
import functools
import inspect
from types import FunctionType
from typing import Any, Iterator, Mapping

import torch
from torch import nn
from torch.nn import functional

from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule
from apex._fuse.swap import class_forward
from apex._models.libraries import transformers
from apex._models.libraries.kernels import unwrapped
from apex._models.proof.declared import CONVOLUTION, DELTA_RULE, KERNELS, prove
from apex._models.rules.linear_attention import steps
from apex._models.tower.packing.carried import note_mask

_AROUND = "a function around a convolution"
_HELPERS = {CONVOLUTION: "_apex_convolve", DELTA_RULE: "_apex_recur", _AROUND: "_apex_enter"}
_DECAY = "G = -self.RATE.float().exp() * F.softplus(A.float() + self.SHIFT)"


def _globals_of(function: Any, owner: nn.Module | None = None) -> Iterator[tuple[str, Any]]:
    function = inspect.unwrap(function)
    if isinstance(function, FunctionType):
        table = function.__globals__
        for name in filter(table.__contains__, function.__code__.co_names):
            yield name, unwrapped(table[name], owner)


def _calls_in(function: Any, owner: nn.Module | None = None) -> dict[str, str]:
    """The kind of each global that stands for one of our kernels."""
    kinds = {name: prove(value) for name, value in _globals_of(function, owner)}
    return {name: kind for name, kind in kinds.items() if kind}


def _route(definition: ast.FunctionDef, calls: Mapping[str, str], mask: str) -> bool:
    found = [node for node in ast.walk(definition) if _called(node) in calls]
    for call in found:
        assert isinstance(call, ast.Call)
        helper = _HELPERS[calls[_called(call)]]
        call.args[:0] = source.fill("self", call), source.fill("X", call, X=mask), call.func
        call.func = source.fill("X", call, X=helper)
    return bool(found)


def _called(node: ast.AST) -> str:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


@functools.lru_cache(maxsize=64)
def _opened(function: FunctionType) -> Any:
    """A copy of `function` that first takes the module and its mask, and routes its convolution."""

    def edit(definition: ast.FunctionDef, namespace: Any) -> bool:
        parameters = source.fill("lambda self, _apex_mask: 0", definition).args.args
        is_free = not source.mentions(definition, ast.Name("self"))
        definition.args.posonlyargs[:0] = parameters
        declared = {name: transformers.declaration_of(v) for name, v in _globals_of(function)}
        calls = {name: d.name for name, d in declared.items() if d and d.name == CONVOLUTION}
        return is_free and _route(definition, calls, "_apex_mask")

    helpers = {_HELPERS[CONVOLUTION]: steps.convolve}
    return source.rewritten(function, edit, helpers, is_method=False)


def enter(owner: nn.Module, mask: Any, called: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = unwrapped(called, owner)
    twin = _opened(function) if _is_bare(function) else None
    return called(*args, **kwargs) if twin is None else twin(owner, mask, *args, **kwargs)


def _is_bare(function: Any) -> bool:
    return isinstance(function, FunctionType) and not hasattr(function, "__wrapped__")


def _reads_after(definition: ast.AST, name: ast.Name, statement: ast.stmt) -> list[ast.Name]:
    return [
        node
        for node in ast.walk(definition)
        if isinstance(node, ast.Name) and node.id == name.id and isinstance(node.ctx, ast.Load)
        if node.lineno > (statement.end_lineno or 0)
    ]


def _edit_gates(block: list[Any], namespace: dict[str, Any]) -> None:
    for place in reversed(range(len(block))):
        found = source.match(_DECAY, block[place]) if place < len(block) else None
        if not found or namespace.get(getattr(found["F"], "id", "")) is not functional:
            continue
        before = source.match("BETA = B.sigmoid()", block[place - 1]) if place else None
        names = [found["G"], found["A"], *(before or {}).values()]
        if before and len({n.id for n in names if isinstance(n, ast.Name)}) == 4:
            template = "G, BETA = _apex_gates(A, B, self.RATE, self.SHIFT)"
            block[place - 1 : place + 1] = [source.fill(template, block[place], **found, **before)]
        else:
            template = "G = _apex_gates(A, None, self.RATE, self.SHIFT)[0]"
            block[place] = source.fill(template, block[place], **found)


def _put_off_repeats(definition: ast.FunctionDef, namespace: Any, calls: Mapping[str, str]) -> None:
    """If the copies of a head go straight into delta rules, chunked or not, and nowhere else."""
    takers = {
        argument: node
        for node in ast.walk(definition)
        if transformers.declaration_of(unwrapped(namespace.get(_called(node))))
        for argument in node.args[:2]  # type: ignore[attr-defined]
    }
    for block in source.blocks(definition):
        for place, statement in enumerate(block):
            found = source.match("X = X.repeat_interleave(TIMES, dim=2)", statement)
            if not found or not isinstance(found["X"], ast.Name):
                continue
            reads = _reads_after(definition, found["X"], statement)
            if all(read in takers for read in reads):
                block[place] = source.fill("X = _apex_repeat(X, TIMES)", statement, **found)
                for read in reads:
                    if calls.get(_called(takers[read])) != DELTA_RULE:
                        made = source.fill("_apex_whole(X)", read, X=read)
                        source.replace(takers[read], read, made)


def _skip_copies(definition: ast.FunctionDef) -> None:
    """A layer may cut off some last tokens for its cache, and in training cuts off none."""
    nodes = list(ast.walk(definition))
    for block in source.blocks(definition):
        for place, statement in enumerate(block):
            found = source.match("A, B = torch.tensor_split(X, [PLACE], dim=1)", statement)
            if found:
                block[place] = source.fill("A, B = _apex_cut(X, PLACE)", statement, **found)
            found = source.match("Y = torch.cat(PARTS, dim=1)", statement)
            if not found or not isinstance(found["PARTS"], ast.Name):
                continue
            added = [source.match("PARTS.append(X)", n, PARTS=found["PARTS"]) for n in nodes]
            made = [source.match("PARTS = []", n, PARTS=found["PARTS"]) for n in nodes]
            names = [found["PARTS"], *(each["X"] for each in added if each)]
            is_all = source.mentions(definition, names[0]) == len(names) + sum(map(bool, made))
            if is_all and all(
                isinstance(name, ast.Name) and not _reads_after(definition, name, statement)
                for name in names
            ):
                block[place] = source.fill("Y = _apex_join(PARTS)", statement, **found)


def _rewrite(definition: ast.FunctionDef, namespace: dict[str, Any], *kinds: Any) -> bool:
    calls, name = dict(kinds), transformers.MASK_ARGUMENT
    if DELTA_RULE in calls.values():
        _put_off_repeats(definition, namespace, calls)
        if namespace.get("torch") is torch:
            _skip_copies(definition)
        for block in source.blocks(definition):
            _edit_gates(block, namespace)
    has_mask = any(parameter.arg == name for parameter in definition.args.args)
    definition.body.insert(0, source.fill(f"_apex_mask = {name if has_mask else None}", definition))
    return _route(definition, calls, "_apex_mask")


def _note_masks(definition: ast.FunctionDef, namespace: dict[str, Any]) -> bool:
    found = [node for node in ast.walk(definition) if _called(node) in transformers.MASK_BUILDERS]
    for call in found:
        source.replace(definition, call, source.fill("_apex_note_mask(X)", call, X=call))
    return bool(found)


def _offer(module: nn.Module) -> Edit | None:
    if next(module.children(), None) is None:
        return None
    forward = class_forward(module)
    calls = _calls_in(forward, module)
    for name, value in _globals_of(forward, module):
        if _is_bare(value) and CONVOLUTION in _calls_in(value).values():
            calls[name] = _AROUND
        elif name == transformers.RECURRENT_MASK_BUILDER:  # It decides only what is worth a look.
            return Edit(_note_masks, (), (note_mask,))
    helpers = steps.convolve, steps.recur, steps.gates, steps.repeat, steps.whole
    helpers += enter, steps.cut, steps.join  # type: ignore[assignment]
    return Edit(_rewrite, tuple(calls.items()), helpers) if calls else None


RULE = Rule(steps.NAME, _offer, [*KERNELS.values(), steps.GATES, steps.IS_FUSED])
