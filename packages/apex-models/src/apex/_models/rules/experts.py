"""Moves the experts of transformers' mixture models onto `fused_experts`.

Their code loops over the experts that were chosen, so a run on symbols cannot follow it. The proof
has three parts instead:

1. transformers has made the class's `forward` interchangeable with its generic implementations,
   which treat all tokens alike, however many there are.
2. On a small twin whose activation is a polynomial, the `forward` only moves, adds and multiplies
   values. So it is a polynomial itself, with no limit or threshold that other values might reach.
3. That polynomial and its gradients equal ours exactly, on random integers.
"""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from apex._core import modes
from apex._core.errors import KernelUnavailable
from apex._fuse.parts.activation import activation_name
from apex._fuse.proof.symbolic import CONSTANTS
from apex._fuse.rule import Replacement, Rule, Unproven, is_plain, public, why_not_plain
from apex._fuse.swap import KEY, class_forward
from apex._models.libraries import transformers

_FUNCTION = "apex.fused_dense:fused_experts"
_IMPLEMENTATIONS = ("auto", "grouped_mm", None)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OF_EVERY_MODULE = frozenset([*vars(nn.Module()), KEY]) - {"training"}
_HARMLESS = frozenset(
    """
    __get__ data_ptr dim numel size stride
    __getitem__ chunk contiguous flatten reshape split to transpose unsqueeze view zeros_like
    add mul mul_ sum empty_like index_add_ index_copy_ masked_fill masked_fill_
    linear matmul grouped_mm _grouped_mm grouped_mm_fallback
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


def _formula(x: Tensor, indices: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Without matrix products, which a global setting may make inexact."""
    gate, up = (x[:, None, None] * gate_up[indices]).sum(-1).chunk(2, -1)
    h = shares[..., None] * _polynomial(gate) * up
    return (h[:, :, None] * down[indices]).sum((1, 3))


def _compare(kind: Any, attributes: Any, implementation: Any, experts: int) -> None:
    """The twin has only the module's constants, so a `forward` that reads more fails."""
    generator = torch.Generator().manual_seed(0)
    shapes = (experts, 12), (experts, 2), (experts, 8, 12), (experts, 12, 4), (experts, 12)
    *leaves, dy = (torch.randint(-2, 3, shape, generator=generator).float() for shape in shapes)
    indices = torch.stack([torch.randperm(experts, generator=generator) for _ in range(2)], 1)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    x, shares, gate_up, down = (leaf.as_subclass(_Watched) for leaf in leaves)
    twin = object.__new__(kind)
    vars(twin).update(vars(nn.Module()), **dict(attributes))
    config = transformers.config_for_experts(implementation or "eager")
    vars(twin).update(config=config, act_fn=_polynomial, gate_up_proj=gate_up, down_proj=down)
    with torch.enable_grad():
        found = class_forward(twin)(twin, x, indices, shares).as_subclass(Tensor)
        expected = _formula(leaves[0], indices, *leaves[1:])
    ours, theirs = ((y, *torch.autograd.grad(y, leaves, dy)) for y in (expected, found))
    if not all(map(torch.equal, ours, theirs)):
        raise Unproven("it computes something other than a weighted sum of gated MLPs")


@functools.lru_cache(maxsize=256)
def _objection(functions: Any, *twin: Any) -> str | None:
    """Why the proof fails, if it does. It is made again when one of the `functions` changes."""
    # A new thread is in none of the caller's modes, such as autocast or checkpointing.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(_compare, *twin).exception()
    if error is None:
        return None
    if isinstance(error, Unproven):
        return str(error)
    return f"its forward needs more than two weights and an activation ({error!r})"


def _proven_activation(module: Any) -> str:
    """The name of the module's activation. Raises `Unproven` unless `fused_experts` will do."""
    gate_up, down = getattr(module, "gate_up_proj", None), getattr(module, "down_proj", None)
    if not (isinstance(gate_up, Tensor) and isinstance(down, Tensor) and down.dim() == 3):
        raise Unproven("it lacks the stacked weights gate_up_proj and down_proj")
    experts, width, mid = down.shape
    if gate_up.shape != (experts, 2 * mid, width) or getattr(module, "has_bias", False):
        raise Unproven("its experts have biases, or weights in another layout")
    if down.dtype not in _DTYPES or gate_up.dtype is not down.dtype:
        raise Unproven(f"our kernels take no weights of {gate_up.dtype} and {down.dtype}")
    activation = activation_name(getattr(module, "act_fn", None))
    if activation is None:
        raise Unproven("its act_fn is neither SiLU nor GELU, or has a hook")
    chosen = transformers.experts_implementation(module)
    if chosen not in _IMPLEMENTATIONS:
        raise Unproven(f"its config asks for the implementation {chosen!r}")
    attributes = [
        (name, value if type(value) in CONSTANTS else None)
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE
    ]
    # PEFT parametrizes the weights anew in each call, which makes a new class each time.
    kind: Any = parametrize.type_before_parametrizations(module)
    functions = class_forward(module), *transformers.functions_of_experts(kind, chosen)
    objection = _objection(functions, kind, tuple(attributes), chosen, experts)
    if objection is not None:
        raise Unproven(objection)
    return activation


def _forward(module: Any, *args: Any, **keywords: Any) -> Any:
    if keywords or len(args) != 3:
        raise Unproven("it is called with other arguments than tokens, experts and shares")
    if not all(map(is_plain, args)):
        raise Unproven(why_not_plain(*args))
    try:
        modes.require_memory(args)  # The original is faster than our PyTorch form.
    except KernelUnavailable as error:
        raise Unproven(str(error)) from None
    activation = _proven_activation(module)
    (x, indices, shares), gate_up, down = args, module.gate_up_proj, module.down_proj
    alike = x.dtype is down.dtype or (x.dtype in _DTYPES and modes.autocast_dtype(x) is not None)
    fits = x.dim() == indices.dim() == 2 and shares.shape == indices.shape
    if not (alike and fits and is_plain(gate_up) and is_plain(down)):
        raise Unproven("its weights are not plain tensors that fit its input")
    y = public(_FUNCTION)(x, indices, shares, gate_up, down, activation=activation)
    return y if y.dtype is x.dtype else y.to(x.dtype)


def _offer(module: nn.Module) -> Replacement | None:
    if transformers.is_experts(class_forward(module)):
        _proven_activation(module)
        return Replacement(_forward, any_arguments=True)
    if type(module).__name__.endswith("Experts"):  # A name decides only what is reported.
        raise Unproven("its forward is not that of transformers' interface for experts")
    return None


RULE = Rule("experts", _offer, [_FUNCTION])
