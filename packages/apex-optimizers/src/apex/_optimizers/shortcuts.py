"""Jobs that PyTorch's fused CPU optimizers do in one pass. See `eager.Shortcut`."""

from __future__ import annotations

import torch

from apex._core.compat import optimizers as native
from apex._optimizers.eager import Scalars, is_one
from apex._optimizers.job import Job
from apex._optimizers.statements import Moments

# A step count at which both bias corrections are 1.
_ENDLESS = 1e30


def adam(job: Job, now: Scalars) -> bool:
    h = Moments(*job.arguments)
    # PyTorch always corrects bias, which no step count undoes for a beta of 1.
    if not _is_plain(job, now) or max(now.rounded(h.beta1), now.rounded(h.beta2)) >= 1:
        return False
    grads, params, first_moments, second_moments = map(list, job.lists)
    step = torch.tensor(now.step if h.debias else _ENDLESS, dtype=torch.float32, device="cpu")
    (native.fused_adamw if h.decoupled else native.fused_adam)(
        params,
        grads,
        first_moments,
        second_moments,
        [],
        [step] * len(params),
        lr=now.lr,
        beta1=now.rounded(h.beta1),
        beta2=now.rounded(h.beta2),
        weight_decay=h.decay,
        eps=h.eps,
        amsgrad=False,
        maximize=False,
    )
    return True


def sgd(job: Job, now: Scalars) -> bool:
    momentum, dampening, decay, nesterov, first, decay_after = job.arguments
    if not _is_plain(job, now) or (decay_after and decay):
        return False
    grads, params, buffers = map(list, job.lists)
    native.fused_sgd(
        params,
        grads,
        buffers if momentum else [],
        weight_decay=decay,
        momentum=momentum,
        lr=now.lr,
        dampening=dampening,
        nesterov=nesterov,
        maximize=False,
        is_first_step=first,
    )
    return True


def _is_plain(job: Job, now: Scalars) -> bool:
    return (
        native.HAS_FUSED_CPU_OPTIMIZERS
        and now.device.type == "cpu"
        and set(job.bucket.dtypes) == {now.dtype}
        and not job.model
        and is_one(now.scale * now.clip)
    )
