"""Gives a transformers `Trainer` our Adam, and moves its clipping into the step."""

from __future__ import annotations

import functools
import inspect
import math
from operator import is_
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._fuse.report import FuseReport
from apex._fuse.rule import Unproven, public
from apex._models.libraries import transformers
from apex._models.trainer.attachment import attach

NAME = "optimizer"
_ADAM_KEYWORDS = {"lr", "betas", "eps", "weight_decay"}
_IMPLEMENTATION_KEYWORDS = {"fused", "foreach"}
_GROUP_KEYWORDS = {"params", "optimizer_dict"}  # The trainer takes the groups out of these.
_BITSANDBYTES_KEYWORDS = {"optim_bits", "is_paged"}
_BITSANDBYTES_STATE = {"state1", "__bnb_optimizer_quant_state__"}
_GRADIENT_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


def _counts(optimizer: Any) -> Iterator[tuple[dict[str, Any], int]]:
    """Each weight's state, and the steps that it has had."""
    for group in optimizer.param_groups:
        step = group.get("step", 0)
        for state in filter(None, map(optimizer.state.get, group["params"])):
            yield state, step - state.get("missed_steps", 0)


def _steps(optimizer: Any) -> list[Any]:
    return [state.get("step") for state in optimizer.state.values() if isinstance(state, dict)]


class _Steps:
    """FusedAdam counts in its groups. This shows each weight's count where AdamW keeps it."""

    def __init__(self) -> None:
        self._whole = torch.zeros(0, dtype=torch.float32, device="cpu")
        self._views: tuple[Tensor, ...] = ()
        self.numbers: list[int] = []
        self._shown: list[Any] = []

    def show(self, optimizer: Any) -> None:
        pairs = list(_counts(optimizer))
        self.numbers = [number for _, number in pairs]
        numbers = torch.tensor(self.numbers, dtype=torch.float32, device="cpu")
        if len(pairs) == len(self._views):
            self._whole.copy_(numbers)
        else:
            self._whole, self._views = numbers, numbers.unbind()
        for (state, _), view in zip(pairs, self._views):
            state["step"] = view
        self._shown = _steps(optimizer)

    def were_written(self, optimizer: Any) -> bool:
        steps = _steps(optimizer)
        are_ours = len(steps) == len(self._shown) and all(map(is_, steps, self._shown))
        if are_ours and self._whole.tolist() == self.numbers:
            return False
        return any(state.get("step", number) != number for state, number in _counts(optimizer))


@functools.lru_cache(maxsize=None)
def _adam() -> Any:
    class FusedAdam(public("apex.optimizers:FusedAdam")):  # type: ignore[misc]
        """Saves what `torch.optim.AdamW` would, so that a plain trainer can resume the run."""

        # The trainer asks for the gradients' norm before the step, and reads it afterwards.
        promised_norm: Tensor | None = None

        @functools.cached_property
        def weights_steps(self) -> _Steps:
            return _Steps()

        def heed_steps(self) -> None:
            """A callback may set counts back, as ReLoRA's do. Loading takes them for AdamW's."""
            if self.weights_steps.were_written(self):
                self.load_state_dict(super().state_dict())

        def state_dict(self) -> Any:
            self.heed_steps()
            has_more = self.master_weights or self.remainder_bits  # From a checkpoint of ours.
            has_more = has_more or self.state_bits == 8
            return super().state_dict() if has_more else self.torch_state_dict()

        def load_state_dict(self, state_dict: Any, **options: Any) -> None:
            if any(_BITSANDBYTES_STATE & own.keys() for own in state_dict["state"].values()):
                raise ValueError(
                    "this checkpoint is of bitsandbytes' AdamW, so "
                    "FusedAdam cannot resume it. Fuse without optimizer=True."
                )
            super().load_state_dict(state_dict, **options)
            self.weights_steps.show(self)

        def step(self, closure: Any = None) -> Any:
            self.heed_steps()
            steps, loss = self.weights_steps, super().step(closure)
            is_first = not steps.numbers
            steps.show(self)
            # AdamW counts a first step whose rates and gradients are all zero, as GRPO's may be.
            if is_first and steps.numbers and not any(steps.numbers):
                for group in self.param_groups:
                    group["step"] = group.get("step", 0) + 1
                steps.show(self)
            if self.promised_norm is not None:
                self.promised_norm.fill_(
                    0.0 if self.grad_norm is None else self.grad_norm.reshape(())
                )
                self.promised_norm, self.max_grad_norm = None, None
            return loss

    return FusedAdam


def _with_wide_embeddings(groups: Any, *, model: nn.Module, **keywords: Any) -> Any:
    """A rare token's moments would round to nothing beside a common one's."""
    wide = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    parts = [
        {**group, "params": [w for w in group["params"] if (id(w) in wide) == is_wide], **more}
        for is_wide, more in ((False, {}), (True, {"state_bits": 32}))
        for group in groups
    ]
    return _adam()([part for part in parts if part["params"]], state_bits=8, **keywords)


def _as_fused(
    chosen: tuple[Any, dict[str, Any]], model: nn.Module, is_asked: bool
) -> tuple[Any, dict[str, Any]]:
    """Our class and keywords in place of the trainer's. Raises `Unproven` for any but AdamW."""
    kind, keywords = chosen
    known = _ADAM_KEYWORDS | _GROUP_KEYWORDS
    own = {"weight_decay": 1e-2, **{name: keywords[name] for name in known & keywords.keys()}}
    if kind is torch.optim.AdamW and keywords.keys() <= known | _IMPLEMENTATION_KEYWORDS:
        # PyTorch keeps moments in the dtype of their weights, and we take no more memory than that.
        return _adam(), {**own, "state_bits": "auto"}
    name = getattr(kind, "__name__", kind)
    is_narrow = name == "AdamW" and kind.__module__.startswith("bitsandbytes.")
    is_narrow = is_narrow and keywords.get("optim_bits") == 8
    if not (is_narrow and keywords.keys() <= known | _BITSANDBYTES_KEYWORDS):
        raise Unproven(f"it is {name} with {sorted(keywords)}")
    if not is_asked:
        raise Unproven(
            "it is bitsandbytes' 8-bit AdamW. optimizer=True puts FusedAdam with 8-bit state in "
            "its place, whose checkpoints differ"
        )

    class EightBitAdam(torch.optim.Optimizer):
        """The trainer wants a class."""

        def __new__(cls, groups: Any, **keywords: Any) -> Any:
            return _with_wide_embeddings(groups, model=model, **keywords)

    return EightBitAdam, own


def _why_clip_first(trainer: Any) -> str | None:
    """Why the gradients must be clipped before the step, if they must."""
    accelerator = trainer.accelerator
    if not transformers.has_whole_weights(trainer):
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
            is_unseen = not compat.step_is_observed(optimizer)
            if same and stepped and is_unseen and _why_clip_first(self.trainer) is None:
                optimizer.max_grad_norm = max_norm
                optimizer.promised_norm = torch.full((), math.nan, device=stepped[0].device)
                return optimizer.promised_norm
        return self.original(parameters, max_norm, norm_type)


def _with_gradients(weights: Iterable[Tensor]) -> set[int]:
    return {id(weight) for weight in weights if weight.grad is not None}


def fuse(trainer: Any, is_asked: bool, report: FuseReport) -> None:
    original = trainer.get_optimizer_cls_and_kwargs

    def choose(*args: Any, **kwargs: Any) -> Any:
        """The trainer calls this as it starts, with the arguments that it has by then."""
        chosen = original(*args, **kwargs)
        try:
            return _as_fused(chosen, trainer.model, is_asked)
        except Unproven:
            return chosen

    try:
        made = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        is_ours = made is not None and isinstance(made, _adam())
        if (made is not None and not is_ours) or trainer.optimizer_cls_and_kwargs is not None:
            raise Unproven("the trainer has been given one, or has made one already")
        if trainer.is_deepspeed_enabled:
            raise Unproven("DeepSpeed runs it")
        kind, _ = _as_fused(original(trainer.args, trainer.model), trainer.model, is_asked)
        attach(trainer, trainer, "get_optimizer_cls_and_kwargs", choose)
        attach(trainer, trainer.accelerator, "clip_grad_norm_", _Clipping(trainer))
    except Unproven as reason:
        report.notes.append(f"left the optimizer alone: {reason}")
        return
    reason_to_wait = _why_clip_first(trainer)
    clipping = "in its step" if reason_to_wait is None else f"before its step: {reason_to_wait}"
    state = "" if kind is _adam() else " with 8-bit state, which is never paged"
    report.notes.append(f"the optimizer is FusedAdam{state}, and gradients are clipped {clipping}")
    if type(trainer).create_optimizer is not transformers.find("Trainer").create_optimizer:
        report.notes[-1] += f", unless {type(trainer).__name__}.create_optimizer makes another"
