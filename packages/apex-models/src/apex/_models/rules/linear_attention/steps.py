"""What the edited statements call. Each does what the original did, unless a kernel fits."""

from __future__ import annotations

import inspect
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._core import modes
from apex._core.compat.symbols import formula_of
from apex._fuse.rule import Unproven, is_plain, public, why_not_plain
from apex._fuse.swap import count
from apex._models.libraries.kernels import unwrapped
from apex._models.proof.declared import ACTIVATIONS, CONVOLUTION, DELTA_RULE, KERNELS, proof_of
from apex._models.tower.memory import kept
from apex._models.tower.packing.batch import Batch, or_absent

NAME = "linear attention"
GATES = "apex.linear_attention:delta_gates"
IS_FUSED = "apex.linear_attention:gated_delta_rule_is_fused"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOST_TAPS = 8
_MISFIT = "the shapes or dtypes of its arguments are not those of our kernels"
_OF_CONVOLUTION = frozenset(("weight", "bias", "activation", "dilation"))
_OF_DELTA_RULE = frozenset(
    "g beta chunk_size initial_state output_final_state use_qk_l2norm_in_kernel".split()
)


def _heeded(owner: nn.Module, called: Any, kind: str, given: Any, known: Any) -> tuple[Any, bool]:
    """The keywords beyond the `known` ones that have an effect, and whether fla would run."""
    declared = proof_of(unwrapped(called, owner), kind)
    if declared is None:
        raise Unproven(f"its {kind} has changed since apex.fuse was called")
    odd = {k: given[k] for k in given.keys() & declared.heeded - known if given[k] is not None}
    if odd.keys() - ({"cu_seqlens"} if declared.is_fla else set()):
        raise Unproven(f"its {kind} is given {', '.join(sorted(odd))}")
    return odd, declared.is_fla


def _check(mask: Any, *tensors: Any) -> None:
    """A layer's proof gives it a `Batch`, and tensors without values."""
    for tensor in tensors:
        if not (is_plain(tensor) or (isinstance(mask, Batch) and mask.is_blank(tensor))):
            raise Unproven(why_not_plain(tensor))
        if tensor.dtype not in _DTYPES or tensor.device != tensors[0].device:
            raise Unproven(_MISFIT)


def _or_else(kernel: Callable[..., Any], owner: Any, mask: Any, called: Any, *given: Any) -> Any:
    mask = or_absent(mask)
    try:
        found = kernel(owner, mask, called, *given)
    except Unproven as reason:
        if isinstance(mask, Batch):  # The model's function would run on through all sequences.
            raise
        count(owner, NAME, str(reason))
    else:
        count(owner, NAME)
        return found
    return called(*map(whole, given[0]), **given[1])


def _convolve(owner: nn.Module, mask: Any, called: Any, args: Any, kwargs: Any) -> Tensor:
    odd, _ = _heeded(owner, called, CONVOLUTION, kwargs, _OF_CONVOLUTION)
    named = {**kwargs, **dict(zip(("x", "weight", "bias"), args))}
    x, weight, bias, activation = map(named.get, ("x", "weight", "bias", "activation"))
    is_usual = 0 < len(args) <= 3 and kwargs.get("dilation", 1) == 1
    if odd or not is_usual or activation not in ACTIVATIONS:
        raise Unproven("its convolution has another activation, or other arguments")
    parameters: Any = [weight] if bias is None else [weight, bias]
    _check(mask, x, *parameters)
    assert x is not None and weight is not None
    fits = x.dim() == 3 and weight.dim() == 2 and x.shape[1] == weight.shape[0]
    fits = fits and (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype))
    if not (fits and 0 < weight.shape[1] <= _MOST_TAPS):
        raise Unproven(_MISFIT)
    x = x.transpose(1, 2)

    def run(bounds: Tensor | None) -> Any:
        kernel = public(KERNELS[CONVOLUTION])
        return kernel(x, weight, bias, activation=ACTIVATIONS[activation], bounds=bounds)

    is_packed = isinstance(mask, Batch)
    y = mask.carry(run, [x], parameters, keeps_zeros=bias is None) if is_packed else run(None)
    return y.transpose(1, 2)  # type: ignore[no-any-return]


def convolve(owner: nn.Module, mask: Any, called: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _or_else(_convolve, owner, mask, called, args, kwargs)


class Repeated(NamedTuple):
    """`heads.repeat_interleave(times, dim=2)`, which the kernel does not need."""

    heads: Tensor
    times: int


def repeat(heads: Any, times: Any) -> Any:
    is_usual = isinstance(heads, Tensor) and heads.dim() == 4 and type(times) is int and times > 0
    return Repeated(heads, times) if is_usual else heads.repeat_interleave(times, dim=2)


def whole(value: Any) -> Any:
    return value.heads.repeat_interleave(value.times, dim=2) if type(value) is Repeated else value


def _recur(owner: nn.Module, mask: Any, called: Any, args: Any, kwargs: Any) -> Any:
    odd, is_fla = _heeded(owner, called, DELTA_RULE, kwargs, _OF_DELTA_RULE)
    if len(args) != 3:
        raise Unproven(_MISFIT)
    are_repeated = type(args[0]) is type(args[1]) is Repeated and args[0].times == args[1].times
    q, k = (each.heads if are_repeated else whole(each) for each in args[:2])
    v, (g, beta, state) = whole(args[2]), map(kwargs.get, ("g", "beta", "initial_state"))
    _check(mask, q, k, v, g, beta, *[state] * (state is not None))
    fits = q.dim() == v.dim() == 4 and q.shape == k.shape and q.shape[:2] == v.shape[:2]
    fits = fits and g.shape == beta.shape == v.shape[:3] and q.dtype is k.dtype is v.dtype  # type: ignore[union-attr]
    fits = fits and modes.autocast_dtype(q) in (None, q.dtype) and q.shape[2] * v.shape[2] > 0
    if not fits or v.shape[2] % q.shape[2]:
        raise Unproven(_MISFIT)
    if is_fla and not public(IS_FUSED)(q, v):
        raise Unproven("fla has a kernel for such heads, and we have none")
    bounds, returns_state = odd.get("cu_seqlens"), bool(kwargs.get("output_final_state"))

    def run(bounds: Tensor | None) -> Any:
        return public(KERNELS[DELTA_RULE])(
            q, k, v, g, beta, bounds, initial_state=state, return_state=returns_state,
            normalize=bool(kwargs.get("use_qk_l2norm_in_kernel")),
        )  # fmt: skip

    def outputs(bounds: Tensor | None) -> Any:
        """A layer that is recomputed may keep them, as it keeps attention's."""
        return kept.attention(lambda: (run(bounds), None), q, k, v, g, beta)[0]  # type: ignore[arg-type]

    if isinstance(mask, Batch):
        if bounds is not None or state is not None or returns_state:
            raise Unproven("a layer's delta rule is given a state, or bounds of its own")
        return mask.carry(outputs, [v, q, k, g, beta], [], keeps_zeros=True), None
    if bounds is not None:
        if not is_plain(bounds) or bounds.is_floating_point() or len(q) != 1:
            raise Unproven(_MISFIT)
        bounds = bounds.int()
    return run(bounds) if returns_state else (outputs(bounds), None)


def recur(owner: nn.Module, mask: Any, called: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _or_else(_recur, owner, mask, called, args, kwargs)


def gates(a: Any, b: Any, log_rate: Any, shift: Any) -> tuple[Any, Any]:
    """`b` may be None."""
    given = (a, log_rate, shift) if b is None else (a, b, log_rate, shift)
    fits = all(is_plain(x) and x.dtype in _DTYPES and x.device == a.device for x in given)
    fits = fits and log_rate.shape == shift.shape == a.shape[-1:] and a.dim() and a.numel()
    fits = fits and (b is None or (b.shape, b.dtype) == (a.shape, a.dtype))
    if fits and inspect.isbuiltin(functional.softplus):
        return public(GATES)(a, b, log_rate, shift)  # type: ignore[no-any-return]
    beta = None if b is None else b.sigmoid()
    return -log_rate.float().exp() * functional.softplus(a.float() + shift), beta


def cut(x: Any, place: Any) -> Any:
    """A cut behind the last token leaves all of `x`, whose gradient then needs no copy."""
    if isinstance(x, Tensor) and x.dim() > 1 and formula_of(place) == formula_of(x.shape[1]):
        return x, x.new_empty(x.shape[0], 0, *x.shape[2:])
    return torch.tensor_split(x, [place], dim=1)


def join(parts: Any) -> Any:
    """Of parts that nothing reads again."""
    is_one = len(parts) == 1 and isinstance(parts[0], Tensor) and parts[0].dim() > 1
    return parts[0].contiguous() if is_one else torch.cat(parts, dim=1)
