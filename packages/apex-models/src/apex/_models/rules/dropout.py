"""Moves dropout into the residual sum that follows it, and so into that sum's norm.

Where it is the last step of a child, as in GPT-2, the layer runs that child without it. Hooks may
move a mask, but never change whose it is, since one may be gone when a layer is recomputed.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from typing import Any, Container, Iterator

from torch import nn
from torch.nn import functional

from apex._core.compat.modules import has_own_forward
from apex._fuse import swap
from apex._fuse.parts.mlp import formula_of, mlp_of
from apex._fuse.parts.norm import ADAPTIVE, ADD, fits_branch
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Replacement, Rule, Unproven, Wrapper, is_plain, names_of
from apex._fuse.rules import mlp
from apex._models.libraries import transformers
from apex._models.rules.residual import DROPOUT, Dropped, add_dropped, done

# Without a norm, our node costs more host time than PyTorch's two, which only a large sum pays for.
LEAST_WITHOUT_NORM = 2**22
_END = "last dropout"
_MLPS = frozenset(rule.name for rule in mlp.RULES)


def _is_dropout(module: Any) -> bool:
    is_plain_one = type(module) is nn.Dropout and not has_own_forward(module)
    return is_plain_one and not module.inplace and 0 < module.p < 1


def drop_by(function: Any, x: Any, p: Any, training: Any, has_norm: bool) -> Any:
    is_due = function is functional.dropout and training is True and type(p) is float and 0 < p < 1
    if is_due and is_plain(x) and (has_norm or x.numel() >= LEAST_WITHOUT_NORM) and fits_branch(x):
        return Dropped(x, p)
    return function(x, p=p, training=training)


@contextlib.contextmanager
def _our_masks(layer: nn.Dropout, has_norm: bool) -> Iterator[None]:
    def forward(input: Any) -> Any:
        return done(drop_by(functional.dropout, input, layer.p, layer.training, has_norm))

    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        vars(layer).pop("forward", None)


def drop(layer: Any, x: Any, has_norm: bool) -> Any:
    if not (_is_dropout(layer) and layer.training):
        return layer(x)
    if swap.is_bare(layer):
        return drop_by(functional.dropout, x, layer.p, True, has_norm)
    with _our_masks(layer, has_norm):
        return layer(x)


def _ending(definition: Any, is_tuple: bool) -> Any:
    """The only call of a child whose result is all that is returned, or the first of it."""
    body: list[Any] = [None, *definition.body]
    before, last = body[-2:]
    nodes, name = list(ast.walk(definition)), source.assigned(before)
    found = name and source.match("self.LAYER(X)", before.value)
    if not (name and found and [node for node in nodes if isinstance(node, ast.Return)] == [last]):
        return None
    if is_tuple != isinstance(last.value, ast.Tuple) or source.mentions(last, name) != 1:
        return None
    is_first = source.match("H", last.value.elts[0] if is_tuple else last.value, H=name)
    uses = sum(getattr(node, "attr", None) == found["LAYER"] for node in nodes)
    return before.value if is_first and uses == 1 else None


def _end(definition: Any, namespace: Any, is_tuple: bool, has_norm: bool) -> bool:
    call = _ending(definition, is_tuple)
    if call is not None:
        call.args = [call.func, *call.args, source.fill(str(has_norm), call)]
        call.func = source.fill("_apex_drop", call)
    return call is not None


@functools.lru_cache(maxsize=256)
def _last_name(forward: Any, is_tuple: bool) -> str | None:
    function = inspect.unwrap(forward)
    is_read = inspect.isfunction(function) and transformers.passes_result_on(forward)
    definition = source.definition_of(function) if is_read else None
    call = definition and _ending(definition, is_tuple)
    return call.func.attr if call else None


def _last_dropout(child: Any, is_tuple: bool) -> Any:
    """The one that gives the child its result, if a call runs nothing else but hooks."""
    if not isinstance(child, nn.Module) or has_own_forward(child):
        return None
    fusion, base = swap.fusion_of(child), swap.base_of(child)
    if base.__call__ is not nn.Module.__call__ or swap.class_forward(child) is not base.forward:
        return None
    if fusion and (fusion.original is not base.forward or not fusion.offers):
        return None
    for rule, offer in fusion.offers.items() if fusion else ():
        if isinstance(offer, Wrapper) or (isinstance(offer, Replacement) and rule not in _MLPS):
            return None
    layer = getattr(child, _last_name(base.forward, is_tuple) or "", None)
    return layer if _is_dropout(layer) else None


def _without_last(child: Any, rule: str, layer: nn.Module, args: Any) -> Any:
    """What an MLP hands to its last step, or None if its rule declines."""
    formula = formula_of(child) if len(args) == 1 and is_plain(args[0]) else None
    steps = formula and mlp_of(child, formula)
    if steps and steps.rest[-1:] == (layer,):
        with contextlib.suppress(Unproven):
            y = mlp.run(steps._replace(rest=steps.rest[:-1]), args[0])
            swap.count(child, rule)
            return y
    return None


def ask(child: Any, is_tuple: bool, has_norm: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Call `child`, which may leave its last dropout undone."""
    layer = _last_dropout(child, is_tuple)
    if layer is None or not layer.training:
        return child(*args, **kwargs)
    offers = getattr(swap.fusion_of(child), "offers", {})
    rule = next(iter(_MLPS.intersection(offers)), None)
    if rule and swap.is_bare(child) and not kwargs:
        y = _without_last(child, rule, layer, args)
        if y is not None:
            return drop(layer, y, has_norm)
    elif not rule and swap.is_bare(child):
        edits = (*swap.edits_of(offers), (_END, Edit(_end, (is_tuple, has_norm), (drop,))))
        copy, outcomes = swap.edited(swap.class_forward(child), edits)
        if copy is not None and _END in outcomes:
            return copy(child, *args, **kwargs)
    with _our_masks(layer, has_norm):
        return child(*args, **kwargs)


def _put_off(call: Any, is_tuple: bool, has_norm: bool, facts: tuple[Container[str], ...]) -> bool:
    """Let `call` give a `Dropped`, if it is a dropout or may end in one."""
    layers, rates, children = facts
    own = isinstance(call, ast.Call) and source.match("self.PART", call.func)
    if own and own["PART"] in children:
        call.args[:0] = [
            call.func,
            *(source.fill(str(flag), call) for flag in (is_tuple, has_norm)),
        ]
        call.func = source.fill("_apex_ask", call)
        return True
    found = source.match("FUNCTION(X, p=self.RATE, training=T)", call)
    if is_tuple or not (own or found) or any(isinstance(x, ast.Starred) for x in call.args):
        return False
    if found and found["RATE"] in rates:
        new = source.fill(f"_apex_drop_by(FUNCTION, X, self.RATE, T, {has_norm})", call, **found)
    elif own and own["PART"] in layers and source.match("F(X)", call):
        new = source.fill(f"_apex_drop(F, X, {has_norm})", call, F=call.func, X=call.args[0])
    else:
        return False
    call.func, call.args, call.keywords = new.func, new.args, []
    return True


def _sum_in(statement: Any) -> Any:
    """The sum with which an assignment begins, as a node and its two terms."""
    value = statement.value if isinstance(statement, (ast.Assign, ast.Return)) else None
    joined = source.match("_apex_normalize(NORM, *CALL)", value)
    value = joined["CALL"] if joined else value
    found = source.match("_apex_add(self, NORM, A, B)", value) or source.match("A + B", value)
    return found and (value, found["A"], found["B"])


def _join(definition: Any, block: list[Any], place: int, facts: Any) -> bool:
    found: Any = _sum_in(block[place]) or (None,)
    node, *terms = found
    before, has_norm = block[place - 1] if place else None, isinstance(node, ast.Call)
    target = (
        before.targets[0] if isinstance(before, ast.Assign) and not before.targets[1:] else None
    )
    is_tuple = isinstance(target, ast.Tuple)
    name: Any = target.elts[0] if is_tuple else target  # type: ignore[union-attr]
    if not terms or (not has_norm and source.may_need_strides(definition, block[place])):
        return False
    for branch, other in (terms, terms[::-1]):
        if not isinstance(other, ast.Name):
            continue
        is_named = isinstance(name, ast.Name) and source.match("H", branch, H=name)
        if is_named and other.id != name.id and source.is_dead(definition, block, place, name):
            is_changed = _put_off(before.value, is_tuple, has_norm, facts)  # type: ignore[union-attr]
        else:
            is_changed = _put_off(branch, False, has_norm, facts)
        if is_changed and not has_norm:
            total = source.fill("_apex_add_dropped(self, A, B)", node, A=terms[0], B=terms[1])
            source.replace(block[place], node, total)
        if is_changed:
            return True
    return False


def _rewrite(definition: Any, namespace: Any, *facts: Container[str]) -> bool:
    """`facts` name the module's dropouts, its rates, and the children that may end in a dropout."""
    places = [(block, at) for block in source.blocks(definition) for at in range(len(block))]
    return sum(_join(definition, block, at, facts) for block, at in places) > 0


def _may_end_in_dropout(child: nn.Module) -> bool:
    has_one = any(map(_is_dropout, child.children()))
    return has_one and any(_last_dropout(child, is_tuple) is not None for is_tuple in (False, True))


def _offer(module: nn.Module) -> Edit | None:
    rates = (name for name, p in vars(module).items() if "drop" in name and p and type(p) is float)
    facts = names_of(module, _is_dropout), frozenset(rates), names_of(module, _may_end_in_dropout)
    return Edit(_rewrite, facts, (drop, drop_by, ask, add_dropped)) if any(facts) else None


RULE = Rule(DROPOUT, _offer, [ADAPTIVE, ADD])
