"""Apex's transformer package: its fused operations, and the small parts that trainers import.

Parallel layers and pipeline schedules are left to Megatron Core.
"""

from apex.transformer import (
    enums,
    functional,
    parallel_state,
    pipeline_parallel,
    tensor_parallel,
    utils,
)
from apex.transformer.enums import AttnMaskType, AttnType, LayerType

__all__ = [
    "AttnMaskType",
    "AttnType",
    "LayerType",
    "enums",
    "functional",
    "parallel_state",
    "pipeline_parallel",
    "tensor_parallel",
    "utils",
]
