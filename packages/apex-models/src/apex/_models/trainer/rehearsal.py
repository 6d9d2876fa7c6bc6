"""Computes a `Trainer`'s loss outside `train`, and leaves no trace in its logs or data order."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import random
import sys
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from apex._models.libraries import transformers
from apex._models.trainer import attachment

_LARGEST_COPY = 2**22


@contextlib.contextmanager
def random_state_kept(gpus: Sequence[int]) -> Iterator[None]:
    with torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if "numpy" in sys.modules:
            numbers = sys.modules["numpy"].random
            stack.callback(numbers.set_state, numbers.get_state())
        yield


def _copied(value: Any) -> Any:
    """The containers, records and small tensors are new, and all else is shared."""
    if type(value) is Tensor and not value.requires_grad and value.numel() <= _LARGEST_COPY:
        return value.clone()
    if dataclasses.is_dataclass(value) and not isinstance(value, torch.nn.Module):
        return copy.copy(value)
    if type(value) in (dict, collections.defaultdict):
        value = copy.copy(value)
        value.update({key: _copied(item) for key, item in value.items()})
    return copy.copy(value) if type(value) in (list, set, collections.deque) else value


def _check_repeatable(trainer: Any) -> None:
    """Workers read copies of a stream, and those of `datasets` start anew each time."""
    data = trainer.train_dataset
    is_own = isinstance(data, IterableDataset) and not type(data).__module__.startswith("datasets.")
    if is_own and not trainer.args.dataloader_num_workers:
        raise ValueError(
            f"batch must be given, since training might miss one that is drawn from this "
            f"{type(data).__name__}, which is a stream"
        )


@contextlib.contextmanager
def of(original: Any, batch: Any) -> Iterator[tuple[Any, Callable[[], Tensor]]]:
    """A twin that has the same model, and its loss for `batch` or else for its first batch."""
    trainer = object.__new__(type(original))
    vars(trainer).update(_copied(vars(original)))
    attachment.detach_twin(trainer, original)
    trainer.state, trainer.data_collator = (
        copy.deepcopy(trainer.state),
        copy.copy(trainer.data_collator),
    )
    trainer.accelerator = copy.copy(trainer.accelerator)
    trainer.current_gradient_accumulation_steps = 1
    with transformers.as_in_training(trainer):
        if batch is None:
            _check_repeatable(trainer)
            batch = transformers.first_batch(trainer)
        inputs = getattr(trainer, transformers.INPUTS_METHOD)(batch)

        def loss_of() -> Tensor:
            with trainer.compute_loss_context_manager(), trainer.accelerator.autocast():
                return trainer.compute_loss(trainer.model, copy.copy(inputs))  # type: ignore[no-any-return]

        yield trainer, loss_of
