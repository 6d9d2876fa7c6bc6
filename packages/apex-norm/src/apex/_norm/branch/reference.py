"""A branch and its norm in plain PyTorch, which states their maths."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.declare import Needs, Tensors
from apex._core.draws import spared
from apex._core.tensors import compute_type


def dropout_scale(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def _dropped(options: Any, x: Tensor, seed: Any) -> Tensor:
    if seed is None:
        return x
    places = torch.arange((x.numel() + 7) // 8, device=x.device)
    kept = spared(places, 8, seed, options.dropout).flatten()[: x.numel()].reshape(x.shape)
    return x * kept * dropout_scale(options.dropout)


def _normalized(options: Any, h: Tensor) -> tuple[Tensor, Tensor]:
    """With each row's rstd."""
    h = h.to(compute_type(h.dtype))
    h = h - h.mean(-1, keepdim=True) if options.centered else h
    rstd = torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + options.eps)
    return h * rstd, rstd


def _gained(options: Any, values: Tensor, weight: Any) -> Tensor:
    if weight is None:
        return values
    gain = weight.to(values.dtype)
    return values * (gain + 1.0 if options.zero_centered else gain)


def sum_type(x: Tensor, residual: Tensor) -> torch.dtype:
    """As `torch.promote_types`, which PyTorch 2.1 cannot trace."""
    return x.dtype if x.dtype is residual.dtype else (x.new_empty(0) + residual.new_empty(0)).dtype


def forward(options: Any, x: Tensor, *others: Any) -> Tensors:
    residual, gate, weight, bias, seed = others
    h, total = x, None
    if residual is not None:
        wide = compute_type(sum_type(x, residual))
        branch = _dropped(options, x.to(wide), seed)
        branch = branch if gate is None else branch * gate.to(wide)
        h = residual.to(wide) + branch
        total = h.to(options.sum_dtype).contiguous()
        if options.norm and total.dtype is not wide:  # Its value is rounded, but not its gradient.
            h = h + (total.to(wide) - h).detach()
    if not options.norm:
        return total, None
    y = _gained(options, _normalized(options, h)[0], weight)
    y = y if bias is None else y + bias.to(y.dtype)
    return y.to(options.dtype).contiguous(), total


def check_needs(options: Any, needs: Needs) -> None:
    if needs[2] and not options.trains_gate:
        raise RuntimeError("gate needs a gradient, but this graph was traced with a frozen one")


def backward(options: Any, needs: Needs, dy: Any, dtotal: Any, *saved: Any) -> Tensors:
    check_needs(options, needs)
    h, x, gate, weight, bias, seed = saved
    if not options.norm:
        dy, dtotal = None, dy
    dweight = dbias = None
    if dy is None:
        dh = dtotal.to(compute_type(dtotal.dtype))
    else:
        n, rstd = _normalized(options, h)
        dy = dy.to(n.dtype)
        g = _gained(options, dy, weight)
        slope = (g * n).mean(-1, keepdim=True)
        dh = rstd * ((g - g.mean(-1, keepdim=True) if options.centered else g) - n * slope)
        dh = dh if dtotal is None else dh + dtotal
        dweight, dbias = dy * n, dy
    kept = _dropped(options, dh, seed)
    dx = kept if gate is None else kept * gate.to(dh.dtype)
    found = [dx.to(needs[0]) if needs[0] else None, dh.to(needs[1]) if needs[1] else None]
    terms: Any = None if x is None else kept * x.to(dh.dtype), dweight, dbias
    for term, parameter, need in zip(terms, (gate, weight, bias), needs[2:]):
        if need and term is None:
            found.append(torch.zeros_like(parameter, dtype=need))
        else:
            found.append(term.sum_to_size(parameter.shape).to(need) if need else None)
    return [None if gradient is None else gradient.contiguous() for gradient in (*found, None)]
