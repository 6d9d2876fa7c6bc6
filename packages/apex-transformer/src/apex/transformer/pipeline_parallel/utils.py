"""The micro-batch calculator of this process."""

from __future__ import annotations

from typing import Any, Sequence

from apex._core import lacking
from apex.transformer import microbatches

__all__ = [
    "get_current_global_batch_size",
    "get_micro_batch_size",
    "get_num_microbatches",
    "listify_model",
    "setup_microbatch_calculator",
    "update_num_microbatches",
]
__getattr__ = lacking.explained(__name__)

# NeMo reads and assigns it.
_GLOBAL_NUM_MICROBATCHES_CALCULATOR: microbatches.NumMicroBatchesCalculator | None = None


def setup_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[Any] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    """`rampup_batch_size` is None, or the first size, the increment and the samples of a ramp."""
    if _GLOBAL_NUM_MICROBATCHES_CALCULATOR is not None:
        raise AssertionError("the micro-batch calculator is set up already")
    sizes = (global_batch_size, micro_batch_size, data_parallel_size)
    _reconfigure_microbatch_calculator(rank, rampup_batch_size, *sizes)


def _reconfigure_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[Any] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    global _GLOBAL_NUM_MICROBATCHES_CALCULATOR
    sizes = (global_batch_size, micro_batch_size, data_parallel_size)
    if rampup_batch_size is None:
        _GLOBAL_NUM_MICROBATCHES_CALCULATOR = microbatches.ConstantNumMicroBatches(*sizes)
        return
    if len(rampup_batch_size) != 3:
        raise AssertionError(
            f"rampup_batch_size must be (start, increment, samples), got {rampup_batch_size}"
        )
    start, increment, samples = map(int, rampup_batch_size)
    _GLOBAL_NUM_MICROBATCHES_CALCULATOR = microbatches.RampupBatchsizeNumMicroBatches(
        start, increment, samples, *sizes
    )


def get_num_microbatches() -> int:
    return _calculator().get()


def get_micro_batch_size() -> int:
    return _calculator().micro_batch_size


def get_current_global_batch_size() -> int:
    return _calculator().get_current_global_batch_size()


def update_num_microbatches(consumed_samples: int, consistency_check: bool = True) -> None:
    _calculator().update(consumed_samples, consistency_check)


def listify_model(model: Any) -> list[Any]:
    return model if isinstance(model, list) else [model]


def _calculator() -> microbatches.NumMicroBatchesCalculator:
    if _GLOBAL_NUM_MICROBATCHES_CALCULATOR is None:
        # Apex's error, which callers may be catching.
        raise AttributeError("there is no calculator yet; call setup_microbatch_calculator first")
    return _GLOBAL_NUM_MICROBATCHES_CALCULATOR
