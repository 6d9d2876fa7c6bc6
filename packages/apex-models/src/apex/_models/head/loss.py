"""`apex.fuse(model, loss=True)`: a training call with labels gets lazy logits from its head.

The model's own `forward` and loss function run as they are, so nothing here knows their formulas.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from typing import Any, Iterator

import torch
from torch import nn

from apex import FallbackWarning
from apex._core.compat import subclasses
from apex._fuse import swap
from apex._fuse.report import FuseReport
from apex._fuse.rule import Rule, Unproven, Wrapper
from apex._models.head import layer, scores, targets
from apex._models.head.lazy_logits import FUSED_LOSS, Head
from apex._models.libraries import transformers, trl
from apex._models.tower.arguments import parameters_of
from apex._models.tower.packing import scope

NAME = "loss without logits"


class _Calls(threading.local):
    """What a trainer has told us of the present calls."""

    labels_follow = False
    evaluated: weakref.WeakSet[Head] | None = None


_calls = _Calls()


@contextlib.contextmanager
def labels_follow() -> Iterator[None]:
    """The trainer keeps the labels from the model, and takes a cross entropy itself."""
    before, _calls.labels_follow = _calls.labels_follow, True
    try:
        yield
    finally:
        _calls.labels_follow = before


@contextlib.contextmanager
def evaluation() -> Iterator[None]:
    """No weight changes meanwhile. Logits that somebody still holds at the end get their values."""
    before, heads = _calls.evaluated, weakref.WeakSet()  # type: ignore[var-annotated]
    _calls.evaluated = heads
    try:
        yield
    finally:
        _calls.evaluated = before
    for head in list(heads):
        head.build("the end of the evaluation")


def _tell(model: nn.Module, reason: str) -> None:
    """What shows only during a call goes into the report too."""
    swap.count(model, NAME, reason)
    fusion, kind = swap.fusion_of(model), type(model).__name__
    if fusion is not None:
        fusion.report.leave_alone(fusion.name, kind, f"the loss, since {reason}")
    message = f"apex.fuse left alone {kind}: the loss, since {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=1)


def _forward(original: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _lazily(model, model, functools.partial(original, model), *args, **kwargs)


def _lazily(owner: nn.Module, model: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`call` runs the model, and `owner` has our rule."""
    evaluated = None if torch.is_grad_enabled() else _calls.evaluated
    trains = model.training and torch.is_grad_enabled()
    if not trains and (evaluated is None or torch.is_inference_mode_enabled()):
        swap.count(owner, NAME, "the model is evaluating, or gradients are off")
        return call(*args, **kwargs)
    given = {**dict(zip(parameters_of(swap.class_forward(model)), args)), **kwargs}
    if given.get("labels") is None and not _calls.labels_follow:
        swap.count(owner, NAME, "the call has no labels, as under a trainer's own loss")
        return call(*args, **kwargs)
    try:
        found = layer.find(model)
    except Unproven as reason:
        _tell(owner, str(reason))
        return call(*args, **kwargs)
    name = "labels" if given.get("shift_labels") is None else "shift_labels"
    if name in kwargs:
        kwargs[name] = targets.counted(kwargs[name])
    with layer.lazy(*found) as heads:
        output = call(*args, **kwargs)
    if not heads:
        _tell(owner, "its head was not called eagerly, on plain tensors and with gradients")
    for head in heads:
        head.has_returned = True
        if evaluated is not None:
            evaluated.add(head)
        if given.get("labels") is None:
            head.on_loss = functools.partial(_count, owner, weakref.proxy(head))
        else:
            _count(owner, head)
    return output


def _count(owner: nn.Module, head: Head) -> None:
    if head.built_for is not None:
        _tell(owner, f"it needs the logits for {head.built_for}")
    else:
        swap.count(owner, NAME, None if head.is_bypassed else "the model takes no cross entropy")


def _owns_a_head(module: Any) -> bool:
    if not hasattr(type(module), "get_output_embeddings"):
        return False
    labelled = "labels" in parameters_of(swap.class_forward(module))
    return labelled and transformers.has_head(module)


def _under_trl(
    path: str, habits: scores.Habits, inner: Any, root: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Around the whole model, since PEFT calls the `forward` of the one at `path` directly."""
    is_due = kwargs.get(trl.SWITCH) or kwargs.get("labels") is not None or _calls.labels_follow
    model = root.get_submodule(path) if is_due else None
    scorer = None if model is None else trl.scorer_of(model)
    if model is None or scorer is None:
        return inner(root, *args, **kwargs)
    try:
        trl.settings_of(scorer)
    except Unproven as reason:
        swap.count(root, NAME, str(reason))
        return inner(root, *args, **kwargs)
    if not kwargs.get(trl.SWITCH):
        with trl.diverted(scorer, functools.partial(_lazily, root, model)):
            return inner(root, *args, **kwargs)
    taken = (trl.SWITCH, trl.ROUTER_WEIGHT, *trl.OTHER_SCORES)
    own = {name: kwargs.pop(name) for name in taken if name in kwargs}

    def forward(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Inside the model's hooks, where sharded weights are whole."""
        try:
            settings = scores.check(model, scorer, habits, own)
        except Unproven as reason:
            swap.count(root, NAME, str(reason))
            scope.set_apart(trl.SWITCH)
            return scorer(model, *args, **kwargs, **own)
        swap.count(root, NAME)
        weight = own.get(trl.ROUTER_WEIGHT)
        return scores.score(model, scorer, settings, habits, weight, *args, **kwargs)

    with trl.diverted(scorer, forward):
        return inner(root, *args, **kwargs)


def _offer(module: Any, path: str | None) -> Wrapper:
    """`path` leads to the module that has TRL's `forward`, if one has."""
    try:
        if not subclasses.HAS_WRAPPERS:
            raise Unproven("it needs PyTorch 2.1 or newer")
        if path is None:
            layer.find(module)
            return Wrapper(forward=_forward)
    except Unproven as reason:
        raise Unproven(f"the loss, since {reason}") from None
    return Wrapper(functools.partial(_under_trl, path, scores.Habits()))


def rule_for(model: nn.Module, report: FuseReport) -> Rule:
    """For the outermost modules that take `labels` and own a head, as transformers' models do."""
    owners: dict[str, nn.Module] = {}
    paths: dict[int, str | None] = {}
    for name, module in model.named_modules():
        if name.startswith(tuple(owners)):
            continue
        scorer = trl.scorer_of(module)
        if scorer is not None:
            owners[name and f"{name}."], paths[id(model)] = module, name
            try:
                trl.settings_of(scorer)
            except Unproven as reason:
                report.leave_alone(name, type(module).__name__, f"the loss, since {reason}")
        elif _owns_a_head(module):
            owners[name and f"{name}."], paths[id(module)] = module, None
    if not owners:
        report.notes.append(
            "The loss is left alone: no module takes `labels` and has a head that "
            "`get_output_embeddings()` returns. Call fused_linear_cross_entropy yourself."
        )
    return Rule(NAME, lambda m: _offer(m, paths[id(m)]) if id(m) in paths else None, [FUSED_LOSS])
