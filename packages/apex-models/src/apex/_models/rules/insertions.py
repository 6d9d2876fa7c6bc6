"""Lets a model add features to some of its tokens between two layers, as some do with an image's.

Written with a mask for an index, that waits for the GPU three times, and reads the whole padded
batch, which could then not be packed.
"""

from __future__ import annotations

import ast
import functools
from types import FunctionType
from typing import Any, Container

import torch
from torch import Tensor, nn

from apex._core.compat.tensors import version_of
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, Unproven, is_plain
from apex._fuse.swap import base_of, count
from apex._models.tower import cuda
from apex._models.tower.packing.padded import Padded

_NAME = "features between layers"
_STATEMENTS = ("X = X.clone()", "SUMS = X[FLAGS, :] + FEATURES", "X[FLAGS, :] = SUMS")


def _places(flags: Tensor) -> tuple[Tensor, Tensor]:
    """In the flattened batch, on the host and on the device. All layers get the same flags."""
    known = vars(flags).get("_apex_places")
    if known is None or known[0] != (id(flags), version_of(flags)):
        places = flags.flatten().cpu().nonzero().flatten()
        found = places, cuda.upload(places, flags.device)
        known = vars(flags)["_apex_places"] = (id(flags), version_of(flags)), found
    return known[1]  # type: ignore[no-any-return]


def _added(x: Any, flags: Any, features: Any) -> Any:
    if not ((is_plain(x) or isinstance(x, Padded)) and is_plain(flags) and is_plain(features)):
        raise Unproven("its tensors are not plain ones on an NVIDIA GPU")
    if flags.is_inference() or cuda.is_capturing():
        raise Unproven("a CUDA graph is being captured, or inference mode is on")
    if flags.dtype is not torch.bool or flags.shape != x.shape[:-1] or flags.device != x.device:
        raise Unproven("it does not have a flag for each token")
    on_host, places = _places(flags)
    if features.shape != (len(places), x.shape[-1]) or features.dtype is not x.dtype:
        raise Unproven("it does not have a row of features for each token that it picks")

    def add(whole: Tensor) -> Tensor:
        return whole.flatten(0, -2).index_add(0, places, features).view(whole.shape)

    return x.added(on_host, features, add) if isinstance(x, Padded) else add(x)


def _add_at(module: nn.Module, x: Any, flags: Any, features: Any) -> Any:
    try:
        found = _added(x, flags, features)
    except Unproven as reason:
        count(module, _NAME, str(reason))
        found = x.clone()
        found[flags, :] = found[flags, :] + features
    else:
        count(module, _NAME)
    return found


def _rewrite_method(definition: ast.FunctionDef, namespace: Any) -> bool:
    for place in range(len(definition.body)):
        holes = source.match_all(_STATEMENTS, definition.body[place:])
        names = {hole.id for hole in (holes or {}).values() if isinstance(hole, ast.Name)}
        if holes and len(names) == 4 and source.mentions(definition, holes["SUMS"]) == 2:
            template = "X = _apex_add_at(self, X, FLAGS, FEATURES)"
            statement = source.fill(template, definition.body[place + 1], **holes)
            definition.body[place : place + len(_STATEMENTS)] = [statement]
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _edited(function: FunctionType) -> Any:
    is_candidate = "clone" in function.__code__.co_names
    return is_candidate and source.rewritten(function, _rewrite_method, {"_apex_add_at": _add_at})


def inserting(method: Any) -> Any:
    """The edited copy of a bound method, if it has one."""
    function = getattr(method, "__func__", None)
    twin = isinstance(function, FunctionType) and _edited(function)
    return functools.partial(twin, method.__self__) if twin else method


def _rewrite(definition: ast.FunctionDef, namespace: Any, methods: Container[str]) -> bool:
    changed = False
    for call in [node for node in ast.walk(definition) if isinstance(node, ast.Call)]:
        found = source.match("self.METHOD", call.func)
        if found and found["METHOD"] in methods:
            call.func, changed = source.fill("_apex_inserting(self.METHOD)", call, **found), True
    return changed


def _offer(module: nn.Module) -> Edit | None:
    if not any(isinstance(child, nn.ModuleList) for child in module.children()):
        return None
    members = vars(base_of(module)).items()
    methods = frozenset(name for name, f in members if isinstance(f, FunctionType) and _edited(f))
    return Edit(_rewrite, (methods,), (inserting,)) if methods else None


RULE = Rule(_NAME, _offer)
