"""Finds `norm(x) * (1 + scale) + shift` and `residual + gate * y` among a function's statements.

Each may be spread over two statements, and may widen its terms and cast its result.
"""

from __future__ import annotations

import ast
import copy
from typing import Any, Container, Iterator, NamedTuple

from apex._fuse.proof import source

_VIEWS = ("unsqueeze", "squeeze")


class Step(NamedTuple):
    """Statements that make a sum or a norm. The rest are expressions, or None."""

    statements: list[Any]
    norm: Any  # The module.
    terms: list[Any]  # A sum's three, or a norm's input, scale and shift.
    like: Any


def is_view(node: Any) -> bool:
    """Whether evaluating it earlier, or twice, changes nothing."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call) and getattr(part.func, "attr", None) not in _VIEWS:
            return False
        if isinstance(part, (ast.BinOp, ast.NamedExpr, ast.Lambda, ast.comprehension)):
            return False
    return not isinstance(node, (ast.Constant, ast.Starred))


def _is_local(node: Any) -> bool:
    """Whether it is a view that no call can rebind, as it could an attribute or a list's item."""
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute) and part.attr not in _VIEWS:
            return False
        if isinstance(part, ast.Subscript) and not any(
            isinstance(each, ast.Slice) for each in ast.walk(part.slice)
        ):
            return False
    return is_view(node)


def _is_safe(definition: Any, step: Step) -> bool:
    """The kernels save the terms themselves, and their results are contiguous."""
    last, saved = step.statements[-1], step.terms if step.norm else step.terms[1:]
    is_written = source.may_write_later(definition, last, *filter(None, saved))
    return not (is_written or source.may_need_strides(definition, last))


def bare(node: Any) -> Any:
    return (source.match("X.float()", node) or {"X": node})["X"]


def _both_ways(node: Any, operator: type) -> list[tuple[Any, Any]]:
    is_such = isinstance(node, ast.BinOp) and isinstance(node.op, operator)
    return [(node.left, node.right), (node.right, node.left)] if is_such else []


def _scale(node: Any) -> Any:
    """What `node` adds 1 to, with any index moved inside."""
    if isinstance(node, ast.Subscript):
        inner = _scale(node.value)
        return inner and ast.copy_location(ast.Subscript(inner, node.slice, node.ctx), node)
    ones = (b for a, b in _both_ways(node, ast.Add) if isinstance(a, ast.Constant) and a.value == 1)
    return next(ones, None)


def _norms(value: Any, like: Any, norms: Container[str]) -> Iterator[tuple[Any, list[Any]]]:
    shifted = [*_both_ways(value, ast.Add), (value, None)]
    ways = [
        (call, _scale(factor), shift)
        for product, shift in shifted
        for call, factor in _both_ways(product, ast.Mult)
        if _scale(factor)
    ]
    for call, scale, shift in [*ways, (value, None, None)]:
        found = source.match("self.NORM(X)", call)
        if found and found["NORM"] in norms:
            terms = [found["X"], scale, shift]
            gains = scale or (like and bare(terms[0]) is not terms[0])
            if gains and all(is_view(bare(term)) for term in filter(None, terms)):
                yield call.func, terms


def _sums(value: Any) -> Iterator[tuple[None, list[Any]]]:
    for residual, branch in _both_ways(value, ast.Add):
        for x, gate in _both_ways(branch, ast.Mult) if is_view(bare(residual)) else ():
            # The branch may be any call, which then runs first.
            is_plain = _is_local(residual) and _is_local(gate) and isinstance(x, ast.Call)
            if is_plain or (is_view(bare(x)) and is_view(bare(gate))):
                yield None, [residual, x, gate]
    for terms in _both_ways(value, ast.Add)[:1]:
        if all(isinstance(term, ast.Name) for term in terms):
            yield None, [*terms, None]


def _step(statements: list[Any], value: Any, norms: Container[str]) -> Step | None:
    cast = source.match("X.type_as(LIKE)", value) or source.match("X.to(LIKE.dtype)", value)
    value, like = (cast["X"], cast["LIKE"]) if cast else (value, None)
    found = next(_norms(value, like, norms), None) or next(_sums(value), None)
    return (
        Step(statements, found[0], found[1], like)
        if found and (not like or is_view(like))
        else None
    )


def is_whole(step: Any) -> bool:
    """Whether a sum has a gate, or a norm has a scale."""
    return bool(step and step.terms[2 if step.norm is None else 1])


def steps_in(definition: Any, block: list[Any], norms: Container[str]) -> list[Step]:
    steps: list[Step] = []
    for place, statement in enumerate(block):
        if not (isinstance(statement, ast.Return) or source.assigned(statement)):
            continue
        step = statement.value and _step([statement], statement.value, norms)
        is_free = place > 0 and not (steps and steps[-1].statements[-1] is block[place - 1])
        if is_free and not is_whole(step):
            value = source.inlined(definition, block, place)
            longer = value and _step(block[place - 1 : place + 1], value, norms)
            step = longer if is_whole(longer) else step
        steps += [step] if step and _is_safe(definition, step) else []
    return steps


def twins_in(definition: Any, block: list[Any], norms: Container[str]) -> Iterator[list[Step]]:
    """One norm that the next two statements modulate. Both steps begin with the norm's."""
    for place, (made, first, second) in enumerate(zip(block, block[1:], block[2:]), 2):
        name, target = source.assigned(made), source.assigned(first)
        if not (name and target and source.assigned(second)) or source.mentions(second, target):
            continue
        steps: list[Any] = []
        for statement in (first, second):
            uses = source.reads(statement, name)
            value = len(uses) == 1 and copy.deepcopy(statement.value, {id(uses[0]): made.value})
            steps.append(value and _step([made, statement], value, norms))
        norm = getattr(made.value, "func", name)
        are_such = all(is_whole(s) and s.norm is norm and _is_safe(definition, s) for s in steps)
        if are_such and source.is_dead(definition, block, place, name):
            yield steps


def joins(block: list[Any], total: Step, norm: Step, after: list[Step]) -> bool:
    """In autograd the norm no longer follows from the sum, so only a further sum may read that."""
    name = source.assigned(total.statements[-1])
    is_next = block.index(norm.statements[0]) == block.index(total.statements[-1]) + 1
    if not (name and is_next and total.norm is None and norm.norm is not None):
        return False
    others = [*norm.terms[1:], None if isinstance(norm.like, ast.Name) else norm.like]
    if getattr(bare(norm.terms[0]), "id", None) != name.id:
        return False
    if any(source.mentions(node, name) for node in filter(None, others)):
        return False
    rest = block[block.index(norm.statements[-1]) + 1 :]
    reader = next((each for each in rest if source.mentions(each, name)), None)
    if reader is None or source.match("H = H + Y", reader, H=name) is not None:
        return reader is not None and source.mentions(reader, name) == 2
    step = next((step for step in after if step.statements[-1] is reader), None)
    is_sum = step and step.norm is None and not source.mentions(step.terms[1], name)
    return bool(is_sum and getattr(source.assigned(reader), "id", None) == name.id)
