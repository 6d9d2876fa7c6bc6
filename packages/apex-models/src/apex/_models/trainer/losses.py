"""Keeps the logits lazy where a `Trainer` smooths labels itself, or evaluates without them."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor
from torch.nn import functional

from apex._models.head import loss, targets
from apex._models.head.lazy_logits import LazyLogits
from apex._models.libraries import transformers
from apex._models.trainer.attachment import attach


class _Smoother:
    """Stands for the trainer's `LabelSmoother`, whose settings it reads."""

    def __init__(self, original: Any) -> None:
        vars(self)["original"] = original

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)

    def __call__(self, output: Any, labels: Any, shift_labels: bool = False, **count: Any) -> Any:
        logits = output["logits"] if isinstance(output, dict) else output[0]
        if not isinstance(logits, LazyLogits) or labels.shape != logits.shape[:-1]:
            return self.original(output, labels, shift_labels, **count)
        if shift_labels:
            logits, labels = logits[..., :-1, :].contiguous(), labels[..., 1:]
        items = count.get("num_items_in_batch")
        found = functional.cross_entropy(
            logits.float().view(-1, logits.shape[-1]),
            labels.reshape(-1),
            ignore_index=self.ignore_index,
            label_smoothing=self.epsilon,
            reduction="mean" if items is None else "sum",
        )
        logits.head.on_loss()
        items = items.to(found.device) if isinstance(items, Tensor) else items
        return found if items is None else found / items


def fuse(trainer: Any) -> None:
    """A sharded weight is gone once the model returns, so only whole ones serve later."""
    if not transformers.has_whole_weights(trainer):
        return
    plain_loss, plain_loop = trainer.compute_loss, trainer.evaluation_loop

    @functools.wraps(plain_loss)
    def compute_loss(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        smooths = isinstance(trainer.label_smoother, _Smoother) and not trainer.compute_loss_func
        if not (smooths and "labels" in inputs):
            return plain_loss(model, inputs, *args, **kwargs)
        inputs["labels"] = targets.counted(inputs["labels"])
        with loss.labels_follow():
            return plain_loss(model, inputs, *args, **kwargs)

    @functools.wraps(plain_loop)
    def evaluation_loop(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(plain_loop).bind(*args, **kwargs).arguments
        loss_only = given.get("prediction_loss_only")
        loss_only = trainer.args.prediction_loss_only if loss_only is None else loss_only
        if not loss_only and trainer.preprocess_logits_for_metrics is None:
            return plain_loop(*args, **kwargs)
        with loss.evaluation():
            return plain_loop(*args, **kwargs)

    attach(trainer, trainer, "evaluation_loop", evaluation_loop)
    if type(trainer.label_smoother) is transformers.find("LabelSmoother"):
        attach(trainer, trainer, "label_smoother", _Smoother(trainer.label_smoother))
        attach(trainer, trainer, "compute_loss", compute_loss)
