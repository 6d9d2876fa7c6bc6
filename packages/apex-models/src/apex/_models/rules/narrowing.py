"""Lets a norm write 16 bits where autocast would have it write fp32 for linear layers to narrow.

Their products get the same values, and the casts in both directions go. Each call checks that
nothing but such layers can read the result, in this module or in any that it is passed to.
"""

from __future__ import annotations

import ast
import inspect
import threading
from typing import Any, Container

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._core.compat.modules import CHILDREN, has_own_forward
from apex._fuse import swap
from apex._fuse.parts.linear import dense_of, has_rule, is_dense
from apex._fuse.parts.mlp import formula_of, mlp_of
from apex._fuse.parts.norm import KERNEL, is_fused_norm, norm_of
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, names_of, public
from apex._models.libraries import transformers
from apex._models.proof import readers
from apex._models.proof.readers import CALLER, HELPER, Reader, Readers

NAME, MODULATION = "narrow norm", "modulation"
_MOST_CALLS = 8  # Deep.


class _Waiting(threading.local):
    """A child that is being called, its parent, and the line that binds its results."""

    call: tuple[nn.Module, nn.Module, int] | None = None


_waiting = _Waiting()


def _is_called_plainly(module: Any) -> bool:
    is_usual = swap.base_of(module).__call__ is nn.Module.__call__
    return is_usual and swap.is_bare(module) and not has_own_forward(module)


def _narrows(layer: Any, cast: Any) -> bool:
    """Without a `cast`, whether it may do so later."""
    if cast is None or not isinstance(layer, nn.Module):
        return isinstance(layer, nn.Module) and is_dense(layer)
    dense = dense_of(layer, torch.float32, cast, False)
    return dense is not None and dense.compute is dense.result is cast


def _function_narrows(module: Any, function: Any, owner: int, slot: Any, *rest: Any) -> bool:
    if not transformers.passes_result_on(function):
        return False
    found = readers.of_argument(function, owner, slot)
    is_returned = found is None or any(reader.kind == CALLER for reader in found)
    return not is_returned and _all_narrow(module, function, found, *rest)


def _reader_narrows(module: Any, function: Any, reader: Reader, cast: Any, depth: int) -> bool:
    kind, name, slot, passes_module = reader
    shifted = slot + 1 if isinstance(slot, int) else slot
    if kind == CALLER:
        child, parent, line = _waiting.call or (None, None, 0)
        if child is not module:
            return False
        forward = swap.class_forward(parent)  # type: ignore[arg-type]
        return _all_narrow(parent, forward, readers.of_statement(forward, line, slot), cast, depth)
    if kind == HELPER:
        helper = inspect.unwrap(function).__globals__.get(name)
        return inspect.isfunction(helper) and _function_narrows(
            module, helper, 0, slot, cast, depth
        )
    called = getattr(module, name, None)
    if called is None or (slot == 0 and _narrows(called, cast)):  # A call of None would raise.
        return True
    if passes_module:  # A processor.
        call = type(called).__call__
        return inspect.isfunction(call) and _function_narrows(module, call, 1, shifted, cast, depth)
    if not (isinstance(called, nn.Module) and (cast is None or _is_called_plainly(called))):
        return False
    formula = formula_of(called) if slot == 0 else None
    mlp = formula and mlp_of(called, formula)
    if mlp:
        return all(_narrows(layer, cast) for layer in (mlp.first, mlp.up) if layer is not None)
    return _function_narrows(called, swap.class_forward(called), 0, shifted, cast, depth)


def _all_narrow(module: Any, function: Any, found: Readers, cast: Any, depth: int = 0) -> bool:
    if found is None or depth > _MOST_CALLS:
        return False
    return all(_reader_narrows(module, function, each, cast, depth + 1) for each in found)


def dtype_for(owner: nn.Module, made: Any, x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What may stand for `dtype`, in the result of a norm of `x`.

    `made` is that norm, or else the line of the statement that assigns the result.
    """
    cast = modes.autocast_dtype(x) if dtype is torch.float32 else None
    if cast is None or cast is dtype or not has_rule(owner, NAME):
        return dtype
    forward = swap.class_forward(owner)
    if isinstance(made, int):
        found = [readers.of_statement(forward, made)]
    else:
        names = [name for name, child in vars(owner)[CHILDREN].items() if child is made]
        found = [readers.of_child(forward, name) for name in names]
    is_narrow = found and all(_all_narrow(owner, forward, each, cast) for each in found)
    swap.count(owner, NAME, None if is_narrow else "more than linear layers may read its result")
    return cast if is_narrow else dtype


def narrow(owner: nn.Module, module: nn.Module, x: Any) -> Any:
    norm = norm_of(module, x)
    if norm is None:
        return module(x)
    weight, bias, shape, eps, centered, zero_centered, dtype = norm
    swap.count(module, "LayerNorm" if centered else "RMSNorm")
    dtype = dtype_for(owner, module, x, dtype)
    return public(KERNEL)(x, weight, bias, None, eps, centered, zero_centered, dtype, shape)


def receive(owner: nn.Module, line: int, child: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a child that modulates, and let it see who reads its results."""
    is_plain = isinstance(child, nn.Module) and _is_called_plainly(child)
    is_plain = is_plain and transformers.passes_result_on(swap.class_forward(child))
    outer, _waiting.call = _waiting.call, (child, owner, line) if is_plain else None
    try:
        return child(*args, **kwargs)
    finally:
        _waiting.call = outer


def _rewrite(definition: Any, namespace: Any, norms: Container[str], inner: Container[str]) -> bool:
    """`norms` are the children whose results may be narrow, and `inner` those that modulate."""
    changed = False
    for node in list(ast.walk(definition)):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple):
            call: Any = node.value
            own = isinstance(call, ast.Call) and source.match("self.CHILD", call.func)
            if own and own["CHILD"] in inner:
                call.args[:0] = [
                    *(source.fill(x, call) for x in ("self", str(node.lineno))),
                    call.func,
                ]
                call.func, changed = source.fill("_apex_receive", call), True
        found = source.match("self.NORM(X)", node)
        if found and found["NORM"] in norms and not isinstance(found["X"], ast.Starred):
            assert isinstance(node, ast.Call)
            node.args[:0] = [source.fill("self", node), node.func]
            node.func = source.fill("_apex_narrow", node)
        # Other rules' kernels ask `dtype_for` themselves.
        changed |= getattr(node, "id", "") in ("_apex_modulated", "_apex_sum_and_norm")
    return changed or bool(norms)


def _offer(module: nn.Module) -> Edit | None:
    forward, fused = swap.class_forward(module), names_of(module, is_fused_norm)
    inner = names_of(module, lambda child: has_rule(child, MODULATION))
    norms = [n for n in fused if _all_narrow(module, forward, readers.of_child(forward, n), None)]
    return Edit(_rewrite, (frozenset(norms), inner), (narrow, receive)) if fused or inner else None


RULE = Rule(NAME, _offer, [KERNEL])
