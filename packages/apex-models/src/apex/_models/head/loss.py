"""`apex.fuse(model, loss=True)`: a training call with labels gets lazy logits from its head.

The model's own `forward` and loss function run as they are, so nothing here knows their formulas.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from apex import FallbackWarning
from apex._core import compat, modes
from apex._core.compat import subclasses
from apex._fuse import swap
from apex._fuse.report import FuseReport
from apex._fuse.rule import Rule, Unproven, Wrapper
from apex._models.head import scores, targets
from apex._models.head.lazy_logits import FUSED_LOSS, Head
from apex._models.libraries import fsdp, transformers, trl
from apex._models.tower.arguments import parameters_of
from apex._models.tower.packing.padded import Padded

NAME = "loss without logits"


def _path(module: nn.Module, head: nn.Module) -> list[nn.Module]:
    """The modules from a child of `module` down to `head`, which is usually the last one."""
    for child in reversed(list(module.children())):
        below = [] if child is head else _path(child, head)
        if below or child is head:
            return [child, *below]
    return []


def _head_of(model: Any) -> tuple[nn.Linear, list[nn.Module]]:
    """The head, and the modules around it that FSDP2 shards. Both may change after the swap."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or swap.class_forward(head) is not nn.Linear.forward:
        kind = type(head)
        raise Unproven(f"its head is a {kind.__module__}.{kind.__name__}, not a plain Linear")
    if not swap.is_bare(head) and not compat.call_is_observed(head):
        raise Unproven("its head is excluded")
    observed = list(filter(compat.call_is_observed, _path(model, head)))
    if "forward" in vars(head) or not all(map(fsdp.is_sharded, observed)):
        raise Unproven("its head has a hook, which may move the weight or read the logits")
    return head, observed


def _tell(model: nn.Module, reason: str) -> None:
    """What shows only during a call goes into the report too."""
    swap.count(model, NAME, reason)
    fusion, kind = swap.fusion_of(model), type(model).__name__
    if fusion is not None:
        fusion.report.leave_alone(fusion.name, kind, f"the loss, since {reason}")
    message = f"apex.fuse left alone {kind}: the loss, since {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=1)


def _forward(original: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    given = {**dict(zip(parameters_of(swap.class_forward(model)), args)), **kwargs}
    if not (model.training and torch.is_grad_enabled()):
        swap.count(model, NAME, "the model is evaluating, or gradients are off")
        return original(model, *args, **kwargs)
    if given.get("labels") is None:
        swap.count(
            model, NAME, "the call has no labels, as under label smoothing or a trainer's own loss"
        )
        return original(model, *args, **kwargs)
    try:
        layer, sharded = _head_of(model)
    except Unproven as reason:
        _tell(model, str(reason))
        return original(model, *args, **kwargs)
    heads: list[Head] = []

    def lazily(input: Tensor) -> Tensor:
        tensors = [t for t in (input, layer.weight, layer.bias) if t is not None]
        if not modes.is_traced() and _are_plain(tensors):
            heads.append(Head(input, layer.weight, layer.bias, sharded))
            return heads[-1].logits()
        return nn.Linear.forward(layer, input)

    name = "labels" if given.get("shift_labels") is None else "shift_labels"
    if name in kwargs:
        kwargs[name] = targets.counted(kwargs[name])
    vars(layer)["forward"] = lazily
    try:
        output = original(model, *args, **kwargs)
    finally:
        vars(layer).pop("forward", None)
    if not heads:
        _tell(model, "its head was not called eagerly, on plain tensors and with gradients")
    for head in heads:
        if head.built_for is not None:
            _tell(model, f"it needs the logits for {head.built_for}")
        else:
            swap.count(
                model, NAME, None if head.is_bypassed else "the model takes no cross entropy"
            )
    return output


def _are_plain(tensors: list[Tensor]) -> bool:
    """Whether these make a valid call of a linear layer, which autograd alone follows."""
    x, weight = tensors[:2]
    plain = tensors[isinstance(x, Padded) :]
    if any(type(t) not in modes.PLAIN_TYPES for t in plain) or modes.obstacle(plain):
        return False
    if x.device != weight.device or x.device.type not in ("cuda", "cpu"):
        return False
    alike = modes.autocast_dtype(x) is not None or x.dtype is weight.dtype
    return alike and x.dim() > 1 and x.shape[-1] == weight.shape[1] and torch.is_grad_enabled()


def _owns_a_head(module: Any) -> bool:
    if not hasattr(type(module), "get_output_embeddings"):
        return False
    labelled = "labels" in parameters_of(swap.class_forward(module))
    return labelled and transformers.has_head(module)


def _under_trl(
    path: str, habits: scores.Habits, inner: Any, root: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Around the whole model, since PEFT calls the `forward` of the one at `path` directly."""
    model = root.get_submodule(path) if kwargs.get(trl.SWITCH) else None
    scorer = model and trl.scorer_of(model)
    if model is None or scorer is None:
        return inner(root, *args, **kwargs)
    try:
        trl.settings_of(scorer)
    except Unproven as reason:
        swap.count(root, NAME, str(reason))
        return inner(root, *args, **kwargs)
    taken = (trl.SWITCH, trl.ROUTER_WEIGHT, *trl.OTHER_SCORES)
    own = {name: kwargs.pop(name) for name in taken if name in kwargs}

    def forward(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Inside the model's hooks, where sharded weights are whole."""
        try:
            settings = scores.check(model, scorer, habits, own)
        except Unproven as reason:
            swap.count(root, NAME, str(reason))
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
            _head_of(module)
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
