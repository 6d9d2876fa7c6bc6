"""LayerNorm and RMSNorm."""

from apex._norm.branches import adaptive_norm, add_branch
from apex._norm.rows import normalize, normalize_and_pass
from apex.normalization.fused_layer_norm import (
    FusedLayerNorm,
    FusedRMSNorm,
    MixedFusedLayerNorm,
    MixedFusedRMSNorm,
)

__all__ = [
    "FusedLayerNorm",
    "FusedRMSNorm",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "adaptive_norm",
    "add_branch",
    "normalize",
    "normalize_and_pass",
]
