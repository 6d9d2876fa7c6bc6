"""Gives a transformers `Trainer` our Adam, and moves its clipping into the step."""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any, Iterable

import torch
from torch import Tensor

from apex._fuse.report import FuseReport
from apex._fuse.rule import Unproven, public
from apex._models.libraries import transformers
from apex._models.trainer.attachment import attach

NAME = "optimizer"
_ADAM_KEYWORDS = {"lr", "betas", "eps", "weight_decay"}
_IMPLEMENTATION_KEYWORDS = {"fused", "foreach"}
# Under the others, gradients or the optimizer belong to a library that clips them its own way.
_WHOLE_GRADIENTS = ("NO", "MULTI_GPU", "MULTI_CPU")
_GRADIENT_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


@functools.lru_cache(maxsize=None)
def _adam() -> Any:
    class FusedAdam(public("apex.optimizers:FusedAdam")):  # type: ignore[misc]
        """Saves what `torch.optim.AdamW` would, so that a plain trainer can resume the run."""

        # The trainer asks for the gradients' norm before the step, and reads it afterwards.
        promised_norm: Tensor | None = None

        def state_dict(self) -> Any:
            has_more = self.master_weights or self.remainder_bits  # From a checkpoint of ours.
            return super().state_dict() if has_more else self.torch_state_dict()

        def step(self, closure: Any = None) -> Any:
            loss = super().step(closure)
            if self.promised_norm is not None:
                self.promised_norm.fill_(
                    0.0 if self.grad_norm is None else self.grad_norm.reshape(())
                )
                self.promised_norm, self.max_grad_norm = None, None
            return loss

    return FusedAdam


def _as_fused(chosen: tuple[Any, dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
    """Our class and keywords in place of the trainer's. Raises `Unproven` for any but AdamW."""
    kind, keywords = chosen
    if kind is not torch.optim.AdamW or set(keywords) - _ADAM_KEYWORDS - _IMPLEMENTATION_KEYWORDS:
        raise Unproven(f"it is {getattr(kind, '__name__', kind)} with {sorted(keywords)}")
    own = {name: value for name, value in keywords.items() if name in _ADAM_KEYWORDS}
    # PyTorch keeps moments in the dtype of their weights, and we take no more memory than that.
    return _adam(), {"weight_decay": 1e-2, **own, "state_bits": "auto"}


def _why_clip_first(trainer: Any) -> str | None:
    """Why the gradients must be clipped before the step, if they must."""
    accelerator = trainer.accelerator
    if accelerator.distributed_type not in _WHOLE_GRADIENTS:
        return f"under {accelerator.distributed_type.value} the gradients are sharded"
    if accelerator.scaler is not None:
        return "fp16 training unscales the gradients first"
    for name in transformers.CLIPPING_METHODS:
        if getattr(type(trainer), name, None) is not getattr(
            transformers.find("Trainer"), name, None
        ):
            return f"{type(trainer).__name__} has its own {name}"
    for callback in trainer.callback_handler.callbacks:
        for event in _GRADIENT_EVENTS:
            if getattr(type(callback), event) is not getattr(
                transformers.find("TrainerCallback"), event
            ):
                return f"{type(callback).__name__}.{event} may look at the gradients"
    return None


class _Clipping:
    """Stands for the accelerator's `clip_grad_norm_`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.original = trainer, trainer.accelerator.clip_grad_norm_

    def __call__(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        optimizer = getattr(self.trainer.optimizer, "optimizer", self.trainer.optimizer)
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        # Only the trainer's own loop is known to step next, and to read the norm after that.
        in_loop = caller.f_globals["__name__"] == transformers.TRAINING_LOOP
        if in_loop and norm_type == 2 and isinstance(optimizer, _adam()):
            parameters = list(parameters)
            stepped = [weight for group in optimizer.param_groups for weight in group["params"]]
            same = _with_gradients(parameters) == _with_gradients(stepped)
            if same and stepped and _why_clip_first(self.trainer) is None:
                optimizer.max_grad_norm = max_norm
                optimizer.promised_norm = torch.full((), math.nan, device=stepped[0].device)
                return optimizer.promised_norm
        return self.original(parameters, max_norm, norm_type)


def _with_gradients(weights: Iterable[Tensor]) -> set[int]:
    return {id(weight) for weight in weights if weight.grad is not None}


def fuse(trainer: Any, report: FuseReport) -> None:
    original = trainer.get_optimizer_cls_and_kwargs

    def choose(*args: Any, **kwargs: Any) -> Any:
        """The trainer calls this as it starts, with the arguments that it has by then."""
        chosen = original(*args, **kwargs)
        try:
            return _as_fused(chosen)
        except Unproven:
            return chosen

    try:
        made = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        is_ours = made is not None and isinstance(made, _adam())
        if (made is not None and not is_ours) or trainer.optimizer_cls_and_kwargs is not None:
            raise Unproven("the trainer has been given one, or has made one already")
        if trainer.is_deepspeed_enabled:
            raise Unproven("DeepSpeed runs it")
        _as_fused(original(trainer.args, trainer.model))
        attach(trainer, trainer, "get_optimizer_cls_and_kwargs", choose)
        attach(trainer, trainer.accelerator, "clip_grad_norm_", _Clipping(trainer))
    except Unproven as reason:
        report.notes.append(f"left the optimizer alone: {reason}")
        return
    reason_to_wait = _why_clip_first(trainer)
    clipping = "in its step" if reason_to_wait is None else f"before its step: {reason_to_wait}"
    report.notes.append(f"the optimizer is FusedAdam, and gradients are clipped {clipping}")
    if type(trainer).create_optimizer is not transformers.find("Trainer").create_optimizer:
        report.notes[-1] += f", unless {type(trainer).__name__}.create_optimizer makes another"
