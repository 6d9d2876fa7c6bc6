"""This family's part in `apex.fuse`."""

from __future__ import annotations

from typing import Any, Callable

from torch import nn

from apex._core.fuse import FuseReport, require_module, swap_modules
from apex._core.swap import Swap
from apex._models import experts, layers, lora, patches, trainer
from apex._models.loss import fuse_loss
from apex._models.replay.swaps import replay_layers

# Each returns a swap, or None for a module that is not of its kind, or raises `Unproven`.
_CHOOSERS: tuple[Callable[[nn.Module], Swap | None], ...] = (
    experts.choose,
    lora.choose,
    patches.choose,
    layers.choose,
)


def choose(module: nn.Module) -> Swap | None:
    return next(filter(None, (chooser(module) for chooser in _CHOOSERS)), None)


def fuse(target: Any, loss: bool | None, graphs: bool) -> FuseReport:
    if not trainer.is_trainer(target):
        return _fuse_model(target, bool(loss), graphs)
    report = _fuse_model(target.model, loss is not False, graphs)
    trainer.fuse_optimizer(target, report)
    make_model = target.call_model_init

    def make_fused_model(*args: Any, **kwargs: Any) -> Any:
        model = make_model(*args, **kwargs)
        report.graphs = _fuse_model(model, loss is not False, graphs).graphs
        return model

    target.call_model_init = make_fused_model
    return report


def _fuse_model(target: Any, loss: bool, graphs: bool) -> FuseReport:
    require_module(target)
    report = swap_modules(target)
    if loss:
        fuse_loss(target, report)
    if graphs:
        replay_layers(target, report)
    return report
