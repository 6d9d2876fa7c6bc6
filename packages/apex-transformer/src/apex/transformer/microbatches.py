"""How many micro-batches each rank runs for one global batch."""

from __future__ import annotations

from abc import ABC, abstractmethod

__all__ = ["ConstantNumMicroBatches", "NumMicroBatchesCalculator", "RampupBatchsizeNumMicroBatches"]


class NumMicroBatchesCalculator(ABC):
    micro_batch_size: int
    num_micro_batches: int
    current_global_batch_size: int

    def get(self) -> int:
        return self.num_micro_batches

    def get_current_global_batch_size(self) -> int:
        return self.current_global_batch_size

    @abstractmethod
    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        """Follow the progress of training. The check is that the batch divides evenly."""


class ConstantNumMicroBatches(NumMicroBatchesCalculator):
    def __init__(
        self, global_batch_size: int, micro_batch_size: int, data_parallel_size: int
    ) -> None:
        self.micro_batch_size, self.current_global_batch_size = micro_batch_size, global_batch_size
        self.num_micro_batches = _count(global_batch_size, micro_batch_size * data_parallel_size)

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        """The size stays as it is."""


class RampupBatchsizeNumMicroBatches(NumMicroBatchesCalculator):
    """The batch grows in equal increments over the first `ramup_samples`, as Apex spells it."""

    def __init__(
        self,
        start_batch_size: int,
        batch_size_increment: int,
        ramup_samples: int,
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int,
    ) -> None:
        rise = global_batch_size - start_batch_size
        sizes = (start_batch_size, batch_size_increment, micro_batch_size, data_parallel_size)
        if min(sizes) < 1 or min(rise, ramup_samples) < 0 or rise % batch_size_increment:
            raise AssertionError(
                f"a ramp needs positive sizes, and whole increments of {batch_size_increment} that "
                f"lead up from {start_batch_size} to {global_batch_size}, over {ramup_samples} "
                "samples, which must not be negative"
            )
        self.start_batch_size, self.batch_size_increment = start_batch_size, batch_size_increment
        self.ramup_samples, self.global_batch_size = ramup_samples, global_batch_size
        self.micro_batch_size, self.data_parallel_size = micro_batch_size, data_parallel_size
        self.update(0, False)

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        size, increment = self.global_batch_size, self.batch_size_increment
        if consumed_samples < self.ramup_samples:
            increments = (size - self.start_batch_size) // increment
            taken = int(consumed_samples * increments // self.ramup_samples)
            size = self.start_batch_size + increment * taken
        at_once = self.micro_batch_size * self.data_parallel_size
        self.num_micro_batches = _count(size, at_once) if consistency_check else size // at_once
        self.current_global_batch_size = size


def _count(batch_size: int, at_once: int) -> int:
    if not 0 < at_once <= batch_size or batch_size % at_once:
        raise AssertionError(
            f"the global batch size must be a positive multiple of {at_once}, which is "
            f"micro_batch_size times data_parallel_size, got {batch_size}"
        )
    return batch_size // at_once
