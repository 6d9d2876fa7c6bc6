"""GroupNorm with an optional SiLU, fused for channels-last tensors."""

from apex.contrib.group_norm.group_norm import GroupNorm

__all__ = ["GroupNorm"]
