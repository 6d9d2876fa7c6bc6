"""Fused cross entropy, with Apex's interface, with PyTorch's, and with the last layer."""

from apex.contrib.xentropy.cross_entropy import FusedCrossEntropyLoss, fused_cross_entropy
from apex.contrib.xentropy.linear_cross_entropy import (
    FusedLinearCrossEntropyLoss,
    TokenStatistics,
    fused_linear_cross_entropy,
    fused_linear_log_probs,
)
from apex.contrib.xentropy.softmax_xentropy import SoftmaxCrossEntropyLoss

__all__ = [
    "FusedCrossEntropyLoss",
    "FusedLinearCrossEntropyLoss",
    "SoftmaxCrossEntropyLoss",
    "TokenStatistics",
    "fused_cross_entropy",
    "fused_linear_cross_entropy",
    "fused_linear_log_probs",
]
