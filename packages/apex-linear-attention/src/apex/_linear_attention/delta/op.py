"""The public function, its checks, and the declaration of its operator."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from apex._core import modes
from apex._core.checks import check_like, refuse
from apex._core.declare import Operator
from apex._core.gpu import get_gpu
from apex._core.tensors import compute_type
from apex._linear_attention.bounds import check_bounds
from apex._linear_attention.delta import launch, plans
from apex._linear_attention.delta.reference import reference


class Options(NamedTuple):
    scale: float | None
    normalize: bool
    eps: float
    return_state: bool


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    bounds: Tensor | None = None,
    *,
    normalize: bool = False,
    eps: float = 1e-6,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """The outputs, shaped as `v`, of a state S [width, value width] for each sequence and head.

    At each token, S *= exp(g), then S += beta * outer(k, v - k @ S), and the output is
    scale * q @ S.

    `q`, `k`      [batch, tokens, key heads, width]. All five tensors may lack the batch.
    `v`           [batch, tokens, heads, value width]. Each key head serves `heads / key heads`
                  neighbouring heads. Autocast casts `q`, `k` and `v`.
    `g`, `beta`   [batch, tokens, heads], in any floating-point dtypes. `g` is at most 0, and may
                  be -inf.
    `bounds`      int32 [sequences + 1] on the device of `q`, rising from 0 to at most `tokens`,
                  for a batch of one row. Sequence i has the tokens from `bounds[i]` to before
                  `bounds[i + 1]`, and may be empty. Tokens after the last bound give zeros and get
                  zero gradients. Bad bounds are an error, which costs no wait for a GPU.
    `normalize`   First multiply each head of `q` and `k` by rsqrt(its sum of squares + `eps`).
    `scale`       By default 1 / sqrt(width).
    `initial_state`  [sequences, heads, width, value width], by default zeros. Without `bounds`,
                  each row of the batch is a sequence.
    `return_state`   Return the outputs and the final state, which is fp32 unless `q` is fp64.
    """
    cast = modes.autocast_dtype(q)
    if cast is not None and not q.dtype is k.dtype is v.dtype is cast:
        q, k, v = [x.to(cast) if _is_autocast(x) else x for x in (q, k, v)]
    options = (scale, normalize, eps, return_state)
    call = _with_wider_heads if _needs_wider_heads(q, v) else delta_rule
    found = call(options, q, k, v, g, beta, initial_state, bounds)
    return found if return_state else found[0]


def gated_delta_rule_is_fused(q: Tensor, v: Tensor) -> bool:
    """Whether a call with such heads, in the dtype that autocast leaves, runs on our kernels."""
    is_half = modes.on_nvidia_gpu(q) and q.element_size() == 2
    fits = is_half and plans.serves(*_widths(q, v), v.shape[-2] // q.shape[-2])
    return fits and get_gpu(q.get_device()).arch >= plans.OLDEST_ARCH


def _widths(q: Tensor, v: Tensor) -> tuple[int, int]:
    """The least that the kernels could take."""
    return (q.shape[-1] + 63) // 64 * 64, (v.shape[-1] + 63) // 64 * 64


def _needs_wider_heads(q: Tensor, v: Tensor) -> bool:
    if not (q.dim() and v.dim()) or not (q.shape[-1] % 64 or v.shape[-1] % 64):
        return False
    return modes.on_nvidia_gpu(q) and q.element_size() == 2 and _widths(q, v)[0] in plans.WIDTHS


def _with_wider_heads(options: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
    """Channels of zeros change nothing."""
    options, (q, k, v, g, beta, state, bounds) = delta_rule.checked(options, inputs), inputs
    (width, value_width), (keys, values) = (q.shape[-1], v.shape[-1]), _widths(q, v)
    q, k = [pad(x, (0, keys - width)) if keys > width else x for x in (q, k)]
    v = pad(v, (0, values - value_width)) if values > value_width else v
    state = None if state is None else pad(state, (0, values - value_width, 0, keys - width))
    o, final = delta_rule(options, q, k, v, g, beta, state, bounds)
    final = None if final is None else final[..., :width, :value_width].contiguous()
    return o[..., :value_width].contiguous(), final


def _is_autocast(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype is not torch.float64


def _state_shape(q: Tensor, v: Tensor, bounds: Tensor | None) -> tuple[int, ...]:
    rows = q.shape[0] if q.dim() == 4 else 1
    return rows if bounds is None else bounds.shape[0] - 1, v.shape[-2], q.shape[-1], v.shape[-1]


def check(
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    bounds: Tensor | None,
) -> Options:
    if q.dim() not in (3, 4) or not q.is_floating_point():
        refuse("q", "floating-point, of shape [batch, tokens, key heads, width] or unbatched", q)
    if q.shape[-2] == 0 or q.shape[-1] == 0:
        refuse("q", "of at least one head and one channel", q)
    if k.shape != q.shape or k.dtype != q.dtype or k.device != q.device:
        refuse("k", f"{q.dtype} of shape {tuple(q.shape)} on {q.device}, as q is", k)
    if v.shape[:-2] != q.shape[:-2] or v.dtype != q.dtype or v.device != q.device:
        rows = ", ".join([str(size) for size in q.shape[:-2]])
        refuse("v", f"{q.dtype} of shape [{rows}, heads, value width] on {q.device}", v)
    if v.shape[-2] == 0 or v.shape[-2] % q.shape[-2]:
        refuse("v", f"of a count of heads that is a multiple of the {q.shape[-2]} of q", v)
    check_like("g", g, v.shape[:-1], q)
    check_like("beta", beta, v.shape[:-1], q)
    if bounds is not None:
        check_bounds(bounds, q.device)
        if q.dim() == 4 and q.shape[0] != 1:
            refuse("q", "a batch of one row, since bounds is given", q)
    if state is not None:
        check_like("initial_state", state, _state_shape(q, v, bounds), q)
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, or None, got {scale}")
    if not 0 < options.eps < math.inf:
        raise ValueError(f"eps must be positive and finite, got {options.eps}")
    return Options(scale, options.normalize, options.eps, options.return_state)


def shapes(options: Options, needs: Any, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Any:
    if not options.return_state:
        return v.new_empty(v.shape), None
    state = v.new_empty(_state_shape(q, v, others[-1]), dtype=compute_type(v.dtype))
    return v.new_empty(v.shape), state


def examples(sample: Any) -> Any:
    def tensors(*rows: int) -> tuple[Tensor, ...]:
        q, k, v = sample(*rows, 1, 64), sample(*rows, 1, 64), sample(*rows, 2, 64)
        return q, k, v, -sample(*rows, 2, scale=0.1).abs(), sample(*rows, 2, scale=0.3).abs()

    packed, state = tensors(9), sample(2, 2, 64, 64)
    bounds = torch.tensor([0, 3, 8], dtype=torch.int32, device=state.device)
    return [
        (Options(None, True, 1e-6, False), *tensors(1, 7), None, None),
        (Options(0.5, True, 1e-6, True), *packed, state, bounds),
    ]


delta_rule = Operator(
    "gated_delta_rule",
    Options,
    inputs="q k v g beta initial_state bounds",
    results="o final_state",
    constants="bounds",
    check=check,
    reference=reference,
    forward=launch.Forward,
    backward=launch.Backward,
    shapes=shapes,
    examples=examples,
)
