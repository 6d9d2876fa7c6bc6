"""Moves the experts of transformers' mixture models onto `fused_experts`.

Their code loops over the experts that were chosen, so a run on symbols cannot follow it. The proof
has three parts instead:

1. transformers has made the class's `forward` interchangeable with its generic implementations,
   which treat all tokens alike, however many there are.
2. On a small twin whose activation is a polynomial, the `forward` only moves, adds and multiplies
   values. So it is a polynomial itself, with no limit or threshold that other values might reach.
   Where a method of its own is proven to be a gate of ours, a polynomial stands for that instead.
3. That polynomial and its gradients equal ours exactly, on random integers.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from apex._core import modes
from apex._core.compat.modules import PARAMETERS
from apex._core.errors import KernelUnavailable
from apex._fuse.parts.linear import has_rule
from apex._fuse.proof.symbolic import CONSTANTS
from apex._fuse.rule import Edit, Replacement, Rule, Unproven, is_plain, public, why_not_plain
from apex._fuse.swap import KEY, class_forward, count, is_bare
from apex._models.libraries import peft, transformers
from apex._models.proof.twins import objection_to
from apex._models.rules import expert_adapters, expert_scores
from apex._models.rules.expert_gates import Gate, gate_of, plain_gate

_NAME, _DOWN = "experts", "down_proj"
_FUNCTION = "apex.fused_dense:fused_experts"
_IMPLEMENTATIONS = ("auto", "grouped_mm", None)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OF_EVERY_MODULE = frozenset([*vars(nn.Module()), KEY]) - {"training"}
_HARMLESS = frozenset(
    """
    __get__ data_ptr dim numel size stride
    __getitem__ chunk contiguous flatten reshape split to transpose unsqueeze view zeros_like
    add add_ float mul mul_ sum empty_like index_add_ index_copy_ masked_fill masked_fill_
    linear matmul __matmul__ grouped_mm _grouped_mm grouped_mm_fallback
    """.split()
)


class _Watched(Tensor):
    """A value of the twin. So is all that is computed from one."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ not in _HARMLESS:
            raise Unproven(f"its forward has a step that our kernels lack: {function.__name__}")
        return super().__torch_function__(function, types, args, kwargs)


def _polynomial(z: Tensor) -> Tensor:
    return z * (z + 1)


def _gate(both: Tensor, is_method: bool) -> Tensor:
    """That which stands for a method is one that a `forward` would not compute by itself."""
    gate, up = both.chunk(2, -1)
    return _polynomial(gate) * up + gate if is_method else _polynomial(gate) * up


class _Form(NamedTuple):
    transposed: bool
    biased: bool = False
    gated: bool = True
    has_method: bool = False  # Whether its gate is more than its activation.

    def shapes(self, width: int, mid: int) -> dict[str, tuple[int, ...]]:
        """Those of one expert's weights and then of its biases, by their names."""
        order, first = -1 if self.transposed else 1, "gate_up_proj" if self.gated else "up_proj"
        sides = {first: (mid * (1 + self.gated), width), _DOWN: (width, mid)}
        biases = {f"{name}_bias": side[:1] for name, side in sides.items() if self.biased}
        return {**{name: side[::order] for name, side in sides.items()}, **biases}


def _formula(form: _Form, x: Tensor, indices: Tensor, shares: Tensor, *weights: Tensor) -> Tensor:
    """Without matrix products, which a global setting may make inexact."""

    def layer(rows: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        results = (rows[:, :, None] * (weight.mT if form.transposed else weight)[indices]).sum(-1)
        return results if bias is None else results + bias[indices]

    both = layer(x[:, None], *weights[::2])
    h = _gate(both, form.has_method) if form.gated else _polynomial(both)
    return (shares[..., None] * layer(h, *weights[1::2])).sum(1)


def _compare(kind: Any, attributes: Any, implementation: Any, experts: int, form: _Form) -> None:
    """The twin has only the module's constants, so a `forward` that reads more fails."""
    generator, shapes = torch.Generator().manual_seed(0), form.shapes(12, 4)
    sides = [(12,), (12,), (2,), *shapes.values()]
    dy, *leaves = (torch.randint(-2, 3, (experts, *s), generator=generator).float() for s in sides)
    indices = torch.stack([torch.randperm(experts, generator=generator) for _ in range(2)], 1)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    x, shares, *weights = (leaf.as_subclass(_Watched) for leaf in leaves)
    twin = object.__new__(kind)
    vars(twin).update(vars(nn.Module()), **dict(attributes))
    vars(twin).update(zip(shapes, weights))
    vars(twin).update(config=transformers.config_for_experts(implementation or "eager"))
    if form.has_method:
        vars(twin)[transformers.GATE_METHOD] = functools.partial(_gate, is_method=True)
    else:
        vars(twin)["act_fn"] = _polynomial
    with torch.enable_grad():
        found = class_forward(twin)(twin, x, indices, shares).as_subclass(Tensor)
        expected = _formula(form, leaves[0], indices, *leaves[1:])
    ours, theirs = ((y, *torch.autograd.grad(y, leaves, dy)) for y in (expected, found))
    if not all(map(torch.equal, ours, theirs)):
        raise Unproven("it computes something other than a weighted sum of gated MLPs")


@functools.lru_cache(maxsize=256)
def _objection(functions: Any, *twin: Any) -> str | None:
    """Why the proof fails, if it does. It is made again when one of the `functions` changes."""
    return objection_to(_compare, *twin)


class _Experts(NamedTuple):
    """What `fused_experts` needs of a module."""

    weights: list[Any]
    gate: Gate
    form: _Form
    biases: Any = (None, None)

    def __call__(self, x: Tensor, indices: Tensor, shares: Tensor, adapters: Any) -> Tensor:
        down, tensors = self.weights[1], [*self.weights, *[b for b in self.biases if b is not None]]
        casts = x.dtype in _DTYPES and modes.autocast_dtype(x) is not None
        fits = x.dim() == indices.dim() == 2 and shares.shape == indices.shape
        if not ((x.dtype is down.dtype or casts) and fits and all(map(is_plain, tensors))):
            raise Unproven("its weights are not plain tensors that fit its input")
        transposed = self.form.transposed
        y: Tensor = public(_FUNCTION)(
            x, indices, shares, *self.weights, gate_up_bias=self.biases[0],
            down_bias=self.biases[1], transposed=transposed, gated=self.form.gated,
            **self.gate._asdict(), **expert_adapters.arguments(adapters, down, transposed),
        )  # fmt: skip
        return y


def _tensors(module: Any, form: _Form) -> list[Any]:
    """The module's weights, and then its biases."""
    down = getattr(module, _DOWN, None)
    if not isinstance(down, Tensor) or down.dim() != 3:
        raise Unproven(f"it lacks the stacked weights {_DOWN}")
    shapes = form.shapes(*down.shape[1:][:: -1 if form.transposed else 1])
    found: list[Any] = [getattr(module, name, None) for name in shapes]
    for tensor, shape in zip(found, shapes.values()):
        if not isinstance(tensor, Tensor) or tensor.shape != (len(down), *shape):
            raise Unproven("its experts have weights in another layout")
    dtypes = dict.fromkeys(tensor.dtype for tensor in found)
    if len(dtypes) > 1 or down.dtype not in _DTYPES:
        raise Unproven(f"our kernels take no weights of {' and '.join(map(str, dtypes))}")
    return found


def _proven(module: Any) -> _Experts:
    """Raises `Unproven` unless `fused_experts` will do."""
    own = vars(module)
    form = _Form(
        own.get("is_transposed", False), own.get("has_bias", False), own.get("has_gate", True)
    )
    gate_up, down, *biases = _tensors(module, form)
    # PEFT parametrizes the weights anew in each call, which makes a new class each time.
    kind: Any = parametrize.type_before_parametrizations(module)
    gate = None
    if form.gated and transformers.GATE_METHOD not in own:
        gate = gate_of(module, transformers.gate_method(kind))
    if gate is None or (gate == Gate(gate.activation) and hasattr(module, "act_fn")):
        gate = plain_gate(getattr(module, "act_fn", None))
    else:
        form = form._replace(has_method=True)
    chosen = transformers.experts_implementation(module)
    if chosen not in _IMPLEMENTATIONS:
        raise Unproven(f"its config asks for the implementation {chosen!r}")
    attributes = [
        (name, value if type(value) in CONSTANTS else None)
        for name, value in own.items()
        if name not in _OF_EVERY_MODULE
    ]
    functions = class_forward(module), *transformers.functions_of_experts(kind, chosen)
    objection = _objection(functions, kind, tuple(attributes), chosen, len(down), form)
    if objection is not None:
        raise Unproven(objection)
    return _Experts([gate_up, down], gate, form, biases or (None, None))


def _require_memory(*args: Any) -> None:
    if not all(map(is_plain, args)):
        raise Unproven(why_not_plain(*args))
    try:
        modes.require_memory(args)  # The original is faster than our PyTorch form.
    except KernelUnavailable as error:
        raise Unproven(str(error)) from None


def _forward(module: Any, *args: Any, **keywords: Any) -> Any:
    """Of experts, or of PEFT's wrapper around them."""
    if keywords or len(args) != 3:
        raise Unproven("it is called with other arguments than tokens, experts and shares")
    _require_memory(*args)
    experts, adapters = expert_adapters.unwrapped(module)
    if experts is not module and not has_rule(experts, _NAME):
        raise Unproven("its experts are left alone")
    y = _proven(experts)(*args, adapters)
    if experts is not module:
        count(experts, _NAME)
    return y if y.dtype is args[0].dtype else y.to(args[0].dtype)


def _stacked(module: Any) -> _Experts:
    """Of experts that take an equal share of the rows each."""
    width = expert_scores.width_of(module)
    weights = _tensors(module, _Form(True)) if width else None
    if weights is None or weights[0].shape[1] != width:
        raise Unproven("its experts are not plain gated MLPs")
    return _Experts(weights, plain_gate(module.act_fn), _Form(True))


def _sparsely(module: Any, x: Any, scores: Any, places: Any) -> Tensor:
    _require_memory(x, scores)
    if places is None or not is_bare(module):
        raise Unproven("its router's scores are not known to be zero, or its experts have a hook")
    experts, adapters = expert_adapters.unwrapped(module)
    if experts is not module and not has_rule(module, expert_adapters.NAME):
        raise Unproven("the adapters of its experts are left alone")
    found = _stacked(experts)
    if not (x.dim() == places.dim() == 2 and len(x) == len(places)) or (
        (scores.shape[0], scores.shape[1], x.shape[1]) != (len(x), *found.weights[0].shape[:2])
    ):
        raise Unproven("its scores are not one for each token and expert")
    rows = (x[:, None] * scores.gather(1, places)[..., None]).flatten(0, 1)
    y = found(rows, places.reshape(-1, 1), rows.new_ones(len(rows), 1), adapters)
    count(module, expert_adapters.NAME, calls=experts is not module)
    return y.unflatten(0, places.shape).sum(1)


def sparsely(owner: nn.Module, module: Any, x: Any, scores: Any, places: Any) -> Any:
    try:
        y = _sparsely(module, x, scores, places)
    except Unproven as reason:
        count(owner, _NAME, str(reason))
        return expert_scores.densely(module, x, scores)
    count(owner, _NAME)
    return y


def _innermost(module: Any) -> Any:
    return _innermost(module.base_layer) if peft.wraps_parameter(module) else module


def _has_stacks(module: Any) -> bool:
    return getattr(vars(module)[PARAMETERS].get(_DOWN), "ndim", 0) == 3


def _offer(module: nn.Module) -> Replacement | Edit | None:
    if transformers.is_experts(class_forward(module)):
        _proven(module)
        return Replacement(_forward, any_arguments=True)
    if _has_stacks(module) and expert_scores.width_of(module):
        _stacked(module)  # The block around them gets the edit.
    elif type(module).__name__.endswith("Experts"):  # A name decides only what is reported.
        raise Unproven("its forward is not that of transformers' interface for experts")
    elif any(_has_stacks(_innermost(child)) for child in module.children()):
        return Edit(expert_scores.rewrite, (), (expert_scores.route, sparsely))
    return None


def _offer_adapter(module: nn.Module) -> Replacement | None:
    if not peft.wraps_parameter(module):
        return None
    experts = expert_adapters.unwrapped(module)[0]
    if not (has_rule(experts, _NAME) or expert_scores.width_of(experts)):
        raise Unproven("what it adapts are no experts that we run")
    return Replacement(_forward, any_arguments=True)


RULES = (Rule(_NAME, _offer, [_FUNCTION]), Rule(expert_adapters.NAME, _offer_adapter, [_FUNCTION]))
