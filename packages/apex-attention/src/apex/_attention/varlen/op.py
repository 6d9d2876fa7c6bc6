"""The public functions: their checks, and the choice of a route."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex._attention.varlen import fused, plain
from apex._attention.varlen.hopper import route as hopper
from apex._attention.varlen.hopper.launch import Call
from apex._core import compat, launches, modes
from apex._core.checks import check_floating, check_like, refuse
from apex._core.compat import attention
from apex._core.compat.attention import Pattern
from apex._core.ranges import in_range


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    longest: int,
    *,
    key_bounds: Tensor | None = None,
    longest_key: int | None = None,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    softcap: float | None = None,
    check_bounds: bool = True,
) -> Tensor:
    """dropout(softmax(scale * q kT)) v within each sequence, as [tokens, heads, width of v].

    `q`           [tokens, heads, width]. Autocast casts it, `k` and `v`.
    `k`, `v`      [key tokens, key heads, width], where `v` may have a width of its own. Each key
                  head serves `heads / key heads` neighbouring heads.
    `bounds`      int32 [sequences + 1] on the device of `q`, rising from 0 to `tokens`. Sequence i
                  has the rows from `bounds[i]` to before `bounds[i + 1]`, and may be empty.
    `longest`     No sequence is longer.
    `key_bounds`, `longest_key`  The same for the keys, if they differ. The last query of a sequence
                  then stands at its last key. A query that sees no key gives zeros.
    `causal`      A query sees no key after its own.
    `window`      How many keys (before, after) its own a query sees. None stands for all.
    `sinks`       [heads]. One more score in each softmax, which is not scaled and has no value.
    `scale`       By default 1 / sqrt(width).
    `softcap`     Scaled scores x become `softcap * tanh(x / softcap)`.
    `check_bounds`  Bad bounds are an error, which a GPU reports without making the host wait.
                  False saves those launches, and lets bad bounds corrupt memory.

    `varlen_attention_is_fused` tells whether a call is fused. If not, it reads the bounds on the
    host. Second derivatives raise where PyTorch's fused attention has none.
    """
    return compat.outside_compiler(_attend)(  # type: ignore[no-any-return]
        q, k, v, bounds, longest, key_bounds, longest_key, causal, window, sinks, dropout, scale,
        softcap, check_bounds,
    )  # fmt: skip


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    longest: int,
    key_bounds: Tensor | None,
    longest_key: int | None,
    causal: bool,
    window: Sequence[int | None] | None,
    sinks: Tensor | None,
    dropout: float,
    scale: float | None,
    softcap: float | None,
    check_bounds: bool,
) -> Tensor:
    cast = modes.autocast_dtype(q)
    if cast is not None and not q.dtype is k.dtype is v.dtype is cast:
        q, k, v = [x.to(cast) if _is_autocast(x) else x for x in (q, k, v)]
    given = q, k, v, sinks, bounds, key_bounds
    options = longest, longest_key, causal, window, dropout, scale, softcap, check_bounds
    known = launches.find(hopper, options, given)
    if known is not None and hopper.is_allowed():
        return known.run(*given)  # type: ignore[no-any-return]

    tokens, keys, width, value_width = _check_heads(q, k, v, sinks)
    check_dropout(dropout)
    for name, number in (("scale", scale), ("softcap", softcap)):
        if number is not None and not 0 < number < math.inf:
            raise ValueError(f"{name} must be positive and finite, or None, got {number}")

    bounds, longest = settled_bounds("bounds", bounds, "longest", longest, q)
    is_separate = key_bounds is not None
    if is_separate != (longest_key is not None):
        raise ValueError("key_bounds and longest_key must be given together, got only one of them")
    if key_bounds is None or longest_key is None:
        if keys != tokens:
            refuse("k", f"of {tokens} tokens, as q is, unless key_bounds is given", k)
        key_bounds, longest_key = bounds, longest
    else:
        key_bounds, longest_key = settled_bounds(
            "key_bounds", key_bounds, "longest_key", longest_key, k
        )
        if key_bounds.shape != bounds.shape:
            refuse("key_bounds", f"of shape {tuple(bounds.shape)}, as bounds is", key_bounds)
    left, right = (None, None) if window is None else _sides(window, longest, longest_key)
    right = 0 if causal else right
    scale = width**-0.5 if scale is None else scale
    pattern = Pattern(bounds, key_bounds, longest, longest_key, left, right, dropout, scale)
    is_filled = longest and longest_key and is_launchable(q, bounds)
    kernels = hopper.find(*given[:4], softcap) if is_filled and not dropout else None
    if kernels is not None:
        run = functools.partial(_run_own, Call(kernels, q, k, pattern, softcap), check_bounds)
        launches.add(hopper, options, given, launches.Launch(options, (), run))
        return run(*given)

    if check_bounds:
        bounds = checked_values("bounds", bounds, longest, tokens, tokens)
        if is_separate:
            key_bounds = checked_values("key_bounds", key_bounds, longest_key, keys, keys)
        pattern = Pattern(bounds, key_bounds, *pattern[2:])
    route = _route(
        q.device, q.dtype, max(width, value_width), dropout, left is not None or bool(right),
        sinks is not None, softcap is not None, is_separate,
    )  # fmt: skip
    if route is not None and is_filled:
        return route(q, k, v, sinks, pattern)
    return plain.attend(q, k, v, sinks, pattern, softcap)


def _run_own(
    call: Call,
    check_bounds: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    key_bounds: Tensor | None,
) -> Tensor:
    """A call like an earlier one comes straight here, without the checks of its shapes."""
    bounds, key_bounds = (
        bounds.contiguous(),
        None if key_bounds is None else key_bounds.contiguous(),
    )
    if check_bounds:
        (longest, longest_key), tokens, keys = call.options[:2], q.shape[0], k.shape[0]
        bounds = checked_values("bounds", bounds, longest, tokens, tokens)
        if key_bounds is not None:
            key_bounds = checked_values("key_bounds", key_bounds, longest_key, keys, keys)
    return hopper.attend(call, q, k, v, sinks, bounds, bounds if key_bounds is None else key_bounds)


def varlen_attention_is_fused(
    device: torch.device | str,
    dtype: torch.dtype,
    width: int,
    *,
    dropout: float = 0.0,
    window: bool = False,
    sinks: bool = False,
    softcap: bool = False,
    key_bounds: bool = False,
) -> bool:
    """Whether `varlen_attention` now fuses such a call, which then never waits for the GPU.

    A CUDA graph can then hold it, and its bounds may take new values between replays. `dtype` is
    that after autocast, `width` the larger of q's and v's, and the flags say what the call is
    given. A call with no tokens, or with more than 65,535 sequences, is never fused, and
    nor is one with a soft cap if that is above 1,000 or the two widths differ.
    """
    device, options = torch.device(device), (dropout, window, sinks, softcap, key_bounds)
    if _route(device, dtype, width, *options) is not None:
        return True
    return not dropout and hopper.serves(device, dtype, width, softcap)


def varlen_attention_is_own(device: torch.device | str, dtype: torch.dtype, width: int) -> bool:
    """Whether `varlen_attention` now runs our own kernels for such heads, if it has no dropout."""
    return hopper.serves(torch.device(device), dtype, width, False)


def _route(
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    dropout: float,
    window: bool,
    sinks: bool,
    softcap: bool,
    key_bounds: bool,
) -> Callable[..., Tensor] | None:
    if softcap or dropout == 1:
        return None
    if attention.has_flash(device, dtype, width, dropout > 0, window):
        return fused.flash
    if not (dropout or window or sinks or key_bounds) and attention.has_efficient(device, dtype):
        return fused.efficient
    return None


def is_launchable(q: Tensor, bounds: Tensor) -> bool:
    return q.numel() > 0 and bounds.numel() <= attention.MOST_SEQUENCES + 1


def check_dropout(dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ValueError(f"the probability of dropout must be from 0 to 1, got {dropout}")


def settled_bounds(
    name: str, bounds: Tensor, longest_name: str, longest: Any, x: Tensor
) -> tuple[Tensor, int]:
    """Contiguous bounds for the rows of `x`, and a longest length that does not exceed those."""
    is_list = bounds.dim() == 1 and bounds.numel() > 0
    if bounds.dtype is not torch.int32 or not is_list or bounds.device != x.device:
        refuse(name, f"int32 of shape [sequences + 1] on {x.device}", bounds)
    tokens = x.shape[0]
    if not hasattr(longest, "__index__") or longest < min(tokens, 1):
        raise ValueError(f"{longest_name} must be a positive integer, got {longest!r}")
    return bounds.contiguous(), min(operator.index(longest), tokens)


def checked_values(name: str, bounds: Tensor, longest: int, least_end: int, tokens: int) -> Tensor:
    """Bounds rise from 0, in steps of at most `longest`, to between `least_end` and `tokens`."""
    in_range(f"the first of {name}", bounds[:1], 0, 0)
    words = f"each of {name}, given the one before it and the longest length,"
    bounds = in_range(words, bounds, 0, tokens, max_step=longest)
    if least_end:
        in_range(f"the last of {name}", bounds[-1:], least_end, tokens)
    return bounds


def _is_autocast(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype is not torch.float64


def _check_heads(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[int, ...]:
    """The counts of queries and of keys, and the widths of `q` and of `v`."""
    check_floating("q", q, "tokens", "heads", "width")
    (tokens, heads, width), dtype, device = q.shape, q.dtype, q.device
    for name, x in (("k", k), ("v", v)):
        if x.dim() != 3 or x.dtype is not dtype or x.device != device:
            refuse(name, f"{dtype} of shape [key tokens, key heads, width] on {device}", x)
    (keys, key_heads, key_width), (values, value_heads, value_width) = k.shape, v.shape
    if not width:
        refuse("q", "at least one channel wide", q)
    if key_width != width or not key_heads or heads % key_heads:
        refuse("k", f"{width} wide, with a count of heads that divides the {heads} of q", k)
    if values != keys or value_heads != key_heads:
        refuse("v", f"of shape [{keys}, {key_heads}, width], as k is", v)
    if sinks is not None:
        check_like("sinks", sinks, (heads,), q)
    return tokens, keys, width, value_width


def _sides(window: Any, longest: int, longest_key: int) -> tuple[int | None, int | None]:
    """A side that hides no key becomes None."""
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not is_pair or not all(n is None or (isinstance(n, int) and n >= 0) for n in window):
        raise ValueError(f"window must be (before, after), each from 0 up or None, got {window!r}")
    left, right = window
    return (
        None if left is None or left >= longest_key - 1 else left,
        None if right is None or right >= longest - 1 else right,
    )
