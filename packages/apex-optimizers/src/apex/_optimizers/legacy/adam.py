"""The Adam of 2019, applied to the groups and the state of any optimizer."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core.compat.optimizers import load_hooks
from apex._optimizers import checkpoints, rules
from apex._optimizers.controls import CLIP_EPS, Controls
from apex._optimizers.engine import Batch
from apex._optimizers.groups import check_options
from apex._optimizers.layout import Lists, state_dtype
from apex._optimizers.legacy.arguments import Row, rows_by_group
from apex._optimizers.statements import Moments

MOMENTS = ("exp_avg", "exp_avg_sq")
_NAMES = ("grads", "params", *MOMENTS, "output_params")


@torch.no_grad()
def step(optimizer: Any, grads: Any, output_params: Any, scale: Any, grad_norms: Any) -> None:
    groups = optimizer.param_groups
    norms = [None] * len(groups) if grad_norms is None else list(grad_norms)
    if len(norms) != len(groups):
        raise ValueError(f"grad_norms must have {len(groups)} norms, one a group, got {len(norms)}")
    work, states = [], {}
    for group, rows, norm in zip(groups, rows_by_group(groups, grads, output_params), norms):
        # Today's class has one limit for the groups that name none.
        limit = float(group.get("max_grad_norm", getattr(optimizer, "max_grad_norm", 0)) or 0)
        controls = _clipping(rows, 1 / scale, norm, limit)
        moments = Moments.of(group, getattr(optimizer, "adam_w_mode", True))
        lots: dict[tuple[int, bool], list[list[Any]]] = {}
        for grad, param, output in rows:
            state = optimizer.state.get(param) or _new_state(param)
            count = int(state.get("step", group.get("step", 0))) + 1
            states[param] = {**state, "step": count}
            tensors = [grad, param, *(state[key] for key in MOMENTS)]
            lots.setdefault((count, output is None), []).append(
                tensors if output is None else [*tensors, output]
            )
        for (count, _), lot in lots.items():
            batch = batch_of(list(map(list, zip(*lot))))
            work.append((batch, controls._replace(lr=group["lr"], step=count), moments))
    # All input has been checked. From here on things change.
    for param, state in states.items():
        optimizer.state[param].update(state)
    for batch, controls, moments in work:
        apply(batch, controls, moments, getattr(optimizer, "eps_mode", 1))


def batch_of(lists: Lists) -> Batch:
    return Batch(lists, _NAMES, "w" if len(lists) == len(_NAMES) else "", range(2, 4))


@torch.no_grad()
def apply(batch: Batch, controls: Controls, moments: Moments, eps_mode: int) -> None:
    """Bias is corrected in the rate, so the correction scales the decay, and does not reach eps."""
    if moments.debias:
        first, second = (1 - beta**controls.step for beta in moments[:2])
        controls = controls._replace(lr=controls.lr * math.sqrt(second) / first)
    rule = rules.ADAM if eps_mode else _eps_inside_sqrt
    rule(batch, controls, *moments._replace(averaging=True, debias=False))


def load(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Unlike PyTorch's loading, this checks everything first, and does not round the moments."""
    saved = checkpoints.opened(optimizer, state_dict)
    groups, left = [], dict(saved["state"])
    state: dict[Tensor, Any] = defaultdict(dict)
    for group, options in zip(optimizer.param_groups, saved["param_groups"]):
        groups.append({**group, **copy.deepcopy(options), "params": group["params"]})
        check_options(optimizer, groups[-1])
        for param, key in zip(group["params"], options["params"]):
            own = left.pop(key, None)
            if own:
                state[param] = {**own, **{n: _loaded(param, own.get(n), key, n) for n in MOMENTS}}
    if left:
        raise ValueError(
            f"state_dict's state must have the keys that its groups list, got {list(left)}"
        )
    optimizer.__setstate__({"state": state, "param_groups": groups})
    for hook in load_hooks(optimizer, "post"):
        hook(optimizer)


def _loaded(param: Tensor, values: Any, key: Any, name: str) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != param.shape:
        raise ValueError(
            f"state_dict['state'][{key!r}][{name!r}] must be a tensor of shape "
            f"{tuple(param.shape)}, got {getattr(values, 'shape', values)}"
        )
    return torch.empty_like(param, dtype=state_dtype(param)).copy_(values)


def _new_state(param: Tensor) -> dict[str, Any]:
    zeros = {key: torch.zeros_like(param, dtype=state_dtype(param)) for key in MOMENTS}
    return {"step": 0, **zeros}


def _clipping(rows: Sequence[Row], inverse: Any, norm: Any, limit: float) -> Controls:
    if not (limit > 0 and rows):
        return Controls(scale=inverse)
    if norm is None:
        norm = rules.total_norm(Batch([[row.grad for row in rows]], _NAMES))
    norm = norm * inverse
    if isinstance(norm, Tensor):
        return Controls(scale=inverse, norm=norm, max_norm=limit, clip_eps=CLIP_EPS)
    return Controls(scale=inverse / max(1.0, (norm + CLIP_EPS) / limit))


def _eps_inside_sqrt(batch: Batch, controls: Controls, *arguments: Any) -> None:
    moments, factor = Moments(*arguments), controls.scale
    if controls.norm is not None:
        factor = factor * (controls.max_norm / (controls.norm + CLIP_EPS)).clamp(max=1.0)
    for grad, param, m, v, *outputs in zip(*batch.lists):
        g, p = (tensor.to(m.dtype).reshape(m.shape) for tensor in (grad, param))
        g = g * factor
        m.mul_(moments.beta1).add_(g, alpha=1 - moments.beta1)
        v.mul_(moments.beta2).addcmul_(g, g, value=1 - moments.beta2)
        new = p - controls.lr * (m / (v + moments.eps).sqrt() + moments.decay * p)
        for target in (param, *outputs):
            target.copy_(new.reshape(target.shape))
