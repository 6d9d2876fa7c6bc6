"""`apex.fuse(model, loss=True)`: a training call with labels gets lazy logits from its head.

The model's own `forward` and loss function run as they are, so nothing here knows their formulas.
"""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from apex import FallbackWarning
from apex._core import compat, modes, swap
from apex._core.compat import subclasses
from apex._core.fuse import FuseReport
from apex._core.swap import Swap, Unproven
from apex._models import others, targets
from apex._models.lazy_logits import FUSED_LOSS, Head

# Each swapped model's latest report, and its name there.
_reports: weakref.WeakKeyDictionary[nn.Module, tuple[FuseReport, str]] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=None)
def _parameters(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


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
    observed = list(filter(compat.call_is_observed, _path(model, head)))
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    if "forward" in vars(head) or not all(isinstance(module, sharded) for module in observed):
        raise Unproven("its head has a hook, which may move the weight or read the logits")
    return head, observed


def _tell(model: nn.Module, reason: str) -> None:
    """What shows only during a call goes into the report too."""
    reason = f"{type(model).__name__}: the loss, since {reason}"
    if model in _reports:
        report, name = _reports[model]
        report.left_alone[name] = reason
    warnings.warn(f"apex.fuse left alone {reason}", FallbackWarning, stacklevel=1)


def _forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    original = swap.class_forward(model)
    given = {**dict(zip(_parameters(original), args)), **kwargs}
    if given.get("labels") is None or not (model.training and torch.is_grad_enabled()):
        return NotImplemented
    try:
        layer, sharded = _head_of(model)
    except Unproven as reason:
        _tell(model, str(reason))
        return NotImplemented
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
    return output


def _are_plain(tensors: list[Tensor]) -> bool:
    """Whether these make a valid call of a linear layer, which autograd alone follows."""
    x, weight = tensors[:2]
    if any(type(t) not in (Tensor, nn.Parameter) for t in tensors) or modes.obstacle(tensors):
        return False
    if x.device != weight.device or x.device.type not in ("cuda", "cpu"):
        return False
    alike = modes.autocast_dtype(x) is not None or x.dtype is weight.dtype
    return alike and x.dim() > 1 and x.shape[-1] == weight.shape[1] and torch.is_grad_enabled()


_SWAP = Swap("loss without logits", _forward, any_arguments=True)


def has_head(module: Any) -> bool:
    try:
        return module.get_output_embeddings() is not None
    except (AttributeError, NotImplementedError):  # People also take a model's head off.
        return False


def _owns_a_head(module: Any) -> bool:
    if not hasattr(type(module), "get_output_embeddings"):
        return False
    labelled = "labels" in _parameters(swap.class_forward(module))
    return labelled and has_head(module)


def fuse_loss(model: nn.Module, report: FuseReport) -> None:
    """Swap the outermost modules that take `labels` and own a head, as transformers' models do."""
    owners: list[str] = []
    for name, module in model.named_modules():
        if name.startswith(tuple(owners)) or not _owns_a_head(module):
            continue
        owners.append(name and f"{name}.")
        try:
            others.public(FUSED_LOSS)
            if not subclasses.HAS_WRAPPERS:
                raise Unproven("it needs PyTorch 2.1 or newer")
            _head_of(module)
            if swap.swap_of(module) is None:
                swap.apply(module, _SWAP)
            elif swap.swap_of(module) is not _SWAP:
                raise Unproven("the module has another swap")
        except Unproven as reason:
            report.left_alone[name] = f"{type(module).__name__}: the loss, since {reason}"
        else:
            report.swapped[name] = _SWAP.name
            _reports[module] = report, name
    if not owners:
        report.notes.append(
            "The loss is left alone: no module takes `labels` and has a head that "
            "`get_output_embeddings()` returns. Call fused_linear_cross_entropy yourself."
        )
