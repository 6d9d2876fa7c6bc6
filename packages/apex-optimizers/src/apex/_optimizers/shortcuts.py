"""Jobs that PyTorch's fused CPU optimizers do in one pass. See `eager.Shortcut`."""

from __future__ import annotations

import torch

from apex._core import compat
from apex._optimizers.eager import Scalars, is_one
from apex._optimizers.job import Job
from apex._optimizers.statements import Moments

# A step count at which both bias corrections are 1.
_ENDLESS = 1e30


def adam(job: Job, now: Scalars) -> bool:
    if not _is_plain(job, now):
        return False
    h = Moments(*job.arguments)
    grads, params, first_moments, second_moments = map(list, job.lists)
    step = torch.tensor(now.step if h.debias else _ENDLESS, dtype=torch.float32, device="cpu")
    (torch._fused_adamw_ if h.decoupled else torch._fused_adam_)(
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
    torch._fused_sgd_(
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
        compat.HAS_FUSED_CPU_OPTIMIZERS
        and now.device.type == "cpu"
        and set(job.bucket.dtypes) == {now.dtype}
        and not job.model
        and is_one(now.scale * now.clip)
    )
