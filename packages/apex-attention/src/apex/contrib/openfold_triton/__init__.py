"""What OpenFold takes from Apex. Despite the name, nothing here needs Triton."""

from __future__ import annotations

from typing import Any

from apex.contrib.openfold_triton.layer_norm import LayerNormSmallShapeOptImpl
from apex.contrib.openfold_triton.mha import AttnBiasJIT, AttnNoBiasJIT, AttnTri, CanSchTriMHA

__all__ = [
    "AttnBiasJIT",
    "AttnNoBiasJIT",
    "AttnTri",
    "CanSchTriMHA",
    "LayerNormSmallShapeOptImpl",
    "sync_triton_auto_tune_cache_across_gpus",
]

_tuneable_triton_kernels: dict[str, Any] = {}


def sync_triton_auto_tune_cache_across_gpus(strict: bool = True, verbose: bool = False) -> None:
    """Has no effect: no kernel is tuned at run time, so all ranks already run the same ones."""
