"""What each kernel computes, in plain PyTorch. `eager.Statement` gives the calling convention."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._optimizers.eager import Scalars, is_one, times


class Moments(NamedTuple):
    """The arguments of rules with decaying averages. Without `averaging`, m adds all of g."""

    beta1: float
    beta2: float
    averaging: bool
    eps: float
    decay: float
    decoupled: bool
    debias: bool

    @classmethod
    def of(cls, group: dict[str, Any], decoupled: bool) -> Moments:
        beta1, beta2 = map(float, group["betas"])
        averaging, debias = bool(group.get("grad_averaging", True)), bool(group["bias_correction"])
        eps, decay = float(group["eps"]), float(group["weight_decay"])
        return cls(beta1, beta2, averaging, eps, decay, bool(decoupled), debias)


def gradient(now: Scalars, g: Tensor) -> Tensor:
    """Scaled and clipped. It may be `g` itself, so it must not be changed in place."""
    return times(g, now.scale * now.clip)


def _decayed(values: Tensor, p: Tensor, decay: Any) -> Tensor:
    if isinstance(decay, Tensor):
        return torch.addcmul(values, p, decay)
    return values.add(p, alpha=decay) if decay else values


def _descend(p: Tensor, direction: Tensor, rate: Any) -> None:
    if isinstance(rate, Tensor):
        p.addcmul_(direction, rate, value=-1)
    else:
        p.add_(direction, alpha=-rate)


def _advance(now: Scalars, g: Tensor, p: Tensor, m: Tensor, v: Tensor, h: Moments) -> None:
    beta1, beta2 = now.rounded(h.beta1), now.rounded(h.beta2)
    g = g if h.decoupled else _decayed(g, p, h.decay)
    m.mul_(beta1).add_(g, alpha=1 - beta1 if h.averaging else 1)
    v.mul_(beta2).addcmul_(g, g, value=1 - beta2)


def _direction(now: Scalars, p: Tensor, m: Tensor, v: Tensor, h: Moments) -> Tensor:
    debias1 = now.debias(now.rounded(h.beta1), h.debias)
    debias2 = now.debias(now.rounded(h.beta2), h.debias)
    u = (m * debias1).div_((v * debias2).sqrt_().add_(h.eps))
    return _decayed(u, p, h.decay) if h.decoupled else u


def _trust_ratio(weight_norm: Tensor, update_norm: Tensor, adapt: bool) -> Any:
    if not adapt:
        return 1.0
    return (weight_norm / update_norm).masked_fill_((weight_norm == 0) | (update_norm == 0), 1.0)


def _squares(x: Tensor) -> Tensor:
    return x.square().sum()


def adam(now: Scalars, g: Tensor, p: Tensor, m: Tensor, v: Tensor, *moments: Any) -> None:
    _advance(now, gradient(now, g), p, m, v, Moments(*moments))
    _descend(p, _direction(now, p, m, v, Moments(*moments)), now.lr)


def adam_unscaling(now: Scalars, g: Tensor, *rest: Any) -> None:
    adam(now, g, *rest)
    g.mul_(now.scale)


def sgd(
    now: Scalars,
    g: Tensor,
    p: Tensor,
    b: Tensor,
    momentum: float,
    dampening: float,
    decay: float,
    nesterov: bool,
    first: bool,
    decay_after: bool,
) -> None:
    g = gradient(now, g) if decay_after else _decayed(gradient(now, g), p, decay)
    if momentum:
        if first:
            b.copy_(g)
        else:
            b.mul_(momentum).add_(g, alpha=1 - dampening)
        g = g.add(b, alpha=momentum) if nesterov else b
    _descend(p, _decayed(g, p, decay) if decay_after else g, now.lr)


def adagrad(
    now: Scalars, g: Tensor, p: Tensor, h: Tensor, eps: float, decay: float, decoupled: bool
) -> None:
    g = gradient(now, g) if decoupled else _decayed(gradient(now, g), p, decay)
    u = g / h.addcmul_(g, g).sqrt().add_(eps)
    _descend(p, _decayed(u, p, decay) if decoupled else u, now.lr)


def lion(
    now: Scalars, g: Tensor, p: Tensor, m: Tensor, beta1: float, beta2: float, decay: float
) -> None:
    g, beta1, beta2 = gradient(now, g), now.rounded(beta1), now.rounded(beta2)
    blend = (m * beta1).add_(g, alpha=1 - beta1)
    _descend(p, _decayed(torch.where(blend.isnan(), blend, blend.sign()), p, decay), now.lr)
    m.mul_(beta2).add_(g, alpha=1 - beta2)


def novograd(now: Scalars, g: Tensor, p: Tensor, m: Tensor, norm: Tensor, *moments: Any) -> None:
    h = Moments(*moments)
    g, beta1 = gradient(now, g), now.rounded(h.beta1)
    divisor = norm * now.debias(now.rounded(h.beta2), h.debias) ** 0.5 + h.eps
    g = g if h.decoupled else _decayed(g / divisor, p, h.decay)
    u = m.mul_(beta1).add_(g, alpha=1 - beta1 if h.averaging else 1) * now.debias(beta1, h.debias)
    _descend(p, _decayed(u / divisor, p, h.decay) if h.decoupled else u, now.lr)


def lamb_moments(
    now: Scalars, g: Tensor, p: Tensor, m: Tensor, v: Tensor, *moments: Any
) -> tuple[Tensor, Tensor]:
    _advance(now, gradient(now, g), p, m, v, Moments(*moments))
    return _squares(p), _squares(_direction(now, p, m, v, Moments(*moments)))


def lamb_weights(
    now: Scalars,
    g: Tensor,
    p: Tensor,
    m: Tensor,
    v: Tensor,
    weight_norm: Tensor,
    update_norm: Tensor,
    adapt: bool,
    *moments: Any,
) -> None:
    lamb_stage2(
        now, _direction(now, p, m, v, Moments(*moments)), p, weight_norm, update_norm, adapt
    )


def lamb_stage1(
    now: Scalars, g: Tensor, p: Tensor, m: Tensor, v: Tensor, u: Tensor, decay: Any, *moments: Any
) -> tuple[Tensor, Tensor]:
    h = Moments(*moments) if decay is None else Moments(*moments)._replace(decay=decay)
    _advance(now, gradient(now, g), p, m, v, h)
    return _squares(p), _squares(u.copy_(_direction(now, p, m, v, h)))


def lamb_stage2(
    now: Scalars, u: Tensor, p: Tensor, weight_norm: Tensor, update_norm: Tensor, adapt: bool
) -> None:
    _descend(p, u, now.lr * _trust_ratio(weight_norm, update_norm, adapt))


def muon_momentum(
    now: Scalars, g: Tensor, p: Tensor, b: Tensor, rate: float, ahead: float
) -> tuple[Tensor]:
    g = gradient(now, g)
    return (_squares(b.lerp_(g, rate).lerp(g, ahead)),)


def muon_direction(
    now: Scalars,
    g: Tensor,
    b: Tensor,
    x: Tensor,
    norm: Tensor,
    ahead: float,
    eps: float,
    size: float,
) -> None:
    torch.mul(b.lerp(gradient(now, g), ahead), size / norm.clamp(min=eps), out=x)


def l2_norms(now: Scalars, x: Tensor) -> tuple[Tensor]:
    return (_squares(times(x, now.scale)),)


def max_norms(now: Scalars, x: Tensor) -> tuple[Tensor]:
    return (times(x, now.scale).abs().amax(),)


def scale(now: Scalars, x: Tensor, y: Tensor) -> None:
    now.flag_non_finite(x)
    y.copy_(times(x, now.scale))


def scale_with_norms(now: Scalars, x: Tensor, y: Tensor) -> tuple[Tensor]:
    squares = _squares(x)
    y.copy_(times(x, now.scale))
    return (squares,)


def axpby(
    now: Scalars,
    x: Tensor,
    y: Tensor,
    out: Tensor,
    a: float,
    b: float,
    check_x: bool,
    check_y: bool,
) -> None:
    for checked, values in ((check_x, x), (check_y, y)):
        if checked:
            now.flag_non_finite(values)
    out.copy_((x * a).add_(y * b))


def clip(now: Scalars, x: Tensor) -> None:
    if not is_one(now.clip):
        x.mul_(now.clip)
