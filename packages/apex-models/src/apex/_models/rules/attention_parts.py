"""Joins the calls of attention that a vision tower makes for each image or window of its row.

Those wait for the GPU in every layer, and cuDNN plans anew for each size of image.
"""

from __future__ import annotations

import ast
from typing import Any

import torch
from torch import Tensor, nn

from apex._core.compat.tensors import version_of
from apex._fuse.proof import source
from apex._fuse.rule import Edit, Rule, Unproven, is_plain, why_not_plain
from apex._fuse.swap import count
from apex._models.libraries import transformers
from apex._models.rules.attention import attend_packed
from apex._models.tower import cuda
from apex._models.tower.packing.batch import KERNEL, Batch, Size

_NAME = "attention over images"
_STATEMENTS = (
    "LENGTHS = BOUNDS[1:] - BOUNDS[:-1]",
    "PARTS = [torch.split(EACH, LENGTHS.tolist(), dim=2) for EACH in (Q, K, V)]",
    "RESULTS = [CALL[0] for A, B, C in zip(*PARTS)]",
    "OUT = torch.cat(RESULTS, dim=1)",
)


def _batch_of(bounds: Tensor, tokens: int) -> Batch:
    """All layers get the same bounds, so the first one alone waits for their values."""
    known = vars(bounds).get("_apex_batch")
    if known is None or known[0] != (id(bounds), version_of(bounds)):
        edges = bounds.cpu()
        lengths = edges.diff().tolist()
        if min(lengths) < 1:
            raise Unproven("one of its parts is empty")
        size = Size(sum(lengths), len(lengths), max(lengths))
        batch = Batch(cuda.upload((edges - edges[0]).int(), bounds.device), size, None)
        known = vars(bounds)["_apex_batch"] = (id(bounds), version_of(bounds)), batch
    if known[1].size.tokens != tokens:
        raise Unproven("its parts do not add up to its tokens")
    return known[1]  # type: ignore[no-any-return]


def _checked(interface: Any, bounds: Any, *heads: Any) -> Batch:
    if not all(map(is_plain, (*heads, bounds))):
        raise Unproven(why_not_plain(*heads, bounds))
    if not transformers.is_sdpa(interface):
        raise Unproven('its attention is not PyTorch\'s; use attn_implementation="sdpa"')
    if cuda.is_capturing() or bounds.is_inference():
        raise Unproven("a CUDA graph is being captured, or inference mode is on")
    rows = {(x.dim(), len(x), x.shape[-2], x.device) for x in heads}
    is_list = bounds.dim() == 1 and len(bounds) > 1 and not bounds.is_floating_point()
    if not is_list or rows != {(4, 1, heads[0].shape[-2], bounds.device)}:
        raise Unproven("its heads are not one row of tokens")
    return _batch_of(bounds, heads[0].shape[2])


def attend_parts(
    interface: Any, module: nn.Module, q: Any, k: Any, v: Any, bounds: Any, /, **options: Any
) -> Any:
    try:
        batch = _checked(interface, bounds, q, k, v)
        rest = {name: each for name, each in options.items() if name != transformers.MASK_ARGUMENT}
        y = attend_packed(interface, module, q, k, v, batch, rest)[0]
    except Unproven as reason:
        count(module, _NAME, str(reason))
    else:
        count(module, _NAME)
        return y
    lengths = (bounds[1:] - bounds[:-1]).tolist()
    parts = zip(*(torch.split(x, lengths, dim=2) for x in (q, k, v)))
    return torch.cat([interface(module, *heads, **options)[0] for heads in parts], dim=1)


def _joined(definition: ast.FunctionDef, statements: list[Any]) -> ast.AST | None:
    holes = source.match_all(_STATEMENTS, statements)
    if holes is None or not isinstance(holes["CALL"], ast.Call):
        return None
    keywords, bare = holes["CALL"].keywords, ast.Call(holes["CALL"].func, holes["CALL"].args, [])
    masks = [each.value for each in keywords if each.arg == transformers.MASK_ARGUMENT]
    names = [holes[name] for name in ("LENGTHS", "PARTS", "RESULTS", "A", "B", "C", "BOUNDS")]
    if (
        source.match("attention_interface(self, A, B, C)", bare, **holes) is None
        or [source.match("None", mask) is not None for mask in masks] != [True]
        or not all(isinstance(name, ast.Name) for name in names)
        or any(source.mentions(definition, name) != 2 for name in names[:3])
        or any(source.mentions(holes["CALL"], name) != 1 for name in names[3:6])
    ):
        return None
    template = "OUT = _apex_attend_parts(attention_interface, self, Q, K, V, BOUNDS)"
    statement = source.fill(template, statements[2], **holes)
    statement.value.keywords = keywords
    return statement  # type: ignore[no-any-return]


def _rewrite(definition: ast.FunctionDef, namespace: Any) -> bool:
    for block in source.blocks(definition) if namespace.get("torch") is torch else ():
        for place in range(len(block)):
            statement = _joined(definition, block[place:])
            if statement is not None:
                block[place : place + len(_STATEMENTS)] = [statement]
                return True
    return False


def _offer(module: nn.Module) -> Edit | None:
    is_composite = next(module.children(), None) is not None
    return Edit(_rewrite, (), (attend_parts,)) if is_composite else None


RULE = Rule(_NAME, _offer, [KERNEL])
