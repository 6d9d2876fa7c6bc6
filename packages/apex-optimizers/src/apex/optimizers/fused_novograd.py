"""NovoGrad."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

import amp_C
from apex._optimizers import rules, shards
from apex._optimizers.base import FusedOptimizer, Group, Part
from apex._optimizers.controls import Controls
from apex._optimizers.layout import HALF_DTYPES
from apex._optimizers.statements import Moments

__all__ = ["FusedNovoGrad"]

_NORMS = "exp_avg_sq"


class FusedNovoGrad(FusedOptimizer):
    """Adam with one second moment a tensor: n, a running norm of its gradient.

        n = sqrt(beta2 * n^2 + (1 - beta2) * |g|^2)
        m = beta1 * m + (1 - beta1) * g
        p = p - lr * ((m / c1) / D + weight_decay * p),    D = n / sqrt(c2) + eps

    with c as in `FusedAdam`. With `norm_type=0`, n is a plain running mean of max |g|. It starts at
    the first gradient's norm, or at 0 with `init_zero`, and is corrected for bias either way, so
    the first steps are small. `reg_inside_moment` feeds g / D + weight_decay * p to m instead.

    `group["exp_avg_sq"]` holds n in two tensors, for the 16-bit parameters and for the others, in
    the order of the parameters that have state. `apex.optimizers` describes the other options.
    """

    _STATE = ("exp_avg",)
    _OPTIONS = ("moment_mode",)

    multi_tensor_novograd = staticmethod(amp_C.multi_tensor_novograd)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
        *,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        self.moment_mode = 0 if reg_inside_moment else 1
        super().__init__(
            params,
            {
                "lr": lr,
                "bias_correction": bias_correction,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
                "grad_averaging": grad_averaging,
                "norm_type": norm_type,
                "init_zero": init_zero,
            },
            amsgrad=amsgrad,
            set_grad_none=set_grad_none,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
        )

    @functools.cached_property
    def reg_inside_moment(self) -> bool:
        return not self.moment_mode

    def _split(self, group: Group, params: Sequence[Tensor], states: Sequence[Any]) -> list[bool]:
        return [p.dtype in HALF_DTYPES for p in params]

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["norm_type"] not in (0, 2) and not group["init_zero"]:
            raise RuntimeError(
                f"norm_type must be 2, or 0 for the largest magnitude, got {group['norm_type']}"
            )
        if _NORMS in group:
            _check_norms(group, map(self.state.get, group["params"]), RuntimeError)

    def _restore(self, group: Group, states: Sequence[dict[str, Any]]) -> None:
        if states and (_NORMS in group or any(states)):
            counts = [len(params) for params in _owners(group, states)]
            if 0 in counts and _shapes(group) == [(count,) for count in reversed(counts)]:
                group[_NORMS] = group[_NORMS][::-1]  # The whole group has been cast since.
            _check_norms(group, states, ValueError)
            device = group["params"][0].device if group["params"] else None
            group[_NORMS] = [norms.to(device) for norms in group[_NORMS]]

    def _restart(self, group: Group) -> None:
        super()._restart(group)
        group.pop(_NORMS, None)

    def _prime(self, group: Group) -> None:
        super()._prime(group)
        owners = _owners(group, map(self.state.get, group["params"]))
        like = group["params"][0].device
        group[_NORMS] = [
            torch.zeros(len(some), dtype=torch.float32, device=like) for some in owners
        ]

    def _update(self, group: Group, parts: Sequence[Part], controls: Controls) -> None:
        moments = Moments.of(group, bool(self.moment_mode))
        empty = torch.empty(0, dtype=torch.float32, device=group["params"][0].device)
        stored = list(group.get(_NORMS, (empty, empty)))
        owners = _owners(group, map(self.state.get, group["params"]))
        primed = controls.step == 1 and _NORMS in group and not any(map(Tensor.any, stored))
        for kind in (0, 1):
            own = [part for part in parts if _kind(part.params[0]) == kind]
            fresh = {id(p) for part in own if part.fresh for p in part.params}
            old = [p for p in owners[kind] if id(p) not in fresh] if _NORMS in group else []
            # The parts' new norms, then the old ones: each parameter's first entry counts.
            pieces: list[Tensor] = []
            order: list[Tensor] = []
            for part in own:
                running: Tensor | None
                if old and not (part.fresh or primed):
                    running = _select(stored[kind], old, part.params)
                else:
                    running = empty.new_zeros(len(part.params)) if group["init_zero"] else None
                max_norm = group["norm_type"] == 0
                pieces.append(rules.novograd(part.batch, controls, moments, running, max_norm))
                order += part.params
            if len(order) < len(owners[kind]):
                pieces.append(stored[kind] if old else empty.new_zeros(len(owners[kind])))
                order += old or owners[kind]
            if pieces:
                pieces = [piece.to(empty.device) for piece in pieces]
                joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
                stored[kind] = _select(joined, order, owners[kind])
        group[_NORMS] = stored


def _kind(param: Tensor) -> int:
    return 0 if param.dtype in HALF_DTYPES else 1


def _owners(group: Group, states: Iterable[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters that the two tensors of norms belong to."""
    owners: tuple[list[Tensor], list[Tensor]] = ([], [])
    for param, state in zip(group["params"], states):
        if state and "exp_avg" in state:
            owners[_kind(param)].append(param)
    return owners


def _shapes(group: Group) -> list[tuple[int, ...]]:
    return [tuple(getattr(norms, "shape", ())) for norms in group.get(_NORMS, ())]


def _check_norms(group: Group, states: Iterable[Any], error: type[Exception]) -> None:
    wanted = [(len(params),) for params in _owners(group, states)]
    shapes = _shapes(group)
    if shapes != wanted:
        raise error(
            f"a group's {_NORMS!r} must hold a norm for each 16-bit and each other parameter "
            f"that has state, in tensors of shapes {wanted}, got {shapes}"
        )


def _select(values: Tensor, owners: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
    """The values of the `wanted` parameters. Of an owner that is listed twice, the first."""
    ids, wanted_ids = list(map(id, owners)), list(map(id, wanted))
    if ids == wanted_ids:
        return values
    positions = {owner: at for at, owner in reversed(list(enumerate(ids)))}
    return values[shards.index_tensor([positions[owner] for owner in wanted_ids], values.device)]
