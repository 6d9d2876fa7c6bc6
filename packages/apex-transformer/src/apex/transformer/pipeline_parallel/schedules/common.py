"""What NeMo takes from Apex's pipeline schedules."""

from __future__ import annotations

from typing import Iterable

from torch import nn

from apex._core import lacking
from apex.transformer.pipeline_parallel.utils import listify_model

__all__ = ["listify_model"]
__getattr__ = lacking.explained(__name__)


def _calc_number_of_params(model: Iterable[nn.Module]) -> int:
    return sum(param.numel() for module in model for param in module.parameters())
