"""The micro-batch calculator. The schedules are left to Megatron Core."""

from apex._core import lacking
from apex.transformer.pipeline_parallel import utils

__all__ = ["utils"]
__getattr__ = lacking.explained(__name__)
