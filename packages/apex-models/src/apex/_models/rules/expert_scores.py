"""Finds blocks that run every expert on every token, scaled by a score that is mostly zero.

A gated MLP without biases gives zero for zero, and so do its slopes. So only the experts that the
router chose need to run. Each call follows the router's steps, to learn where its scores are zero.
"""

from __future__ import annotations

import ast
import math
from typing import Any

import torch
from torch import Tensor, nn

from apex._core.compat.tensors import version_of
from apex._fuse.proof import source
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, Term, given, match, unknown
from apex._fuse.rule import is_plain

_STATEMENTS = (
    "SCORES, LOGITS = self.ROUTER(X)",
    "ROWS = X.repeat(SCORES.shape[1], 1)",
    "ROWS = ROWS * SCORES.transpose(0, 1).reshape(-1, 1)",
    "OUT = self.EXPERTS(ROWS)",
)
_SUM = "OUT.reshape(SCORES.shape[1], -1, OUT.shape[-1]).sum(dim=0)"
_CASTS = (Tensor.float, Tensor.to, Tensor.type_as)


def _stacked() -> Symbol:
    gate_up, down = (Symbol(Term(("attribute", name))) for name in ("gate_up_proj", "down_proj"))
    rows = given().view(gate_up.shape[0], -1, unknown("width"))
    gate, up = rows.bmm(gate_up).chunk(2, -1)
    return (up * gate.derive("call", "act_fn", gate)).bmm(down).view(-1, unknown("width"))


_STACKED = _stacked()
# The width of the rows, for experts that take an equal share of them each.
width_of = Recognizer(lambda term: (match(_STACKED, term) or {}).get("width"))


def _stamp(value: Any) -> Any:
    return (id(value), version_of(value)) if is_plain(value) and not value.is_inference() else None


class _Scores(getattr(torch.overrides, "TorchFunctionMode", object)):  # type: ignore[misc]
    """Follows a matrix that holds one number, but at the places that `topk` chose in each row."""

    def __init__(self) -> None:
        super().__init__()
        self.matrix: Any = None
        self.filler: Any = None
        self.chosen: Any = None  # By the latest `topk`.
        self.places: Any = None  # The same, once they have been written to.
        self._of_matrix = self._of_chosen = None

    def is_matrix(self, value: Any) -> bool:
        stamps = _stamp(value), _stamp(self.chosen)
        return stamps == (self._of_matrix, self._of_chosen) and None not in stamps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        follows, result = bool(args) and self.is_matrix(args[0]), func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk):
            is_by_row = (kwargs or {}).get("dim", args[2] if args[2:] else -1) in (1, -1)
            self.matrix, self.places, self.chosen = None, None, result[1] if is_by_row else None
            self._of_chosen = _stamp(self.chosen)
        elif func is torch.full_like and len(args) == 2 and not kwargs:
            self.matrix, self.filler, self.places = result, args[1], None
        elif not follows:
            return result
        elif func in (Tensor.scatter_, Tensor.scatter) and self.places is None and len(args) == 4:
            fits = args[1] in (1, -1) and args[2] is self.chosen
            self.matrix, self.places = result if fits else None, self.chosen
        elif func in (Tensor.sigmoid, torch.sigmoid) and self.filler == -math.inf:
            self.matrix, self.filler = result, 0.0
        elif func in _CASTS and result.is_floating_point():
            self.matrix = result
        else:
            return result
        self._of_matrix = _stamp(self.matrix)
        return result


def route(router: nn.Module, x: Any) -> tuple[Any, Tensor | None]:
    """The router's result, and for each token the places outside which its scores are zero."""
    if not is_plain(x):
        return router(x), None
    with _Scores() as seen:
        found = router(x)
    scores = found[0] if type(found) is tuple and found else None
    is_sparse = seen.is_matrix(scores) and type(seen.filler) is float and seen.filler == 0
    return found, seen.places if is_sparse else None


def densely(experts: nn.Module, x: Any, scores: Any) -> Any:
    """What the edited statements did."""
    rows = experts(x.repeat(scores.shape[1], 1) * scores.transpose(0, 1).reshape(-1, 1))
    return rows.reshape(scores.shape[1], -1, rows.shape[-1]).sum(dim=0)


def _matched(statements: list[Any]) -> source.Holes | None:
    holes = source.match_all(_STATEMENTS, statements)
    names = [holes[name] for name in ("SCORES", "LOGITS", "X", "ROWS", "OUT")] if holes else []
    return holes if len({n.id for n in names if isinstance(n, ast.Name)}) == 5 else None


def rewrite(definition: ast.FunctionDef, namespace: Any) -> bool:
    body = definition.body
    for place in range(len(body) - len(_STATEMENTS)):
        holes, rest = _matched(body[place:]), ast.Module(body[place + len(_STATEMENTS) :], [])
        sums = [node for node in ast.walk(rest) if holes and source.match(_SUM, node, **holes)]
        if holes is None or len(sums) != 1:
            continue
        if [source.mentions(rest, holes[name]) for name in ("ROWS", "OUT", "SCORES")] != [0, 2, 1]:
            continue
        source.replace(definition, sums[0], source.fill("OUT", sums[0], **holes))
        routing = "(SCORES, LOGITS), _apex_places = _apex_route(self.ROUTER, X)"
        summing = "OUT = _apex_sparsely(self, self.EXPERTS, X, SCORES, _apex_places)"
        definition.body[place : place + len(_STATEMENTS)] = [
            source.fill(routing, body[place], **holes),
            source.fill(summing, body[place + 3], **holes),
        ]
        return True
    return False
