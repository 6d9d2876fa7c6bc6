"""Runs the linear layers that a module calls on our kernels, where that is faster.

A trained bias gets its gradient from our kernel. Three layers that share their input, as q, k and v
do, become one autograd node. Each call takes its result only if it still has the same module and
the same, unchanged tensor.
"""

from __future__ import annotations

import ast
from typing import Any, Collection, Container, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._core.compat.tensors import version_of
from apex._fuse.parts.linear import (
    Dense,
    dense_of,
    fit_one_node,
    formatted_linear_of,
    in_dtype,
    is_dense,
    linear_of,
    needs_no_backward,
    stored,
)
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, Unproven, is_plain, names_of, public, why_not_plain
from apex._fuse.swap import count
from apex._models.libraries.diffusers import PROCESSOR
from apex._models.libraries.transformers import has_head

JOINT, _BIAS = "joint projections", "bias gradients"
THREE, _ONE = "apex.fused_dense:fused_projections", "apex.fused_dense:fused_dense_function"
# Our node costs 45 us more host time than PyTorch's, which only a large output pays for.
LEAST_OUTPUT = 2**22
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension)


def project(owner: nn.Module, layer: nn.Module, x: Any) -> Any:
    linear = formatted_linear_of(layer) if torch.is_grad_enabled() and is_plain(x) else None
    if linear is None or linear.bias is None or not linear.bias.requires_grad:
        reason = "no plain layer's bias gets a gradient" if is_plain(x) else why_not_plain(x)
    elif x.shape[:-1].numel() * len(linear.bias) < LEAST_OUTPUT:
        reason = "its output is too small to gain"
    else:
        count(owner, _BIAS)
        return public(_ONE)(x, linear.weight, linear.bias, transposed=linear.transposed)
    count(owner, _BIAS, reason)
    return layer(x)


class Shared(NamedTuple):
    """The results of some layers for `x`, as that was at `version`."""

    x: Tensor
    version: int
    results: dict[nn.Module, Tensor]  # Those that no call has taken yet.


def _is_trained(layer: Dense) -> bool:
    if layer.a is not None and layer.a.requires_grad:
        return True
    weight = stored(layer.weight)
    return isinstance(weight, Tensor) and weight.requires_grad


def _joined(x: Any, layers: Sequence[nn.Module]) -> Any:
    if not is_plain(x):
        raise Unproven(why_not_plain(x))
    # A pass that checkpointing repeats must draw its dropout's masks in the same order both times.
    if needs_no_backward() or x.is_inference():
        raise Unproven("gradients are off, so there is nothing to gain")
    dtype, cast = x.dtype, modes.autocast_dtype(x)
    found: Any = [dense_of(layer, dtype, cast, False) for layer in layers]
    if not fit_one_node(found):
        raise Unproven(
            "one of its layers has a hook, computes in another dtype, or is neither plain, "
            "four-bit nor plain LoRA"
        )
    if not any(map(_is_trained, found)):  # PyTorch's layers then do not keep x for backward.
        raise Unproven("none of its layers is trained")
    given = [layer[:2] if layer.a is None else layer[:6] for layer in found]
    results = public(THREE)(in_dtype(x, found[0].compute), given)
    return [in_dtype(y, layer.result) for y, layer in zip(results, found)]


def share(owner: nn.Module, x: Any, *layers: nn.Module) -> Shared | None:
    try:
        results = _joined(x, layers)
    except Unproven as reason:
        count(owner, JOINT, str(reason))
        return None
    count(owner, JOINT)
    return Shared(x, version_of(x), dict(zip(layers, results)))


def take(layer: nn.Module, x: Any, shared: Shared | None) -> Any:
    if shared and shared.x is x and shared.version == version_of(x) and layer in shared.results:
        return shared.results.pop(layer)
    return layer(x)


def _only_call(statement: Any, layers: Container[str]) -> tuple[ast.Call, str, str] | None:
    """The call of one of `layers` on a name, which an assignment always makes, and both names."""
    parts = list(ast.walk(statement)) if isinstance(statement, ast.Assign) else []
    if any(isinstance(part, _CONDITIONAL) for part in parts):
        return None
    calls: list[Any] = [
        (part, found["LAYER"], found["X"].id)
        for part in parts
        for found in [source.match("self.LAYER(X)", part)]
        if found and found["LAYER"] in layers and isinstance(found["X"], ast.Name)
    ]
    return calls[0] if len(calls) == 1 else None


def _up_to_three_calls(block: list[Any], layers: Container[str]) -> list[Any]:
    """The assignments from a first call to the third. Those between may reshape a result."""
    steps, calls = [], 0
    for step in block:
        calls += _only_call(step, layers) is not None
        if not (calls and isinstance(step, ast.Assign)):
            break
        steps.append(step)
        if calls == 3:
            return steps
    return []


def join_three(definition: ast.FunctionDef, layers: Container[str], crossing: bool) -> bool:
    """`layers` are the names of the module's linear layers, with or without adapters.

    With `crossing`, k and v may read another name than q, and are joined if it is the same tensor.
    """
    changed = False
    for block in source.blocks(definition):
        for place in reversed(range(len(block) - 2)):
            steps = _up_to_three_calls(block[place:], layers)
            statements = [step for step in steps if _only_call(step, layers)]
            found = [call for call in (_only_call(s, layers) for s in statements) if call]
            names, inputs = [layer for _, layer, _ in found], [x for _, _, x in found]
            if len(set(names)) != 3 or len(set(inputs[crossing:])) != 1:
                continue
            holes = {
                "X": inputs[0],
                "Y": inputs[1],
                "SHARED": f"_apex_shared_{statements[0].lineno}",
            }
            rebound = [target for statement in steps[:-1] for target in statement.targets]
            if any(source.mentions(target, ast.Name(x)) for target in rebound for x in inputs):
                continue
            for statement, (call, layer, x) in zip(statements, found):
                template = "_apex_take(self.LAYER, OWN, SHARED)"
                taken = source.fill(template, call, LAYER=layer, OWN=x, **holes)
                source.replace(statement, call, taken)
            template = "SHARED = _apex_share(self, X, self.Q, self.K, self.V)"
            template += " if X is Y else None" * (inputs[0] != inputs[1])
            block.insert(
                place, source.fill(template, statements[0], **dict(zip("QKV", names)), **holes)
            )
            changed = True
    return changed


def _join_chosen(definition: ast.FunctionDef, layers: Container[str]) -> bool:
    """For attention whose k and v read either another argument or else the input of q."""
    body, nodes = definition.body, list(ast.walk(definition))
    arguments = {each.arg for each in definition.args.args}
    arguments -= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    calls = [(node, call) for node in nodes for call in [_only_call(node, layers)] if call]
    for found in filter(None, (source.match("X = OTHER if TEST else OWN", each) for each in body)):
        x, other, own = (getattr(found[hole], "id", None) for hole in ("X", "OTHER", "OWN"))
        queries, keys = ([pair for pair in calls if pair[1][2] == name] for name in (own, x))
        if not ({other, own} <= arguments and len(queries) == 1 and len(keys) == 2):
            continue
        for statement, (call, layer, name) in (*queries, *keys):
            template = "_apex_take(self.LAYER, X, _apex_chosen)"
            source.replace(statement, call, source.fill(template, call, LAYER=layer, X=name))
        names = dict(zip("QKV", (layer for _, (_, layer, _) in (*queries, *keys))))
        template = (
            "_apex_chosen = _apex_share(self, X, self.Q, self.K, self.V) if Y is None else None"
        )
        body.insert(0, source.fill(template, queries[0][0], X=own, Y=other, **names))
        return True
    return False


def _join(definition: ast.FunctionDef, namespace: Any, layers: Collection[str], name: str) -> bool:
    changed = join_three(definition, layers, crossing=False) or _join_chosen(definition, layers)
    if not changed and "Attention" in name and len(layers) > 2:  # A name decides only the report.
        raise Unproven("its projections stay apart, since no three in a row read the same input")
    return changed


def _route(definition: ast.FunctionDef, namespace: Any, biased: Container[str]) -> bool:
    """`biased` are the names of the module's linear layers that train a bias."""
    changed = False
    for call in list(ast.walk(definition)):
        found = source.match("self.LAYER(X)", call)
        if found and found["LAYER"] in biased and not isinstance(found["X"], ast.Starred):
            assert isinstance(call, ast.Call)
            call.args = [source.fill("self", call), call.func, *call.args]
            call.func = source.fill("_apex_project", call)
            changed = True
    return changed


def _offer_joint(module: nn.Module) -> Edit | None:
    layers = names_of(module, is_dense)
    name = "" if hasattr(module, PROCESSOR) else type(module).__name__
    return Edit(_join, (layers, name), (share, take)) if layers else None


def _trains_bias(layer: nn.Module) -> bool:
    linear = linear_of(layer)
    return linear is not None and linear.bias is not None and linear.bias.requires_grad


def _offer_bias(module: nn.Module) -> Edit | None:
    # A model's head is left to the rule for the loss.
    biased = () if has_head(module) else names_of(module, _trains_bias)
    return Edit(_route, (biased,), (project,)) if biased else None


RULES = (Rule(JOINT, _offer_joint, [THREE]), Rule(_BIAS, _offer_bias, [_ONE]))
