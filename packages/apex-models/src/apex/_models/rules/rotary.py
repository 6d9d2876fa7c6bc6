"""Gives an attention module one launch for its rotary embedding, and for the norms of q and k."""

from __future__ import annotations

import ast
import functools
import re
from types import FunctionType
from typing import Any, Container, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._core.compat.tensors import version_of
from apex._fuse.parts.norm import Norm, is_fused_norm, norm_of
from apex._fuse.proof import source
from apex._fuse.proof.symbolic import CONSTANTS
from apex._fuse.rule import Edit, Rule, Unproven, is_plain, names_of, public, why_not_plain
from apex._fuse.swap import class_forward, count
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
    version: int | None  # That of x, unless it is an inference tensor.

    def transpose(self, *dims: int) -> Any:
        if {-1, self.x.dim() - 1}.intersection(dims):  # The norm is over that axis.
            return done(self).transpose(*dims)
        return Pending(self.module, self.norm, self.x.transpose(*dims), self.version)

    def input(self) -> Tensor:
        if self.version is not None and self.version != version_of(self.x):
            raise RuntimeError(
                "a norm's input was changed in place before the rotary embedding that apex.fuse "
                f"joins the norm to; fuse with exclude=[{NAME!r}]"
            )
        return self.x


def put_off(module: nn.Module, x: Any) -> Any:
    norm = norm_of(module, x)
    if norm is None or norm.centered or norm.weight is None or norm.bias is not None:
        return module(x)
    if x.dim() not in (3, 4) or len(norm.shape) != 1:
        return module(x)
    return Pending(module, norm, x, None if x.is_inference() else version_of(x))


def done(value: Any) -> Any:
    return value.module(value.input()) if type(value) is Pending else value


@functools.lru_cache(maxsize=256)
def _descend(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    steps = [stride for size, stride in zip(shape, strides) if size > 1]
    return steps == sorted(steps, reverse=True)


def _is_in_order(x: Tensor) -> bool:
    """Whether its axes lie in memory as they stand. PyTorch's results are then contiguous."""
    return _descend(x.shape, x.stride())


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
        q, k = q.input(), k.input()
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
    if along == 2 and (_is_in_order(q) or _is_in_order(k)):
        pairs = zip((q, k), results)
        results = tuple(
            [y if y is None or not _is_in_order(x) else y.contiguous() for x, y in pairs]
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
        return rotate(layer, called, *map(done, args), **kwargs)
    count(layer, NAME, why)
    return called(*args, **kwargs)


def rotate_viewed(layer: nn.Module, places: Any, called: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`rotate`, where the results in `places` must lie in memory just as the original's would."""
    given = [value.x if type(value) is Pending else value for value in args]
    if all(at < len(given) and is_plain(given[at]) and _is_in_order(given[at]) for at in places):
        return rotate(layer, called, *args, **kwargs)
    count(layer, NAME, "its results are viewed, and ours might lie otherwise in memory")
    return called(*map(done, args), **kwargs)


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


def _rewrite(
    definition: ast.FunctionDef,
    namespace: dict[str, Any],
    norms: Container[str],
    viewers: Container[str],
) -> bool:
    """`viewers` are the names of the module's methods and children that take views."""
    calls: list[Any] = [node for node in ast.walk(definition) if is_rotation(node, namespace)]
    viewed: dict[Any, tuple[int, ...]] = {}
    for block in source.blocks(definition):
        for place, statement in enumerate(block):
            if isinstance(statement, ast.Assign) and statement.value in calls:
                _put_off_norms(block[:place], statement, norms)
                later = [
                    node
                    for node in ast.walk(definition)
                    if isinstance(node, ast.Call)
                    and node.lineno > statement.value.lineno
                    and node not in calls
                ]
                viewed[statement.value] = tuple(
                    at
                    for at, name in enumerate(_results(statement))
                    if any(_views(call, name, namespace, viewers) for call in later)
                )
    for call in calls:
        places = [source.fill(repr(viewed[call]), call)] if viewed.get(call) else []
        call.args = [source.fill("self", call), *places, call.func, *call.args]
        call.func = source.fill("_apex_rotate_viewed" if places else "_apex_rotate", call)
    names = (node.id for node in ast.walk(definition) if isinstance(node, ast.Name))
    if not calls and any(map(_ROTATING.search, names)):
        raise Unproven("its rotary embedding is not a rotation of pairs that we can prove")
    return bool(calls)


def _results(statement: Any) -> list[Any]:
    return getattr(statement.targets[0], "elts", statement.targets[:1])


def _takes_views(function: Any) -> bool:
    return "view" in getattr(getattr(function, "__code__", None), "co_names", ())


def _views(call: ast.Call, name: Any, namespace: dict[str, Any], viewers: Container[str]) -> bool:
    if source.match("NAME.view", call.func, NAME=name):
        return True
    own = source.match("self.PART", call.func)
    may_view = (
        own["PART"] in viewers if own else _takes_views(namespace.get(getattr(call.func, "id", "")))
    )
    given = (*call.args, *(keyword.value for keyword in call.keywords))
    return may_view and any(source.match("NAME", node, NAME=name) for node in given)


def _put_off_norms(earlier: list[Any], statement: Any, norms: Container[str]) -> None:
    given = [node.id for node in statement.value.args if isinstance(node, ast.Name)]
    for name in _results(statement):
        if getattr(name, "id", None) in given and source.mentions(statement, name) == 2:
            _put_off_norm(earlier, name, norms)


def _may_change(x: Any, between: list[Any], name: ast.Name) -> bool:
    """Whether one of these statements writes in place, or hands on a variable that holds `x`."""
    while isinstance(x, (ast.Attribute, ast.Call, ast.Subscript)):
        x = x.func if isinstance(x, ast.Call) else x.value
    calls = [node for step in between for node in ast.walk(step) if isinstance(node, ast.Call)]
    handed = {node.id for call in calls for node in call.args if isinstance(node, ast.Name)}
    is_handed = getattr(x, "id", None) in handed - {"self", name.id}
    return is_handed or any(map(source.may_write, between))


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
        between = earlier[earlier.index(last) + 1 :]
        if found and found["NORM"] in norms and not _may_change(found["X"], between, name):
            source.replace(last, call, source.fill("_apex_put_off(self.NORM, X)", call, **found))


def _offer(module: nn.Module) -> Edit | None:
    if next(module.children(), None) is None:
        return None
    methods = (item for kind in type(module).__mro__ for item in vars(kind).items())
    viewers = {
        name
        for name, method in methods
        if isinstance(method, FunctionType) and _takes_views(method)
    }
    viewers.update(names_of(module, lambda child: _takes_views(class_forward(child))))
    facts = names_of(module, is_fused_norm), frozenset(viewers)
    return Edit(_rewrite, facts, (put_off, rotate, rotate_viewed))


RULE = Rule(NAME, _offer, [KERNEL])
