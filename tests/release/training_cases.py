"""Saved state that takes more than `step` and `state_dict`: shards, folders and averages.

As in `cases.py`, a case that a release has recorded must stay as it is.
"""

import io
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from apex.contrib.openfold_triton.fused_adam_swa import FusedAdamSWA
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from tests.release import cases
from tests.release.cases import BF16, wave

Adam = partial(DistributedFusedAdam, lr=0.1, betas=(0.8, 0.9))
Lamb = partial(DistributedFusedLAMB, lr=0.1, max_grad_norm=1.0)
REMAINDERS = {"store_params": False, "store_param_remainders": True, "param_sync_dtype": BF16}
# A name, what makes the optimizer, the parameters' dtype, and the arguments of `state_dict`.
SHARDED = {
    "DistributedFusedAdam": (Adam, torch.float32, {}),
    "DistributedFusedAdam-masters": (partial(Adam, dtype=torch.float32), BF16, {}),
    "DistributedFusedAdam-remainders": (partial(Adam, dtype=torch.float32, **REMAINDERS), BF16, {}),
    "DistributedFusedAdam-scaled": (
        partial(Adam, dtype=torch.float16, with_scaled_states=True, param_sync_dtype=BF16),
        BF16,
        {},
    ),
    "DistributedFusedLAMB": (Lamb, BF16, {}),
    "DistributedFusedLAMB-gathered": (Lamb, torch.float32, {"gather": True}),
}
# The optimizers of `cases.py` that are also saved by `torch.distributed.checkpoint`.
FOLDERS = ("FusedAdam", "FusedAdam-masters", "FusedAdam-8+8", "FusedMuon", "FusedNovoGrad")


def backward(params, seed):
    sum((param.float() * wave(*param.shape, seed=seed)).sum() for param in params).backward()


def run_shards(name, steps, file=None):
    """On each of two ranks: go on from `file`, and return the file that it would save then."""
    make, dtype, options = SHARDED[name]
    weights, state = cases.from_bytes(file) if file else (cases.parameters("", dtype), None)
    params = [nn.Parameter(weight) for weight in weights]
    optimizer = make([{"params": params[:2], "weight_decay": 0.1}, {"params": params[2:]}])
    if state is not None:
        optimizer.load_state_dict(state)
    for step in steps:
        optimizer.zero_grad()
        backward(params, 2 * step + dist.get_rank())
        optimizer.step()
    state, file = optimizer.state_dict(**options), io.BytesIO()
    torch.save(([param.detach().clone() for param in params], state), file)
    return file.getvalue()


def averaging(weights, averages):
    copies = [nn.Parameter(weight.to(BF16)) for weight in weights]
    return FusedAdamSWA(weights, copies, averages, 0.75, lr=0.1, weight_decay=0.1)


def take_averaged_steps(optimizer, steps):
    """The weights afterwards, then their averages."""
    for step in steps:
        optimizer.zero_grad()
        backward(optimizer.compute_param_groups[0]["params"], step)
        optimizer.step()
    return optimizer.param_groups[0]["params"], optimizer.swa_param_groups[0]["params"]
