"""Sends a module's call of transformers' attention through us.

A packed batch then needs no copies of grouped keys, and a layer that is recomputed can keep
attention's result.
"""

from __future__ import annotations

import ast
import functools
from typing import Any, Callable

from torch import Tensor, nn
from torch.nn import functional

from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, Unproven
from apex._fuse.swap import count
from apex._models.libraries import transformers
from apex._models.rules import sinks
from apex._models.rules.attention_plans import without_new_plans
from apex._models.tower.memory import kept
from apex._models.tower.packing.batch import Batch, or_absent, sdpa_arguments

_NAME = "attention over lengths"


class _Queries:
    """Stands for the queries. All that can be done with them is attention without a mask."""

    def __init__(self, q: Tensor, batch: Batch) -> None:
        self.shape, self.q, self.batch = q.shape, q, batch

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            queries, k, v, mask, *options = sdpa_arguments(*args, **(kwargs or {}))
            if mask is None:
                return queries.batch.attend(queries.q, k, v, *options)
        raise Unproven("a layer's attention adds a bias of its own")


def attend_packed(
    sdpa: Any, module: Any, q: Any, k: Any, v: Any, batch: Batch, options: dict[str, Any]
) -> Any:
    return kept.attention(lambda: sdpa(module, _Queries(q, batch), k, v, None, **options), q, k, v)


def _with_sinks(found: sinks.Sinks, interface: Any, module: Any, given: Any, options: Any) -> Any:
    is_packed = isinstance(given[3], Batch)
    try:
        if not is_packed:
            count(module, _NAME, "the batch is not packed")
            sinks.check_masked(module, found, given, options)
    except Unproven as reason:
        count(module, sinks.NAME, str(reason))
        return interface(module, *given, **options)
    count(module, _NAME, calls=is_packed)
    count(module, sinks.NAME)
    route = found.packed if is_packed else found.masked
    return kept.attention(lambda: route(*given), *given[:3])


def attend(
    interface: Callable[..., Any], module: Any, q: Any, k: Any, v: Any, mask: Any, /, **options: Any
) -> Any:
    is_sdpa, mask = transformers.is_sdpa(interface), or_absent(mask)
    found = None if is_sdpa else sinks.sinks_of(interface, module, q, k, options)
    if found is not None:
        return _with_sinks(found, interface, module, (q, k, v, mask), options)
    if not isinstance(mask, Batch):
        count(module, _NAME, "the batch is not packed, so the model's own attention serves it")
    elif is_sdpa:
        count(module, _NAME)
        return attend_packed(interface, module, q, k, v, mask, options)
    else:
        raise Unproven('its attention is not PyTorch\'s; use attn_implementation="sdpa"')
    if not is_sdpa:
        return interface(module, q, k, v, mask, **options)
    call = functools.partial(interface, module, q, k, v, mask, **options)
    if mask is None:
        call = functools.partial(without_new_plans, call, module, q, k)
    return kept.attention(call, q, k, v)


def _rewrite(definition: ast.FunctionDef, namespace: Any, name: str) -> bool:
    changed = False
    for call in list(ast.walk(definition)):
        if isinstance(call, ast.Call) and not any(isinstance(a, ast.Starred) for a in call.args):
            first = call.keywords[:1] if len(call.args) == 4 else []
            moved = [each.value for each in first if each.arg == transformers.MASK_ARGUMENT]
            bare = ast.Call(call.func, [*call.args, *moved], [])
            if source.match("attention_interface(self, Q, K, V, MASK)", bare):
                call.func, call.args = source.fill("_apex_attend", call), [call.func, *bare.args]
                del call.keywords[: len(moved)]
                changed = True
    calls = {getattr(n, "attr", getattr(n, "id", "")) for n in ast.walk(definition)}
    # A name decides only what is reported.
    if not changed and "Attention" in name and calls & {"attention_interface", "bmm", "matmul"}:
        raise Unproven("it computes attention in a way of its own")
    return changed


def _offer(module: nn.Module) -> Edit | None:
    is_composite = next(module.children(), None) is not None
    return Edit(_rewrite, (type(module).__name__,), (attend,)) if is_composite else None


RULE = Rule(_NAME, _offer)
