"""Every rule, and the operations that take more than one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._optimizers import plans, shortcuts, statements
from apex._optimizers.controls import Controls
from apex._optimizers.engine import Batch, Rule
from apex._optimizers.narrow import SCALES
from apex._optimizers.statements import Moments
from apex._optimizers.storage import Bits

ADAM = Rule(plans.ADAM, statements.adam, shortcuts.adam)
ADAM_UNSCALING = Rule(plans.ADAM_UNSCALING, statements.adam_unscaling)
# By the bits of the moments, and by whether unscaled gradients are written back.
ADAMS = {(32, False): ADAM, (32, True): ADAM_UNSCALING}
for _spec in (plans.ADAM_16, plans.ADAM_8):
    _unscaling = _spec._replace(roles="u" * len(_spec.roles))
    ADAMS[_spec.state_bits, False] = Rule(_spec, statements.adam)
    ADAMS[_spec.state_bits, True] = Rule(_unscaling, statements.adam_unscaling)
SGD = Rule(plans.SGD, statements.sgd, shortcuts.sgd)
SGD_PLAIN = Rule(plans.SGD_PLAIN, statements.sgd, shortcuts.sgd)
ADAGRAD = Rule(plans.ADAGRAD, statements.adagrad)
LION = Rule(plans.LION, statements.lion)
NOVOGRAD = Rule(plans.NOVOGRAD, statements.novograd)
LAMB_MOMENTS = Rule(plans.LAMB_MOMENTS, statements.lamb_moments)
LAMB_WEIGHTS = Rule(plans.LAMB_WEIGHTS, statements.lamb_weights)
LAMB_STAGE1 = Rule(plans.LAMB_STAGE1, statements.lamb_stage1)
LAMB_STAGE2 = Rule(plans.LAMB_STAGE2, statements.lamb_stage2)
MUON_MOMENTUM = Rule(plans.MUON_MOMENTUM, statements.muon_momentum)
MUON_MOMENTUM_16 = Rule(plans.MUON_MOMENTUM._replace(state_bits=16), statements.muon_momentum)
MUON_DIRECTION = Rule(plans.MUON_DIRECTION, statements.muon_direction)
L2_NORMS = Rule(plans.L2_NORMS, statements.l2_norms)
MAX_NORMS = Rule(plans.MAX_NORMS, statements.max_norms)
SCALE = Rule(plans.SCALE, statements.scale)
SCALE_WITH_NORMS = Rule(plans.SCALE_WITH_NORMS, statements.scale_with_norms)
AXPBY = Rule(plans.AXPBY, statements.axpby)
CLIP = Rule(plans.CLIP, statements.clip)


def total_norm(batch: Batch, scale: float | Tensor = 1.0) -> Tensor:
    """The 0-dim L2 norm of all the tensors of a one-list batch, each multiplied by `scale`."""
    return torch.linalg.vector_norm(L2_NORMS.norms(batch, Controls(scale=scale)))


def rounds_state(batch: Batch, state_bits: Bits) -> bool:
    """Whether an optimizer's batch needs a rule that rounds bf16 state stochastically."""
    if state_bits != "auto":
        return state_bits != 32
    return any(bucket.dtypes[2] is torch.bfloat16 for bucket in batch.layout.buckets)


def adam(
    batch: Batch, controls: Controls, moments: Moments, state_bits: Bits, unscale: bool
) -> None:
    """Under a `state_bits` of 8, a batch without scales has bf16 moments."""
    bits = 8 if SCALES in batch.names else 16 if rounds_state(batch, state_bits) else 32
    ADAMS[bits, unscale](batch, controls, *moments)


def sgd(batch: Batch, controls: Controls, momentum: float, *rest: Any) -> None:
    (SGD if momentum else SGD_PLAIN)(batch, controls, momentum, *rest)


def lamb(batch: Batch, controls: Controls, moments: Moments, always_adapt: bool) -> None:
    weight_norms, update_norms = LAMB_MOMENTS.norms(batch, controls, *moments)
    adapt = always_adapt or moments.decay != 0
    LAMB_WEIGHTS(batch, controls, weight_norms, update_norms, adapt, *moments)


def novograd(
    batch: Batch, controls: Controls, moments: Moments, running: Tensor | None, max_norm: bool
) -> Tensor:
    """Returns the new running norms. Without old ones, they start at the gradients' norms."""
    grads = Batch(batch.given[:1], batch.names)
    norms = (MAX_NORMS if max_norm else L2_NORMS).norms(grads, Controls(scale=controls.scale))[0]
    if running is not None:
        running = running.to(norms)
        if max_norm:
            norms = norms.lerp_(running, moments.beta2)
        else:
            norms = norms.square_().lerp_(running.square(), moments.beta2).sqrt_()
    NOVOGRAD(batch, controls, norms, *moments)
    return norms
