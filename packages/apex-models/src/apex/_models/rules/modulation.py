"""The modulated norms and gated sums of diffusion transformers, each in one launch, or both in one.

The original statements stay, and run if no kernel fits.
"""

from __future__ import annotations

import ast
import functools
from typing import Any, Container

import torch
from torch import Tensor, nn

from apex._fuse.parts.linear import has_rule
from apex._fuse.parts.norm import ADAPTIVE, ADD, Norm, fits_branch, is_fused_norm, norm_of
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, Unproven, is_plain, names_of, public, why_not_plain
from apex._fuse.swap import count
from apex._models.proof.modulation import Step, bare, is_view, is_whole, joins, steps_in, twins_in
from apex._models.rules.narrowing import MODULATION as NAME
from apex._models.rules.narrowing import dtype_for

_MISFIT = "its norm has a hook, or its terms' shapes or dtypes are not our kernel's"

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
    dtype = _dtype((scale, shift), like, norm.dtype)
    options = {"eps": norm.eps, "centered": norm.centered, "dtype": dtype}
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
        norm = (*norm[:-1], x.new_empty(1, dtype=dtype)) if keeps else norm
        weight, bias, options = _norm(x, torch.float32 if widens else dtype, *norm)
    except Unproven:
        return None
    if not fits_branch(x, gate, weight, bias):
        return None
    count(owner, NAME, calls=2)
    options["dtype"] = dtype_for(owner, line, x, options["dtype"])
    return public(ADAPTIVE)(x, weight, bias, residual, gate=gate, sum_dtype=dtype, **options)


def _tuple(place: Any, *nodes: Any) -> Any:
    parts: Any = [node if isinstance(node, ast.AST) else ast.Constant(node) for node in nodes]
    return ast.fix_missing_locations(ast.copy_location(ast.Tuple(parts, ast.Load()), place))


def _terms(nodes: list[Any]) -> list[Any]:
    return [node and _tuple(node, bare(node), bare(node) is not node) for node in nodes]


def _hoisted(step: Step) -> list[Any]:
    """Statements that give a name to a branch that is a call, here and in the original."""
    call = step.terms[1]
    if step.norm is not None or is_view(bare(call)):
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


def _modulating(step: Step) -> Any:
    first, terms = step.statements[0], _terms(step.terms)
    template = f"_apex_modulated(self, {step.statements[-1].lineno}, X, NORM)"
    norm = _tuple(first, step.norm, *terms[1:], step.like)
    return source.fill(template, first, X=terms[0], NORM=norm)


def _alone(step: Step) -> list[Any]:
    first = step.statements[0]
    if step.norm is not None:
        call = _modulating(step)
    elif is_whole(step):
        terms = _tuple(first, *_terms(step.terms), step.like)
        call = source.fill("_apex_gated_sum(self, SUM)", first, SUM=terms)
    else:
        return step.statements
    return _guarded(call, [_taking(step, "_apex_fused")], step.statements)


def _twice(first: Step, second: Step) -> list[Any]:
    """Normalizing again costs less than writing the plain norm and reading it twice."""
    made, fused = (
        first.statements[0],
        [_taking(first, "_apex_first"), _taking(second, "_apex_fused")],
    )
    call = source.fill("None if _apex_first is None else CALL", made, CALL=_modulating(second))
    start = source.fill("_apex_first = CALL", made, CALL=_modulating(first))
    return [start, *_guarded(call, fused, [*first.statements, second.statements[-1]])]


def _together(total: Step, norm: Step) -> list[Any]:
    first, x = total.statements[0], norm.terms[0]
    keeps = getattr(norm.like, "id", None) == bare(x).id
    holes = {
        "SUM": _tuple(first, *_terms(total.terms), total.like),
        "NORM": _tuple(first, norm.norm, *_terms(norm.terms[1:]), None if keeps else norm.like),
    }
    line, widens = norm.statements[-1].lineno, bare(x) is not x
    template = f"_apex_sum_and_norm(self, {line}, SUM, {widens}, NORM, {keeps})"
    fused = [_taking(total, "_apex_fused[1]"), _taking(norm, "_apex_fused[0]")]
    return _guarded(source.fill(template, first, **holes), fused, [*_alone(total), *_alone(norm)])


def _rewrite(definition: Any, namespace: Any, norms: Container[str], inside: bool) -> bool:
    """`inside` tells whether a child modulates. Elsewhere a product in a sum is seldom a gate."""
    plans: list[Any] = []
    for block in source.blocks(definition):
        steps, twins = steps_in(definition, block, norms), list(twins_in(definition, block, norms))
        plans += [(block, pair, _twice) for pair in twins]
        taken = [statement for pair in twins for step in pair for statement in step.statements]
        steps = [step for step in steps if not any(each in taken for each in step.statements)]
        while steps:
            is_pair = len(steps) > 1 and joins(block, steps[0], steps[1], steps[2:])
            plans.append((block, steps[: 1 + is_pair], _together if is_pair else _alone))
            steps = steps[1 + is_pair :]
    if not (inside or any(step.norm and is_whole(step) for plan in plans for step in plan[1])):
        return False
    changed = False
    for block, steps, write in plans:
        start, stop = block.index(steps[0].statements[0]), block.index(steps[-1].statements[-1])
        new = [*_hoisted(steps[0]), *write(*steps)]
        changed |= new != block[start : stop + 1]
        block[start : stop + 1] = new
    return changed


def _offer(module: nn.Module) -> Edit | None:
    norms = names_of(module, is_fused_norm)
    inside = any(has_rule(child, NAME) for child in module.children())
    helpers = gated_sum, modulated, sum_and_norm
    return Edit(_rewrite, (norms, inside), helpers) if norms or inside else None


RULE = Rule(NAME, _offer, [ADAPTIVE, ADD])
