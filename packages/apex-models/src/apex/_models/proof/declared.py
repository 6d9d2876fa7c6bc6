"""Finds the convolutions and delta rules among the functions that a `forward` calls.

Their loops are no formula that a run on symbols could match. But transformers lets a model declare
that a function of its own stands for another package's kernel, and swaps the two wherever that is
installed. Such a function is taken at its word only if a trial agrees, values and gradients alike.
"""

from __future__ import annotations

import weakref
from functools import partial
from types import FunctionType
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor

from apex._fuse.rule import Unproven, public
from apex._models.libraries import transformers
from apex._models.proof.conduct import note_reads

CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "chunk_gated_delta_rule"
KERNELS = {
    CONVOLUTION: "apex.linear_attention:causal_conv1d",
    DELTA_RULE: "apex.linear_attention:gated_delta_rule",
}
# By the models' names, ours.
ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_TOKENS = 139  # More than two chunks.
_TOLERANCE = 1e-3  # Such functions compute in fp32.


class Proven(NamedTuple):
    declared: transformers.Declared
    reads: list[tuple[dict[str, Any], str, Any]]  # The globals that its code names.


_proven: Any = weakref.WeakKeyDictionary()


def _reads(function: FunctionType, seen: set[Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    seen.add(function)
    table = function.__globals__
    for name in filter(table.__contains__, function.__code__.co_names):
        value = table[name]
        yield table, name, value
        if isinstance(value, FunctionType) and value.__globals__ is table and value not in seen:
            yield from _reads(value, seen)


def proof_of(function: Any, kind: str) -> transformers.Declared | None:
    """What `function` declares, if it has passed the trial for `kind`, and has not changed."""
    known = _proven.get(function) if isinstance(function, FunctionType) else None
    if known is None or known.declared.name != kind:
        return None
    note_reads(known.reads)
    holds = all(table.get(name) is value for table, name, value in known.reads)
    return known.declared if holds else None


def prove(function: Any) -> str | None:
    """Which of the two kinds `function` is. Raises if it only says so."""
    declared = transformers.declaration_of(function)
    if declared is None or declared.name not in KERNELS:
        return None
    if proof_of(function, declared.name) is None:
        trials = _convolutions if declared.name == CONVOLUTION else _delta_rules
        ours, generator = public(KERNELS[declared.name]), torch.Generator().manual_seed(0)
        draw = partial(torch.randn, generator=generator, dtype=torch.float64, device="cpu")
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            if not all(_agree(draw, *each) for each in trials(declared.plain, ours, draw)):
                raise Unproven(f"its {declared.name} gave other results than ours in a trial")
        _proven[function] = Proven(declared, list(_reads(declared.plain, set())))
    return declared.name


def _agree(draw: Any, theirs: Any, ours: Any, inputs: list[Tensor]) -> bool:
    """Row by row, since the inputs' tokens differ widely in size."""
    leaves = [tensor.requires_grad_() for tensor in inputs]
    found, exact = (
        [y for y in (ys if isinstance(ys, tuple) else [ys]) if y is not None]
        for ys in (theirs(*leaves), ours(*leaves))
    )
    if [y.shape for y in found] != [y.shape for y in exact] or found[0].dtype != exact[0].dtype:
        return False
    grads = [draw(y.shape) for y in exact]
    for results in (found, exact):
        results += torch.autograd.grad(results[:], leaves, grads)
    for y, wanted in zip(found, exact):
        sizes = wanted.norm(dim=-1)
        if not ((y - wanted).norm(dim=-1) <= _TOLERANCE * (sizes + sizes.median())).all():
            return False
    return True


def _spread(draw: Any, *shape: int) -> Tensor:
    """With tiny and large tokens, which show an epsilon or a clamp."""
    return draw(1, _TOKENS, *shape) * (3 * draw(1, _TOKENS, *[1] * len(shape))).exp()  # type: ignore[no-any-return]


def _convolutions(theirs: Any, ours: Any, draw: Any) -> Iterator[tuple[Any, ...]]:
    def mine(activation: Any, x: Tensor, *parameters: Tensor) -> Any:
        return ours(x.transpose(1, 2), *parameters, activation=activation).transpose(1, 2)

    yield theirs, partial(mine, None), [_spread(draw, 3).transpose(1, 2), draw(3, 2)]
    for name, activation in ACTIVATIONS.items():
        inputs = [_spread(draw, 3).transpose(1, 2), draw(3, 4), draw(3)]
        yield partial(theirs, activation=name), partial(mine, activation), inputs


def _delta_rules(theirs: Any, ours: Any, draw: Any) -> Iterator[tuple[Any, ...]]:
    def called(function: Callable[..., Any], **options: Any) -> Any:
        return lambda q, k, v, g, beta, state=None: function(
            q, k, v, g=g, beta=beta, initial_state=state, **options
        )

    def gates() -> tuple[Tensor, Tensor]:
        """One head forgets slowly and one quickly. Some models let beta reach 2."""
        g = -draw(1, _TOKENS, 2).abs()
        return g * g.new_tensor([0.01, 3]), 2 * draw(1, _TOKENS, 2).sigmoid()

    q, k, v = (_spread(draw, 2, width) for width in (8, 8, 4))
    yield (
        called(theirs, output_final_state=True, use_qk_l2norm_in_kernel=True),
        called(ours, return_state=True, normalize=True),
        [q, k, v, *gates(), draw(1, 2, 8, 4)],
    )
    q, k, v = (draw(1, _TOKENS, 2, 4) / 4 for _ in range(3))
    yield called(theirs), called(ours), [q, k, v, *gates()]
