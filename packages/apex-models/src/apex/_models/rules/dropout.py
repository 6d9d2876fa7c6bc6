"""Moves dropout into the residual sum that follows it, and so into that sum's norm.

Where it is the last step of a child, as in GPT-2, the layer runs that child without it.
"""

from __future__ import annotations

import ast
import contextlib
from typing import Any, Container

from torch import nn
from torch.nn import functional

from apex._core.compat.modules import has_own_forward
from apex._fuse import swap
from apex._fuse.parts.mlp import formula_of, mlp_of
from apex._fuse.parts.norm import ADAPTIVE, ADD
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, Unproven, is_plain, names_of
from apex._fuse.rules import mlp
from apex._models.libraries import transformers
from apex._models.rules.residual import DROPOUT, Dropped, add_dropped

_END = "last dropout"
_MLPS = frozenset(rule.name for rule in mlp.RULES)


def _is_dropout(module: Any) -> bool:
    return type(module) is nn.Dropout and not module.inplace and 0 < module.p < 1


def drop(layer: Any, x: Any) -> Any:
    is_due = _is_dropout(layer) and layer.training and swap.is_bare(layer)
    return Dropped(x, layer.p) if is_due and is_plain(x) else layer(x)


def drop_by(function: Any, x: Any, p: Any, training: Any) -> Any:
    is_due = function is functional.dropout and training is True and type(p) is float and 0 < p < 1
    return Dropped(x, p) if is_due and is_plain(x) else function(x, p=p, training=training)


def _end(definition: Any, namespace: Any, is_tuple: bool) -> bool:
    """Put off a dropout whose result is all that is returned, or the first of it."""
    *_, before, last = None, *definition.body
    returns = [node for node in ast.walk(definition) if isinstance(node, ast.Return)]
    name = source.assigned(before)
    found = name and source.match("self.LAYER(X)", before.value)
    if not (name and found and returns == [last]):
        return False
    if is_tuple != isinstance(last.value, ast.Tuple) or source.mentions(last, name) != 1:
        return False
    if not source.match("H", last.value.elts[0] if is_tuple else last.value, H=name):
        return False
    before.value = source.fill("_apex_drop(self.LAYER, X)", before, **found)
    return True


_ENDS = [Edit(_end, (is_tuple,), (drop,)) for is_tuple in (False, True)]


def _run_mlp(child: Any, /, *args: Any, **kwargs: Any) -> Any:
    formula = formula_of(child) if len(args) == 1 and not kwargs and is_plain(args[0]) else None
    steps = formula and mlp_of(child, formula)
    if steps and steps.rest and _is_dropout(steps.rest[-1]):
        with contextlib.suppress(Unproven):
            y = mlp.run(steps._replace(rest=steps.rest[:-1]), args[0])
            swap.count(child, *swap.fusion_of(child).offers)  # type: ignore[union-attr]
            return drop(steps.rest[-1], y)
    return child(*args, **kwargs)


def _open_ended(child: Any, is_tuple: bool) -> Any:
    """A function that stands for the child's call, but may leave its last dropout undone."""
    fusion, base = swap.fusion_of(child), swap.base_of(child)
    offers = fusion.offers if fusion else {}
    if base.__call__ is not nn.Module.__call__ or swap.class_forward(child) is not base.forward:
        return None
    if fusion and fusion.original is not base.forward:
        return None
    if len(offers) == 1 and _MLPS.issuperset(offers):
        return None if is_tuple else _run_mlp
    is_edited = all(isinstance(offer, Edit) for offer in offers.values())
    if not (is_edited and transformers.passes_result_on(base.forward)):
        return None
    copy, outcomes = swap.edited(base.forward, (*swap.edits_of(offers), (_END, _ENDS[is_tuple])))
    return copy if _END in outcomes else None


def ask(child: Any, is_tuple: bool, /, *args: Any, **kwargs: Any) -> Any:
    is_open = isinstance(child, nn.Module) and child.training and swap.is_bare(child)
    function = _open_ended(child, is_tuple) if is_open and not has_own_forward(child) else None
    return function(child, *args, **kwargs) if function else child(*args, **kwargs)


def _put_off(call: Any, is_tuple: bool, facts: tuple[Container[str], ...]) -> bool:
    """Let `call` give a `Dropped`, if it is a dropout or may end in one."""
    layers, rates, children = facts
    own = isinstance(call, ast.Call) and source.match("self.PART", call.func)
    if own and own["PART"] in children:
        call.args[:0] = [call.func, source.fill(str(is_tuple), call)]
        call.func = source.fill("_apex_ask", call)
        return True
    found = source.match("FUNCTION(X, p=self.RATE, training=T)", call)
    if is_tuple or not (own or found) or any(isinstance(x, ast.Starred) for x in call.args):
        return False
    if found and found["RATE"] in rates:
        new = source.fill("_apex_drop_by(FUNCTION, X, self.RATE, T)", call, **found)
    elif own and own["PART"] in layers and source.match("F(X)", call):
        new = source.fill("_apex_drop(F, X)", call, F=call.func, X=call.args[0])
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
    node, *terms = _sum_in(block[place]) or (None,)
    before = block[place - 1] if place else None
    target = (
        before.targets[0] if isinstance(before, ast.Assign) and not before.targets[1:] else None
    )
    is_tuple = isinstance(target, ast.Tuple)
    name = target.elts[0] if is_tuple else target  # type: ignore[union-attr]
    for branch, other in (terms, terms[::-1]) if terms else ():
        if not isinstance(other, ast.Name):
            continue
        is_named = isinstance(name, ast.Name) and source.match("H", branch, H=name)
        if is_named and other.id != name.id and source.is_dead(definition, block, place, name):
            is_changed = _put_off(before.value, is_tuple, facts)  # type: ignore[union-attr]
        else:
            is_changed = _put_off(branch, False, facts)
        if is_changed and isinstance(node, ast.BinOp):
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
    return has_one and any(_open_ended(child, is_tuple) for is_tuple in (False, True))


def _offer(module: nn.Module) -> Edit | None:
    rates = (name for name, p in vars(module).items() if "drop" in name and p and type(p) is float)
    facts = names_of(module, _is_dropout), frozenset(rates), names_of(module, _may_end_in_dropout)
    return Edit(_rewrite, facts, (drop, drop_by, ask, add_dropped)) if any(facts) else None


RULE = Rule(DROPOUT, _offer, [ADAPTIVE, ADD])
