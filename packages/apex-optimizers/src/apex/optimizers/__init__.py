"""Optimizers that read and write each parameter as few times as their rule allows.

All take any floating dtype, device and layout, and keep their state in fp32 (fp64 for fp64
parameters). The step count lives in the parameter group, and bias correction leaves out the steps
that a parameter has missed. All have these options:

- `master_weights` keeps an fp32 copy of each fp16 and bf16 parameter in its state, as
  `"master_param"`. An element of the parameter that is changed from outside replaces its copy.
- `stochastic_rounding` instead rounds new bf16 weights up or down at random, without bias.
- `set_grad_none` is what `zero_grad()` takes for `set_to_none`.

`FusedMixedPrecisionLamb` has `reduced_precision_dtype` in their place. `FusedAdam` and `FusedMuon`
can also hold their state in fewer bits.
"""

from apex.optimizers.fp16_optimizer import FP16_Optimizer
from apex.optimizers.fused_adagrad import FusedAdagrad
from apex.optimizers.fused_adam import FusedAdam
from apex.optimizers.fused_lamb import FusedLAMB
from apex.optimizers.fused_lion import FusedLion
from apex.optimizers.fused_mixed_precision_lamb import FusedMixedPrecisionLamb
from apex.optimizers.fused_muon import FusedMuon
from apex.optimizers.fused_novograd import FusedNovoGrad
from apex.optimizers.fused_sgd import FusedSGD

__all__ = [
    "FP16_Optimizer",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedLion",
    "FusedMixedPrecisionLamb",
    "FusedMuon",
    "FusedNovoGrad",
    "FusedSGD",
]
