"""The functions of `amp_C` that update weights. The optimizer classes document the rules.

None advances `step`. A `mode` of 1 decouples the weight decay, and 0 adds it to the gradient.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._optimizers import rules
from apex._optimizers.arguments import batch_of, choice, first, per_tensor_values, scalar, untraced
from apex._optimizers.controls import Controls
from apex._optimizers.engine import Batch
from apex._optimizers.layout import Lists
from apex._optimizers.statements import Moments


@untraced
def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: Any,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: Any,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Adam on lists [g, p, m, v]. Ignores the flag."""
    batch = batch_of(noop_flag, tensor_lists, "g, p, m, v")
    moments = _moments(beta1, beta2, 1, epsilon, weight_decay, mode, bias_correction)
    rules.ADAM(batch, _controls(lr, step), *moments)


@untraced
def multi_tensor_adam_capturable(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Tensor,
) -> None:
    """Multiplies g by `inv_scale` in place, then Adam. Does nothing if the flag is set."""
    batch = batch_of(noop_flag, tensor_lists, "g, p, m, v")
    moments = _moments(beta1, beta2, 1, epsilon, weight_decay, mode, bias_correction)
    rules.ADAM_UNSCALING(batch, _controls(lr, step, inv_scale, noop_flag), *moments)


@untraced
def multi_tensor_adam_capturable_master(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Tensor,
) -> None:
    """The same on lists [g, p, m, v, master]: the rule runs on master, and p receives it."""
    batch = batch_of(noop_flag, tensor_lists, "g, p, m, v, master", (0, 4, 2, 3, 1), "w")
    moments = _moments(beta1, beta2, 1, epsilon, weight_decay, mode, bias_correction)
    rules.ADAM_UNSCALING(batch, _controls(lr, step, inv_scale, noop_flag), *moments)


@untraced
def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    wd: float,
    momentum: float,
    dampening: float,
    lr: Any,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: Any,
) -> None:
    """SGD with g * scale on lists [g, p, momentum]. A fourth list receives the new p.

    Does nothing if the flag is set.
    """
    batch = _with_optional_copy(noop_flag, tensor_lists, "g, p, momentum")
    switches = map(bool, (nesterov, first_run, wd_after_momentum))
    controls = _controls(lr, 1, scale, noop_flag)
    rules.sgd(batch, controls, float(momentum), float(dampening), float(wd), *switches)


@untraced
def multi_tensor_adagrad(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: Any,
    epsilon: float,
    mode: int,
    weight_decay: float,
) -> None:
    """Adagrad on lists [g, p, sum]. Ignores the flag."""
    batch = batch_of(noop_flag, tensor_lists, "g, p, sum")
    decoupled = choice("mode", mode, 0, 1)
    rules.ADAGRAD(batch, _controls(lr, 1), float(epsilon), float(weight_decay), decoupled)


@untraced
def multi_tensor_novograd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    grad_norms: Tensor,
    lr: Any,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: Any,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    norm_type: int,
) -> None:
    """NovoGrad on lists [g, p, m]. Updates `grad_norms` in place. Ignores the flag."""
    batch = batch_of(noop_flag, tensor_lists, "g, p, m")
    running = per_tensor_values("grad_norms", grad_norms, batch).detach()
    moments = _moments(beta1, beta2, grad_averaging, epsilon, weight_decay, mode, bias_correction)
    max_norm = choice("norm_type", norm_type, 0, 2) == 0
    if len(batch):
        norms = rules.novograd(batch, _controls(lr, step), moments, running.flatten(), max_norm)
        running.copy_(norms.view_as(running))


@untraced
def multi_tensor_lamb(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: Any,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: Any,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: float,
    use_nvlamb: bool | None = False,
) -> None:
    """LAMB on lists [g, p, m, v]. Leaves the direction u in g. Ignores the flag."""
    batch = batch_of(noop_flag, tensor_lists, "g, p, m, v")
    moments = _moments(beta1, beta2, grad_averaging, epsilon, weight_decay, mode, bias_correction)
    controls = _clipped(_controls(lr, step), global_grad_norm, max_grad_norm, noop_flag)
    _lamb(batch, controls, moments, use_nvlamb)


@untraced
def multi_tensor_lamb_mp(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: Tensor,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: Tensor,
    use_nvlamb: bool | None,
    found_inf: Tensor,
    inv_scale: Tensor,
) -> None:
    """`multi_tensor_lamb` with g * inv_scale. A fifth list receives the new p.

    Does nothing if the flag is set. `found_inf` has no effect.
    """
    batch = _with_optional_copy(noop_flag, tensor_lists, "g, p, m, v")
    moments = _moments(beta1, beta2, grad_averaging, epsilon, weight_decay, mode, bias_correction)
    controls = _controls(lr, step, inv_scale, noop_flag)
    _lamb(
        batch, _clipped(controls, global_grad_norm, max_grad_norm, noop_flag), moments, use_nvlamb
    )


@untraced
def multi_tensor_lamb_stage1_cuda(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    per_tensor_decay: Tensor,
    step: Any,
    beta1: float,
    beta2: float,
    epsilon: float,
    global_grad_norm: Tensor,
    max_global_grad_norm: float,
) -> None:
    """LAMB's moments and direction, on lists [g, p, m, v, u]. `step` counts from 0 here."""
    batch = batch_of(noop_flag, tensor_lists, "g, p, m, v, u")
    decays = per_tensor_values("per_tensor_decay", per_tensor_decay, batch)
    controls = _clipped(_controls(0, step + 1), global_grad_norm, max_global_grad_norm, noop_flag)
    if len(batch):
        rules.LAMB_STAGE1.norms(
            batch, controls, decays, *_moments(beta1, beta2, 1, epsilon, 0, 1, 1)
        )


@untraced
def multi_tensor_lamb_stage2_cuda(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    per_tensor_param_norm: Tensor,
    per_tensor_update_norm: Tensor,
    lr: Any,
    weight_decay: float,
    use_nvlamb: bool | None = False,
) -> None:
    """LAMB's step along u, on lists [p, u]. Ignores the flag."""
    batch = batch_of(noop_flag, tensor_lists, "p, u", (1, 0))
    rules.LAMB_STAGE2(
        batch,
        _controls(lr, 1),
        per_tensor_values("per_tensor_param_norm", per_tensor_param_norm, batch),
        per_tensor_values("per_tensor_update_norm", per_tensor_update_norm, batch),
        bool(use_nvlamb or weight_decay != 0),
    )


def _lamb(batch: Batch, controls: Controls, moments: Moments, use_nvlamb: bool | None) -> None:
    if not len(batch):
        return
    (g, p, m, v, *copy), names = batch.given, batch.names
    stage1 = Batch([g, p, m, v, g], [*names[:4], names[0]])
    stage2 = Batch([g, p, *copy], [*names[:2], *names[4:]], batch.model)
    stage2.require_writable("ruw")
    norms = rules.LAMB_STAGE1.norms(stage1, controls, None, *moments)
    adapt = bool(use_nvlamb or moments.decay != 0)
    rules.LAMB_STAGE2(stage2, Controls(lr=controls.lr, skip=controls.skip), *norms, adapt)


def _with_optional_copy(flag: Tensor, lists: Lists, contents: str) -> Batch:
    if len(lists) > contents.count(",") + 1:
        return batch_of(flag, lists, contents + ", copy of p", model="w")
    return batch_of(flag, lists, contents)


def _controls(lr: Any, step: Any, scale: Any = 1.0, skip: Tensor | None = None) -> Controls:
    return Controls(
        lr=scalar("lr", lr),
        step=scalar("step", step) if isinstance(step, Tensor) else int(step),
        scale=scalar("the scale", scale),
        skip=None if skip is None else first(skip),
    )


def _clipped(controls: Controls, norm: Any, limit: Any, flag: Tensor) -> Controls:
    """Clip to `limit`, which may be on the device, unless that is 0."""
    norm, limit = scalar("global_grad_norm", norm), scalar("max_grad_norm", limit)
    if not (isinstance(norm, Tensor) and norm.device == flag.device):
        norm = flag.new_ones(()) * float(norm)
    if isinstance(limit, Tensor) and limit.device == flag.device:
        norm, limit = norm.reshape(()), limit.reshape(())
        return controls._replace(norm=(norm / limit).masked_fill_(limit <= 0, 0), max_norm=1.0)
    return controls._replace(norm=norm, max_norm=float(limit)) if limit > 0 else controls


def _moments(
    beta1: Any, beta2: Any, averaging: Any, eps: Any, decay: Any, mode: Any, debias: Any
) -> Moments:
    decoupled = choice("mode", mode, 0, 1) == 1
    return Moments(
        float(beta1),
        float(beta2),
        bool(averaging),
        float(eps),
        float(decay),
        decoupled,
        bool(debias),
    )
