"""Where Apex keeps a second, slower `SyncBatchNorm`. Here there is only one."""

from apex.parallel.optimized_sync_batchnorm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
