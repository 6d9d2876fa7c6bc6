"""Spares a `Trainer` two waits for the GPU: to upload a batch, and to ask if a loss is finite.

The host then prepares the optimizer's step and the next forward while the GPU is still busy.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

import torch
from torch import Tensor

from apex._core.compat import subclasses
from apex._core.compat.tensors import version_of
from apex._fuse.proof import source
from apex._models.head.targets import copy_to_host
from apex._models.trainer.attachment import attach

_LIBRARIES = ("transformers.", "trl.")


class _Loss(Tensor):
    on_host: Callable[[], Tensor]
    version: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with subclasses.functions_disabled():
            if (
                func in (torch.isnan, torch.isinf)
                and args
                and version_of(args[0]) == args[0].version
            ):
                return func(args[0].on_host())
            return func(*args, **kwargs or {})


def _upload_without_waiting(trainer: Any) -> None:
    """Only for collators that make new tensors: another might reuse one that is being copied."""
    plain_loader = trainer.get_train_dataloader

    @functools.wraps(plain_loader)
    def get_train_dataloader() -> Any:
        config, collator = trainer.accelerator.dataloader_config, trainer.data_collator
        home = source.home(collator) if inspect.isfunction(collator) else type(collator).__module__
        before = config.non_blocking
        config.non_blocking = before or home.startswith(_LIBRARIES)
        try:
            return plain_loader()
        finally:
            config.non_blocking = before

    attach(trainer, trainer, "get_train_dataloader", get_train_dataloader)


def fuse(trainer: Any) -> None:
    if not subclasses.HAS_WRAPPERS or trainer.args.device.type not in ("cuda", "cpu"):
        return
    plain_step, plain_backward = trainer.training_step, trainer.accelerator.backward
    copied: list[tuple[Tensor, int, Callable[[], Tensor]]] = []

    @functools.wraps(plain_backward)
    def backward(loss: Any, **kwargs: Any) -> Any:
        if trainer.args.logging_nan_inf_filter and type(loss) is Tensor and loss.dim() == 0:
            copied[:] = [(loss.detach(), version_of(loss), copy_to_host(loss.detach()))]
        return plain_backward(loss, **kwargs)

    @functools.wraps(plain_step)
    def training_step(*args: Any, **kwargs: Any) -> Any:
        found = plain_step(*args, **kwargs)
        if copied and type(found) is Tensor:
            loss, version, on_host = copied.pop()
            if found.is_set_to(loss) and version_of(loss) == version:
                found = found.as_subclass(_Loss)
                found.on_host, found.version = on_host, version_of(found)
        return found

    attach(trainer, trainer.accelerator, "backward", backward)
    attach(trainer, trainer, "training_step", training_step)
    if trainer.args.device.type == "cuda":
        _upload_without_waiting(trainer)
