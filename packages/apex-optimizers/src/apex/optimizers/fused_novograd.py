"""NovoGrad."""

from __future__ import annotations

import functools
from typing import Any, Iterable, List, Sequence, Tuple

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

# A group's 16-bit parameters that have state, and its others.
Owners = Tuple[List[Tensor], List[Tensor]]


class FusedNovoGrad(FusedOptimizer):
    """Adam with one second moment a tensor: n, a running norm of its gradient.

        n = sqrt(beta2 * n^2 + (1 - beta2) * |g|^2)
        m = beta1 * m + (1 - beta1) * g
        p = p - lr * ((m / c1) / D + weight_decay * p),    D = n / sqrt(c2) + eps

    with c as in `FusedAdam`. With `norm_type=0`, n is a plain running mean of max |g|. It starts at
    the first gradient's norm, or at 0 with `init_zero`, and is corrected for bias either way, so
    the first steps are small. `reg_inside_moment` feeds g / D + weight_decay * p to m instead.

    `group["exp_avg_sq"]` holds n in two tensors, for the 16-bit parameters and for the others, in
    the order of the parameters that have state. They follow a parameter that is moved or cast.
    `apex.optimizers` describes the other options.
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
        # By its id, each group that has norms, and whose they are.
        self._records: dict[int, tuple[Group, Owners]] = {}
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

    def state_dict(self) -> dict[str, Any]:
        self._realign()
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        self._realign()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._records = {}
        for group in self.param_groups:
            owners = self._owners_in(group)
            if _fit(group, owners):
                self._records[id(group)] = group, owners

    def _owners_in(self, group: Group) -> Owners:
        return _owners(group, map(self.state.get, group["params"]))

    def _step(self, grad_scaler: Any) -> None:
        for group, owners in self._realign():
            _check_norms(group, owners, RuntimeError)
        super()._step(grad_scaler)

    def _realign(self) -> list[tuple[Group, Owners]]:
        """Put the norms in their parameters' present order. Returns the groups that have norms."""
        if self._was_cleared():
            return []
        moved, held = [], []
        for group in self.param_groups:
            owners, (_, before) = self._owners_in(group), self._records.get(id(group), (None, ()))
            if _ids(owners) != _ids(before) and group["params"]:
                moved.append((group, owners))
            if _NORMS in group and group["params"]:
                held.append((group, owners))
        if moved:
            self._move(moved)
        return held

    def _move(self, moved: Sequence[tuple[Group, Owners]]) -> None:
        known = {
            id(param): norm
            for group, owners in self._records.values()
            if _fit(group, owners)
            for params, norms in zip(owners, group[_NORMS])
            for param, norm in zip(params, norms)
        }
        for group, owners in moved:
            left = not any(owners) and id(group) in self._records
            if left or (any(owners) and all(id(p) in known for some in owners for p in some)):
                empty = torch.empty(0, dtype=torch.float32, device=group["params"][0].device)
                pieces = [[known[id(p)].to(empty.device)[None] for p in some] for some in owners]
                group[_NORMS] = [torch.cat([empty, *some]) for some in pieces]
            elif _NORMS in group:  # Other tensors have taken the parameters' places, as amp's do.
                _follow_cast(group, owners)
        for group, owners in moved:
            if _fit(group, owners):
                self._record(group, owners)

    def _record(self, group: Group, owners: Owners) -> None:
        if id(group) not in self._records:  # It may be a copy, which takes the original's place.
            self._records = {k: v for k, v in self._records.items() if _ids(v[1]) != _ids(owners)}
        self._records.pop(id(group), None)  # Of two records of one parameter, the later counts.
        self._records[id(group)] = group, owners

    def _split(self, group: Group, params: Sequence[Tensor], states: Sequence[Any]) -> list[bool]:
        return [p.dtype in HALF_DTYPES for p in params]

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["norm_type"] not in (0, 2) and not group["init_zero"]:
            raise RuntimeError(
                f"norm_type must be 2, or 0 for the largest magnitude, got {group['norm_type']}"
            )

    def _restore(self, group: Group, states: Sequence[dict[str, Any]]) -> None:
        if states and (_NORMS in group or any(states)):
            owners = _owners(group, states)
            _follow_cast(group, owners)
            _check_norms(group, owners, ValueError)
            device = group["params"][0].device if group["params"] else None
            group[_NORMS] = [norms.to(device) for norms in group[_NORMS]]

    def _restart(self, group: Group) -> None:
        super()._restart(group)
        group.pop(_NORMS, None)
        self._records.pop(id(group), None)

    def _prime(self, group: Group) -> None:
        super()._prime(group)
        owners = self._owners_in(group)
        self._record(group, owners)
        like = group["params"][0].device
        group[_NORMS] = [
            torch.zeros(len(some), dtype=torch.float32, device=like) for some in owners
        ]

    def _update(self, group: Group, parts: Sequence[Part], controls: Controls) -> None:
        moments = Moments.of(group, bool(self.moment_mode))
        empty = torch.empty(0, dtype=torch.float32, device=group["params"][0].device)
        stored = list(group.get(_NORMS, (empty, empty)))
        owners = self._owners_in(group)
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
                counted = part.counted(controls)
                pieces.append(rules.novograd(part.batch, counted, moments, running, max_norm))
                order += part.params
            if len(order) < len(owners[kind]):
                pieces.append(stored[kind] if old else empty.new_zeros(len(owners[kind])))
                order += old or owners[kind]
            if pieces:
                pieces = [piece.to(empty.device) for piece in pieces]
                joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
                stored[kind] = _select(joined, order, owners[kind])
        group[_NORMS] = stored
        self._record(group, owners)


def _kind(param: Tensor) -> int:
    return 0 if param.dtype in HALF_DTYPES else 1


def _owners(group: Group, states: Iterable[Any]) -> Owners:
    """The parameters that the two tensors of norms belong to."""
    owners: Owners = ([], [])
    for param, state in zip(group["params"], states):
        if state and "exp_avg" in state:
            owners[_kind(param)].append(param)
    return owners


def _shapes(group: Group) -> list[tuple[int, ...]]:
    return [tuple(getattr(norms, "shape", ())) for norms in group.get(_NORMS, ())]


def _ids(owners: Sequence[Sequence[Tensor]]) -> list[list[int]]:
    return [list(map(id, some)) for some in owners]


def _fit(group: Group, owners: Owners) -> bool:
    return _shapes(group) == [(len(some),) for some in owners]


def _follow_cast(group: Group, owners: Owners) -> None:
    """Swap the two tensors of norms if the whole group has been cast to or from 16 bits."""
    if not all(owners) and _fit(group, (owners[1], owners[0])):
        group[_NORMS] = group[_NORMS][::-1]


def _check_norms(group: Group, owners: Owners, error: type[Exception]) -> None:
    wanted = [(len(params),) for params in owners]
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
