"""Prunes two of every four weights, a pattern that NVIDIA's sparse tensor cores accelerate."""

from apex.contrib.sparsity.asp import ASP
from apex.contrib.sparsity.semi_structured import to_semi_structured
from apex.contrib.sparsity.sparse_masklib import create_mask

__all__ = ["ASP", "create_mask", "to_semi_structured"]
