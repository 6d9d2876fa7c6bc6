"""Casts fp32 weights once for all the batches whose gradients a `Trainer` adds up."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._core.casts import Casts
from apex._core.compat.modules import hooks_of
from apex._core.compat.tensors import has_gradient_hooks
from apex._fuse.parts.linear import linear_of
from apex._fuse.proof import source
from apex._fuse.report import FuseReport
from apex._fuse.rule import is_plain
from apex._fuse.swap import class_forward, fusion_of
from apex._models.libraries import peft, transformers, trl
from apex._models.proof.conduct import is_known
from apex._models.tower import cuda
from apex._models.trainer.attachment import attach

NAME = "one cast"
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MLPS, _JOINT = {"SwiGLU", "GeGLU", "GELU MLP"}, "joint projections"
_KNOWN = ("transformers.", "trl.", "sentence_transformers.")
_SHARE = 0.8  # Of the memory that we may have, what a step and the copies may take together.


def _weights(model: nn.Module, is_trained: bool) -> Iterator[Tensor]:
    """Those that our dense functions read."""
    for module in model.modules():
        rules = getattr(fusion_of(module), "offers", {}).keys()
        layers = list(module.children())
        if peft.is_lora(module):
            layers = [getattr(module, "base_layer", None)]  # type: ignore[list-item]
        elif not rules & _MLPS:
            layers = list(filter(linear_of, layers))[:3] if is_trained and _JOINT in rules else []
        for linear in filter(None, map(linear_of, layers)):
            if is_plain(linear.weight):
                yield linear.weight


def _is_not_ours(function: Any) -> bool:
    return not source.home(function).startswith("apex.")


def _objection(trainer: Any) -> str | None:
    """A write through `.data` leaves no trace, so no unknown code may run inside a window."""
    for name in ("training_step", "compute_loss"):
        method = inspect.unwrap(getattr(trainer, name), stop=_is_not_ours)
        if not source.home(method).startswith(_KNOWN):
            return f"{type(trainer).__name__}.{name} may change weights between batches"
    for callback in trainer.callback_handler.callbacks:
        if not source.home(callback.on_substep_end).startswith(_KNOWN):
            return f"{type(callback).__name__}.on_substep_end may change weights between batches"
    functions = [getattr(trainer, "compute_loss_func", None), *getattr(trainer, "reward_funcs", ())]
    if any(each is not None and not isinstance(each, nn.Module) for each in functions):
        return "a loss or reward function may change weights between batches"
    modules = list(trainer.model.modules())
    code = [*map(class_forward, modules), *(hook for each in modules for hook in hooks_of(each))]
    homes = {source.home(each) for each in code if each is not None}
    if not all(is_known(home) or home.startswith(_KNOWN) for home in homes):
        return "a hook or a module's own code may change weights between batches"
    if compat.has_global_module_hooks() or any(map(has_gradient_hooks, trainer.model.parameters())):
        return "a hook may change weights between batches"
    if "lomo" in trainer.args.optim:
        return "its optimizer changes weights in backward"
    return None


class _Windows:
    """Those of one run. On a GPU the first has no copies, and shows how much memory is left."""

    def __init__(self, trainer: Any, report: FuseReport) -> None:
        self._trainer, self._report = trainer, report
        self._casts: Casts | None = None
        self._device, self._start = trainer.args.device, -1
        self._refusal: str | None = None
        self._is_inside = False

    def _decide(self) -> str | None:
        """Makes the casts, or tells why not."""
        trainer, has_memory = self._trainer, cuda.has_memory(self._device)
        if has_memory and self._start < 0:
            self._start = cuda.memory(self._device).allocated
            cuda.reset_peak(self._device)
            return "the first step is measured"
        reference = trl.reference_of(trainer)
        weights = [*_weights(trainer.model, True), *_weights(reference or nn.Module(), False)]
        casts = Casts(weights, _DTYPES[trainer.accelerator.mixed_precision])
        if not casts.bytes:
            self._refusal = "no fp32 weight goes through our products"
        elif has_memory:
            state = cuda.memory(self._device)
            need = state.peak + max(0, state.allocated - self._start) + casts.bytes
            if need > _SHARE * min(state.reserved + state.free, state.allowed):
                self._refusal = "there is too little free memory for the copies"
        self._casts = None if self._refusal else casts
        return self._refusal

    def before_batch(self) -> None:
        if not self._is_inside:
            self._is_inside = True
            reason = self._refusal or _objection(self._trainer)
            reason = reason or (self._decide() if self._casts is None else None)
            self._report.outcomes[NAME, reason] += 1
            if self._casts is not None and reason is None:
                self._casts.open()

    def close(self) -> None:
        self._is_inside = False
        if self._casts is not None:
            self._casts.close()

    def release(self) -> None:
        if self._casts is not None:
            self._casts.release()
            cuda.release_pools(self._device)  # Their graphs read the copies.


def fuse(trainer: Any, report: FuseReport) -> None:
    accelerator = trainer.accelerator
    casts = accelerator.native_amp and accelerator.mixed_precision in _DTYPES
    if not (casts and transformers.has_whole_weights(trainer)):
        return
    plain_loop, plain_step = getattr(trainer, transformers.LOOP_METHOD), trainer.training_step
    runs: list[_Windows] = []

    @functools.wraps(plain_loop)
    def loop(*args: Any, **kwargs: Any) -> Any:
        if trainer.args.gradient_accumulation_steps == 1:
            return plain_loop(*args, **kwargs)
        runs.append(_Windows(trainer, report))
        try:
            return plain_loop(*args, **kwargs)
        finally:
            runs.pop().release()

    @functools.wraps(plain_step)
    def training_step(*args: Any, **kwargs: Any) -> Any:
        if not runs:
            return plain_step(*args, **kwargs)
        runs[-1].before_batch()
        found = plain_step(*args, **kwargs)
        if trainer.accelerator.sync_gradients:
            runs[-1].close()
        return found

    attach(trainer, trainer, transformers.LOOP_METHOD, loop)
    attach(trainer, trainer, "training_step", training_step)
