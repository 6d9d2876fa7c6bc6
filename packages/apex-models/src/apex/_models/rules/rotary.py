"""Gives an attention module one launch for its rotary embedding, and for the norms of q and k."""

from __future__ import annotations

import ast
import functools
import re
from typing import Any, Container, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._fuse.parts.norm import Norm, is_fused_norm, norm_of
from apex._fuse.proof import source
from apex._fuse.proof.symbolic import CONSTANTS
from apex._fuse.rule import Edit, Rule, Unproven, is_plain, names_of, public, why_not_plain
from apex._fuse.swap import count
from apex._models.libraries.kernels import unwrapped
from apex._models.proof.channels import Blank
from apex._models.proof.rotation import Rotation, Table, can_rotate, rotation_of

NAME = "rotary embedding"
KERNEL = "apex.transformer.functional:fused_apply_rotary_pos_emb_qk"
_ROTATING = re.compile("apply.*(rotary|rope)")  # A name decides only what is reported.
_MISFIT = "its function, or the shapes or dtypes of its tables, are not our kernel's"


class Pending(NamedTuple):
    """`module(x)`, which is a norm, put off until the rotation."""

    module: nn.Module
    norm: Norm
    x: Tensor

    def transpose(self, *dims: int) -> Pending:
        return Pending(self.module, self.norm, self.x.transpose(*dims))


def put_off(module: nn.Module, x: Any) -> Any:
    norm = norm_of(module, x)
    if norm is None or norm.centered or norm.weight is None or norm.bias is not None:
        return module(x)
    return Pending(module, norm, x) if x.dim() in (3, 4) and len(norm.shape) == 1 else module(x)


def _done(value: Any) -> Any:
    return value.module(value.x) if type(value) is Pending else value


@functools.lru_cache(maxsize=256)
def _blank(shape: torch.Size, dtype: torch.dtype) -> Blank:
    return Blank(len(shape), shape[-1] if shape else 0, dtype)


def described(values: Any, tensors: list[Any]) -> tuple[Any, ...]:
    """The values as a proof takes them. Their tensors, pending or not, go into `tensors`."""
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Pending:
            tensors.append(value)
            value = _blank(value.x.shape, value.norm.dtype)
        elif is_plain(value):
            tensors.append(value)
            value = _blank(value.shape, value.dtype)
        elif kind is tuple or kind is list:
            value = described(value, tensors)
        elif kind not in CONSTANTS:
            raise Unproven(why_not_plain(value))
        found.append(value)
    return tuple(found)


def _is_cast_back(dtype: torch.dtype, q: Tensor) -> bool:
    """Whether results in the dtype of `q` will do, where PyTorch's would be promoted to `dtype`.

    Under autocast, attention casts fp32 queries and keys back.
    """
    return dtype is torch.float32 and modes.autocast_dtype(q) is q.dtype


def _entries(table: Table, tensors: Sequence[Any]) -> Tensor:
    found: Tensor = tensors[table.place]
    if type(found) is Pending or found.requires_grad:
        raise Unproven("its tables get a gradient")
    if table.entries is not None:
        if found.is_complex():
            found = torch.view_as_real(found.resolve_conj()).flatten(-2)
        found = found[..., table.entries]
    return -found if table.negated else found


def _norms(heads: Sequence[Any]) -> dict[str, Any]:
    """The kernel's arguments for those that are pending."""
    q, k = heads[0], heads[-1]
    if type(q) is not type(k) or q.norm[3:] != k.norm[3:] or q.x.dtype is not k.x.dtype:
        raise Unproven(_MISFIT)
    if q.norm.weight.dtype is not k.norm.weight.dtype:
        raise Unproven(_MISFIT)
    weights = {"q_weight": q.norm.weight, "k_weight": k.norm.weight if heads[1:] else None}
    return {**weights, "eps": q.norm.eps, "zero_centered": q.norm.zero_centered}


@functools.lru_cache(maxsize=256)
def _positions(axes: tuple[int, ...], q: Any, k: Any, cos: Any, sin: Any) -> tuple[int, bool]:
    """From the shapes: the axis of the positions or 0, and whether the tables have one of heads."""
    along, has_heads = axes[-1], axes[-2:] == (1, 2)
    if has_heads and cos[-3] != 1:
        along = 1
    leading = list(cos[:-1])
    if has_heads and leading.pop(-along) != 1:
        return 0, False
    fits = cos == sin and (k[0], k[along]) == (q[0], q[along]) and leading[-1] == q[along]
    return along if fits and leading[:-1] in ([], [1], [q[0]]) else 0, has_heads


def _launch(rotation: Rotation, tensors: Sequence[Any]) -> Any:
    rotated, returns, dtype, of_cos, of_sin, axes, options = rotation
    q, k = tensors[0], tensors[rotated - 1]
    if type(q) is Pending or type(k) is Pending:
        options = {**options, **_norms(tensors[:rotated])}
        q, k = q.x, k.x
    cos, sin, has_batch = _entries(of_cos, tensors), _entries(of_sin, tensors), q.dim() == 4
    if not has_batch:
        q, k, axes = q[None], k[None], tuple([at + 1 for at in axes])
    along, has_heads = _positions(axes, q.shape, k.shape, cos.shape, sin.shape)
    given, table = q.dtype, cos.dtype
    if not (
        along
        and given.is_floating_point
        and table is sin.dtype
        and (table is given or table is torch.float32)
        and (dtype is given or _is_cast_back(dtype, q))
        and q.get_device() == k.get_device() == cos.get_device() == sin.get_device()
    ):
        raise Unproven(_MISFIT)
    if has_heads:
        cos, sin = cos.squeeze(-1 - along), sin.squeeze(-1 - along)
    results = public(KERNEL)(
        q, k if rotated == 2 else None, cos, sin, heads_dim=3 - along, **options
    )
    if not has_batch:
        results = tuple([y if y is None else y.squeeze(0) for y in results])
    if returns is None or returns == (True, True):
        return results if returns else results[0]
    left = iter(results)
    return tuple([next(left) if is_given else None for is_given in returns])


def rotate(layer: nn.Module, called: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`called(*args, **kwargs)`, by our kernel if that is a rotation. `args` may be pending."""
    tensors: list[Any] = []
    try:
        arguments = described((*args, *kwargs.values()), tensors)
        rotation = rotation_of(unwrapped(called, layer), arguments, tuple(kwargs))
        if rotation is None:
            raise Unproven(_MISFIT)
        results = _launch(rotation, tensors)
    except Unproven as reason:
        why = str(reason)
    else:
        count(layer, NAME)
        return results
    if Pending in map(type, args):
        return rotate(layer, called, *map(_done, args), **kwargs)
    count(layer, NAME, why)
    return called(*args, **kwargs)


def is_rotation(call: Any, namespace: dict[str, Any]) -> bool:
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        return False
    nodes = [*call.args, *(keyword.value for keyword in call.keywords)]
    arguments = [
        node.value if isinstance(node, ast.Constant) else ...
        for node in nodes
        for _ in range(2 if isinstance(node, ast.Starred) else 1)
    ]
    keywords = tuple(keyword.arg or "" for keyword in call.keywords)
    return can_rotate(unwrapped(namespace.get(call.func.id)), arguments, keywords)


def _rewrite(definition: ast.FunctionDef, namespace: dict[str, Any], norms: Container[str]) -> bool:
    calls: list[Any] = [node for node in ast.walk(definition) if is_rotation(node, namespace)]
    for block in source.blocks(definition):
        for place, statement in enumerate(block):
            if isinstance(statement, ast.Assign) and statement.value in calls:
                _prepare(definition, block[:place], statement, norms)
    for call in calls:
        call.args = [source.fill("self", call), call.func, *call.args]
        call.func = source.fill("_apex_rotate", call)
    names = (node.id for node in ast.walk(definition) if isinstance(node, ast.Name))
    if not calls and any(map(_ROTATING.search, names)):
        raise Unproven("its rotary embedding is not a rotation of pairs that we can prove")
    return bool(calls)


def _prepare(definition: Any, earlier: list[Any], statement: Any, norms: Container[str]) -> None:
    """Fit the statements around one that assigns a rotation's results."""
    target = statement.targets[0]
    results = [name for name in getattr(target, "elts", [target]) if isinstance(name, ast.Name)]
    for name in results:
        is_given = any(getattr(node, "id", None) == name.id for node in statement.value.args)
        if is_given and source.mentions(statement, name) == 2:
            _put_off_norm(earlier, name, norms)
        for call in ast.walk(definition):  # Our results may lie otherwise in memory.
            is_later = isinstance(call, ast.Call) and call.lineno > statement.lineno
            if is_later and source.match("NAME.view", call.func, NAME=name):  # type: ignore[attr-defined]
                _reshape_instead(call)


def _reshape_instead(view: Any) -> None:
    if view.args[1:] or any(isinstance(node, (ast.Starred, ast.Tuple)) for node in view.args):
        view.func.attr = "reshape"


def _put_off_norm(earlier: list[Any], name: ast.Name, norms: Container[str]) -> None:
    """If `name` holds the result of a norm, and has at most been transposed, put that off."""
    steps = (step for step in reversed(earlier) if source.mentions(step, name))
    last = next(
        (s for s in steps if not source.match("NAME = NAME.transpose(1, 2)", s, NAME=name)), None
    )
    assigned = source.match("NAME = VALUE", last, NAME=name)
    if last is not None and assigned:
        transposed = source.match("VALUE.transpose(1, 2)", assigned["VALUE"])
        call = (transposed or assigned)["VALUE"]
        found = source.match("self.NORM(X)", call)
        if found and found["NORM"] in norms:
            source.replace(last, call, source.fill("_apex_put_off(self.NORM, X)", call, **found))


def _offer(module: nn.Module) -> Edit | None:
    is_composite = next(module.children(), None) is not None
    return (
        Edit(_rewrite, (names_of(module, is_fused_norm),), (put_off, rotate))
        if is_composite
        else None
    )


RULE = Rule(NAME, _offer, [KERNEL])
