"""The modulated norms and gated sums of diffusion transformers, each in one launch, or both in one.

`norm(x) * (1 + scale) + shift` and `residual + gate * y` may be spread over two statements, and may
widen their terms and cast their result. The original statements stay, and run if no kernel fits.
"""

from __future__ import annotations

import ast
import functools
from typing import Any, Container, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from apex._fuse.parts.linear import has_rule
from apex._fuse.parts.norm import ADAPTIVE, ADD, Norm, fits_branch, is_fused_norm, norm_of
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, Unproven, is_plain, names_of, public, why_not_plain
from apex._fuse.swap import count
from apex._models.rules.narrowing import MODULATION as NAME
from apex._models.rules.narrowing import dtype_for

_MISFIT = "its norm has a hook, or its terms' shapes or dtypes are not our kernel's"
_VIEWS = ("unsqueeze", "squeeze")

# A term is a tensor, and whether the formula takes its `float()`.
# A sum is (residual, a factor, the other or None, the tensor whose dtype it is cast to or None).
# A norm is (module, its input, scale or None, shift or None, the same).


def _dtype(terms: Any, like: Any, *others: torch.dtype) -> torch.dtype:
    """That of a formula over these terms."""
    tensors = [term[0] for term in terms if term] + [like] * (like is not None)
    if not all(map(is_plain, tensors)):
        raise Unproven(why_not_plain(*tensors))
    if not all(t.is_floating_point() and t.element_size() in (2, 4) and t.dim() for t in tensors):
        raise Unproven(_MISFIT)
    if like is not None:
        return like.dtype  # type: ignore[no-any-return]
    dtypes = [torch.float32 if widened else t.dtype for t, widened in filter(None, terms)]
    return functools.reduce(torch.promote_types, (*dtypes, *others))


def _sum(residual: Any, first: Any, second: Any, like: Any) -> tuple[Any, ...]:
    """The branch, the residual, the gate and the dtype."""
    dtype = _dtype((residual, first, second), like)
    h, x, gate = residual[0], first[0], second and second[0]
    if x.shape != h.shape and gate is not None:
        x, gate = gate, x
    if x.shape != h.shape or x.device != h.device:
        raise Unproven(_MISFIT)
    return x, h, gate, dtype


def _folded(norm: Norm, scale: Tensor, shift: Any) -> tuple[Any, Any, bool]:
    """One weight and one bias for the norm's own and the modulation, and `zero_centered`."""
    if norm.weight is None and norm.bias is None:
        return scale, shift, True
    weight = gain = 1 + scale.float()
    if norm.weight is not None:
        weight = gain * (norm.weight.float() + 1 if norm.zero_centered else norm.weight)
    if norm.bias is not None:
        shift = gain * norm.bias if shift is None else gain * norm.bias + shift
    return weight, shift, False


def _norm(x: Tensor, given: Any, module: Any, scale: Any, shift: Any, like: Any) -> Any:
    """The kernel's weight, bias and options, for an input like `x` in the dtype `given`."""
    norm = norm_of(module, x if x.dtype is given else x.new_empty((1, x.shape[-1]), dtype=given))
    if norm is None or len(norm.shape) != 1 or norm.shape[0] != x.shape[-1]:
        raise Unproven(_MISFIT)
    options = {"eps": norm.eps, "centered": norm.centered}
    options.update(dtype=_dtype((scale, shift), like, norm.dtype))
    if scale is None:
        return norm.weight, norm.bias, {**options, "zero_centered_gamma": norm.zero_centered}
    if not fits_branch(x, scale[0], shift and shift[0]):
        raise Unproven(_MISFIT)
    weight, bias, zero_centered = _folded(norm, scale[0], shift and shift[0])
    return weight, bias, {**options, "zero_centered_gamma": zero_centered}


def gated_sum(owner: nn.Module, terms: Any) -> Any:
    try:
        x, residual, gate, dtype = _sum(*terms)
        if not fits_branch(x, gate):
            raise Unproven(_MISFIT)
    except Unproven as reason:
        count(owner, NAME, str(reason))
        return None
    count(owner, NAME)
    return public(ADD)(x, residual, gate=gate, dtype=dtype)


def modulated(owner: nn.Module, line: int, term: Any, norm: Any) -> Any:
    """`line` is that of the statement that takes the result."""
    try:
        weight, bias, options = _norm(term[0], _dtype([term], None), *norm)
        if not fits_branch(term[0], weight, bias):
            raise Unproven(_MISFIT)
    except Unproven as reason:
        count(owner, NAME, str(reason))
        return None
    count(owner, NAME)
    options["dtype"] = dtype_for(owner, line, term[0], options["dtype"])
    return public(ADAPTIVE)(term[0], weight, bias, **options)


def sum_and_norm(
    owner: nn.Module, line: int, terms: Any, widens: bool, norm: Any, keeps: bool
) -> Any:
    """The norm and the sum, or None. With `keeps`, the norm is cast to the dtype of the sum."""
    try:
        x, residual, gate, dtype = _sum(*terms)
        like = x.new_empty(1, dtype=dtype) if keeps else norm[-1]
        weight, bias, options = _norm(x, torch.float32 if widens else dtype, *norm[:-1], like)
    except Unproven:
        return None
    if not fits_branch(x, gate, weight, bias):
        return None
    count(owner, NAME, calls=2)
    options["dtype"] = dtype_for(owner, line, x, options["dtype"])
    return public(ADAPTIVE)(x, weight, bias, residual, gate=gate, sum_dtype=dtype, **options)


class Step(NamedTuple):
    """Statements that make a sum or a norm. The rest are expressions, or None."""

    statements: list[Any]
    norm: Any  # The module.
    terms: list[Any]  # A sum's three, or a norm's input, scale and shift.
    like: Any


def _is_view(node: Any) -> bool:
    """Whether evaluating it earlier, or twice, changes nothing."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call) and getattr(part.func, "attr", None) not in _VIEWS:
            return False
        if isinstance(part, (ast.BinOp, ast.NamedExpr, ast.Lambda, ast.comprehension)):
            return False
    return not isinstance(node, (ast.Constant, ast.Starred))


def _bare(node: Any) -> Any:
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
            gains = scale or (like and _bare(terms[0]) is not terms[0])
            if gains and all(_is_view(_bare(term)) for term in filter(None, terms)):
                yield call.func, terms


def _sums(value: Any) -> Iterator[tuple[None, list[Any]]]:
    for residual, branch in _both_ways(value, ast.Add):
        for x, gate in _both_ways(branch, ast.Mult) if _is_view(_bare(residual)) else ():
            # The branch may be any call, which then runs first. It could write to a widened term.
            is_plain = _is_view(residual) and _is_view(gate) and isinstance(x, ast.Call)
            if is_plain or (_is_view(_bare(x)) and _is_view(_bare(gate))):
                yield None, [residual, x, gate]
    for terms in _both_ways(value, ast.Add)[:1]:
        if all(isinstance(term, ast.Name) for term in terms):
            yield None, [*terms, None]


def _step(statements: list[Any], value: Any, norms: Container[str]) -> Step | None:
    cast = source.match("X.type_as(LIKE)", value) or source.match("X.to(LIKE.dtype)", value)
    value, like = (cast["X"], cast["LIKE"]) if cast else (value, None)
    found = next(_norms(value, like, norms), None) or next(_sums(value), None)
    return Step(statements, *found, like) if found and (not like or _is_view(like)) else None


def _is_whole(step: Any) -> bool:
    """Whether a sum has a gate, or a norm has a scale."""
    return bool(step and step.terms[2 if step.norm is None else 1])


def _steps(definition: Any, block: list[Any], norms: Container[str]) -> list[Step]:
    steps: list[Step] = []
    for place, statement in enumerate(block):
        if not (isinstance(statement, ast.Return) or source.assigned(statement)):
            continue
        step = statement.value and _step([statement], statement.value, norms)
        is_free = place > 0 and not (steps and steps[-1].statements[-1] is block[place - 1])
        if is_free and not _is_whole(step):
            value = source.inlined(definition, block, place)
            longer = value and _step(block[place - 1 : place + 1], value, norms)
            step = longer if _is_whole(longer) else step
        steps += [step] if step else []
    return steps


def _joins(block: list[Any], total: Step, norm: Step, after: list[Step]) -> bool:
    """In autograd the norm no longer follows from the sum, so only a further sum may read that."""
    name = source.assigned(total.statements[-1])
    is_next = block.index(norm.statements[0]) == block.index(total.statements[-1]) + 1
    if not (name and is_next and total.norm is None and norm.norm is not None):
        return False
    others = [*norm.terms[1:], None if isinstance(norm.like, ast.Name) else norm.like]
    if getattr(_bare(norm.terms[0]), "id", None) != name.id:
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


def _tuple(place: Any, *nodes: Any) -> Any:
    parts = [node if isinstance(node, ast.AST) else ast.Constant(node) for node in nodes]
    return ast.fix_missing_locations(ast.copy_location(ast.Tuple(parts, ast.Load()), place))


def _terms(nodes: list[Any]) -> list[Any]:
    return [node and _tuple(node, _bare(node), _bare(node) is not node) for node in nodes]


def _hoisted(step: Step) -> list[Any]:
    """Statements that give a name to a branch that is a call, here and in the original."""
    call = step.terms[1]
    if step.norm is not None or _is_view(_bare(call)):
        return []
    name = source.fill("NAME", call, NAME=f"_apex_branch_{call.lineno}")
    for statement in step.statements:
        source.replace(statement, call, name)
    step.terms[1] = name
    return [source.fill("NAME = CALL", call, NAME=name, CALL=call)]


def _guarded(call: Any, fused: list[Any], original: list[Any]) -> list[Any]:
    test = source.fill("if _apex_fused is None: pass", original[0])
    test.body, test.orelse = original, fused
    return [source.fill("_apex_fused = CALL", original[0], CALL=call), test]


def _taking(step: Step, value: str) -> Any:
    last = step.statements[-1]
    template = f"return {value}" if isinstance(last, ast.Return) else f"NAME = {value}"
    return source.fill(template, last, NAME=source.assigned(last))


def _alone(step: Step) -> list[Any]:
    first, terms = step.statements[0], _terms(step.terms)
    if step.norm is not None:
        norm = _tuple(first, step.norm, *terms[1:], step.like)
        template = f"_apex_modulated(self, {step.statements[-1].lineno}, X, NORM)"
        call = source.fill(template, first, X=terms[0], NORM=norm)
    elif _is_whole(step):
        call = source.fill(
            "_apex_gated_sum(self, SUM)", first, SUM=_tuple(first, *terms, step.like)
        )
    else:
        return step.statements
    return _guarded(call, [_taking(step, "_apex_fused")], step.statements)


def _together(total: Step, norm: Step) -> list[Any]:
    first, x = total.statements[0], norm.terms[0]
    keeps = getattr(norm.like, "id", None) == _bare(x).id
    holes = {
        "SUM": _tuple(first, *_terms(total.terms), total.like),
        "NORM": _tuple(first, norm.norm, *_terms(norm.terms[1:]), None if keeps else norm.like),
    }
    line, widens = norm.statements[-1].lineno, _bare(x) is not x
    template = f"_apex_sum_and_norm(self, {line}, SUM, {widens}, NORM, {keeps})"
    fused = [_taking(total, "_apex_fused[1]"), _taking(norm, "_apex_fused[0]")]
    return _guarded(source.fill(template, first, **holes), fused, [*_alone(total), *_alone(norm)])


def _rewrite(definition: Any, namespace: Any, norms: Container[str], inside: bool) -> bool:
    """`inside` tells whether a child modulates. Elsewhere a product in a sum is seldom a gate."""
    found = [(block, _steps(definition, block, norms)) for block in source.blocks(definition)]
    if not (inside or any(step.norm and _is_whole(step) for _, steps in found for step in steps)):
        return False
    plans, changed = [], False
    for block, steps in found:
        while steps:
            is_pair = len(steps) > 1 and _joins(block, steps[0], steps[1], steps[2:])
            plans.append((block, steps[: 1 + is_pair]))
            steps = steps[1 + is_pair :]
    for block, steps in plans:
        start, stop = block.index(steps[0].statements[0]), block.index(steps[-1].statements[-1])
        new = [*_hoisted(steps[0]), *(_together(*steps) if steps[1:] else _alone(steps[0]))]
        changed |= new != block[start : stop + 1]
        block[start : stop + 1] = new
    return changed


def _offer(module: nn.Module) -> Edit | None:
    norms = names_of(module, is_fused_norm)
    inside = any(has_rule(child, NAME) for child in module.children())
    helpers = gated_sum, modulated, sum_and_norm
    return Edit(_rewrite, (norms, inside), helpers) if norms or inside else None


RULE = Rule(NAME, _offer, [ADAPTIVE, ADD])
