"""Has only `common`. The schedules are left to Megatron Core."""

from apex._core import lacking

__getattr__ = lacking.explained(__name__)
