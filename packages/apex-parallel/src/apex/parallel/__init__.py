"""Data-parallel training and synchronized batch norm, on `torch.distributed`."""

import torch.distributed

from apex.parallel import LARC
from apex.parallel.distributed import DistributedDataParallel, Reducer
from apex.parallel.optimized_sync_batchnorm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

# A PyTorch built without the distributed package has none, and can still use the rest.
ReduceOp = getattr(torch.distributed, "ReduceOp", None)

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]
