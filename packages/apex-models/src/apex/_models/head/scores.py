"""Answers TRL's calls for the labels' log-probabilities, and for the figures that it logs.

Only tokens with a label reach the head, and the host never waits to learn which those are.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from apex._core import modes
from apex._core.compat import subclasses
from apex._core.compat.tensors import is_dtensor, version_of
from apex._fuse.rule import Unproven, public
from apex._models.head import targets
from apex._models.head.lazy_logits import FUSED_LOSS
from apex._models.libraries import fsdp, trl
from apex._models.tower import cuda

_LOG_PROBS = "apex.contrib.xentropy:fused_linear_log_probs"


class Habits:
    """What the gradients have shown of one trainer's use of its scores."""

    weighs_tokens = trains_entropy = False


def check(model: Any, scorer: Any, habits: Habits, given: dict[str, Any]) -> trl.Settings:
    """Raises `Unproven` for a call that TRL must answer."""
    settings, weight = trl.settings_of(scorer), model.get_output_embeddings().weight
    for name in trl.OTHER_SCORES:
        if given.get(name) is not None:
            raise Unproven(f"TRL is asked for {name}")
    if habits.trains_entropy and torch.is_grad_enabled():
        raise Unproven("the loss needs the entropy's gradient, which only TRL computes")
    weight = weight.to_local() if is_dtensor(weight) else weight
    is_whole = type(weight) in modes.PLAIN_TYPES and not fsdp.is_partitioned(weight)
    if not is_whole or weight.device.type not in ("cuda", "cpu") or not weight.is_floating_point():
        raise Unproven("the head's weight is partitioned, offloaded or quantized")
    if modes.obstacle([weight]) or cuda.is_capturing():
        raise Unproven("a transform or a CUDA graph is watching")
    return settings


def score(
    model: nn.Module,
    scorer: Any,
    settings: trl.Settings,
    habits: Habits,
    router_weight: float | None,
    /,
    *args: Any,
    labels: Any = None,
    shift_labels: Any = None,
    num_items_in_batch: Any = None,
    **kwargs: Any,
) -> Any:
    """What TRL's `forward` gives for these arguments."""
    labels = targets.counted(labels if shift_labels is None else shift_labels)
    kwargs["use_cache"] = False
    if getattr(settings.text_config, "output_router_logits", False):
        kwargs.setdefault("output_router_logits", True)
    states = getattr(model, settings.backbone_attr)(*args, **kwargs)
    hidden, head = states.last_hidden_state, model.get_output_embeddings()  # type: ignore[operator]
    labels, on_host = targets.plain_and_copy(labels)
    on_host = labels.cpu() if on_host is None else on_host
    if on_host.shape != hidden.shape[:-1]:
        raise ValueError(f"labels must have the shape {hidden.shape[:-1]}, got {on_host.shape}")
    shift, (batch, length), device = int(shift_labels is None), on_host.shape, head.weight.device
    wanted = torch.nn.functional.pad(on_host[:, shift:], (0, shift), value=targets.IGNORED)
    x, target, places = targets.labelled(hidden.flatten(0, 1), wanted.flatten(), targets.IGNORED)
    # FSDP2 has usually gathered them with the last norm. Otherwise TRL too gathers them here.
    weight, bias = (t.full_tensor() if is_dtensor(t) else t for t in (head.weight, head.bias))
    cast = modes.autocast_dtype(weight)
    if settings.vocab_size is not None:
        weight, bias = (t if t is None else t[: settings.vocab_size] for t in (weight, bias))
    if settings.cast_lm_head_to_fp32:
        x, cast = x.float(), None
    if cast is None:
        weight, bias = (t if t is None else t.to(x.dtype) for t in (weight, bias))
    layer, target = (x.to(device), weight, bias), target.to(device)
    sums = settings.are_for_a_sum and not habits.weighs_tokens
    with torch.autocast(device.type, cast, enabled=cast is not None):
        log_probs, total, figures = _fused(settings, sums, *layer, target)
    entropy, count = figures.entropy, len(places)
    if total.requires_grad and "entropy" in settings.outputs:
        own = functools.partial(_own, scorer, settings, cast, target[:count])
        late, entropy = _Late.apply(own, habits, log_probs.detach(), entropy, *layer)
        log_probs = late if sums else log_probs
    places = cuda.upload(places - shift * places.div(length, rounding_mode="floor"), device)

    def spread(values: Tensor) -> Tensor:
        whole = values.new_zeros(batch * (length - shift)).index_copy_(0, places, values[:count])
        return whole.view(batch, length - shift)

    found = {"entropy": entropy, "is_top1": figures.top1, "mean_logits": figures.mean_logit}
    found["log_sum_sq_probs"] = figures.log_sum_squared_probs
    fields = {name: spread(found[name]) for name in settings.outputs if name in found}
    fields["log_probs"] = _summed(spread(log_probs), total, -1) if sums else spread(log_probs)
    fields["label_mask"] = labels[:, shift:].to(device) != targets.IGNORED
    loss = total / (max(1, count) if num_items_in_batch is None else num_items_in_batch)
    if kwargs.get("output_router_logits"):
        logits, mask = states.router_logits, kwargs.get("attention_mask")
        fields["aux_loss"] = (
            trl.router_loss(settings, logits, mask) if logits else loss.new_zeros(())
        )
        if router_weight is None:
            router_weight = getattr(settings.text_config, trl.ROUTER_WEIGHT, 0.0)
        loss = loss + router_weight * fields["aux_loss"]
    return trl.output(scorer, loss=loss, **fields)


def _fused(
    settings: trl.Settings, sums: bool, x: Tensor, weight: Tensor, bias: Any, target: Tensor
) -> tuple[Tensor, Tensor, Any]:
    """The log-probabilities, minus their sum, and the figures. With `sums`, only the sum has a
    gradient, which the same products give. All callers take one kernel, and so round alike."""
    cap, heat = settings.final_logit_softcapping, settings.temperature
    options = {"logit_scale": settings.logit_scale / heat, "softcap": cap and cap / heat}
    arguments = (x, weight, target, bias)
    if sums:
        total, figures = public(FUSED_LOSS)(
            *arguments, reduction="sum", return_statistics=True, **options
        )
        return -figures.loss, total, figures
    log_probs, figures = public(_LOG_PROBS)(*arguments, return_statistics=True, **options)
    return log_probs, -log_probs.sum(), figures


def _own(scorer: Any, settings: Any, cast: Any, target: Tensor, x: Tensor, *layer: Any) -> Any:
    with torch.autocast(x.device.type, cast, enabled=cast is not None):
        return trl.own_scores(scorer, settings, x[: len(target)], *layer, target)  # type: ignore[call-arg]


class _Late(torch.autograd.Function):
    """Gives gradients to figures that we computed without. Usually none is asked for."""

    @staticmethod
    def forward(ctx: Any, own: Callable[..., Any], habits: Habits, *tensors: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.own, ctx.habits = own, habits
        ctx.save_for_backward(*tensors[2:])
        return tensors[0].detach(), tensors[1].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> Any:
        needs = ctx.needs_input_grad[4:]
        if gradients[0] is None and gradients[1] is None:
            return (None,) * 7
        ctx.habits.weighs_tokens |= gradients[0] is not None
        ctx.habits.trains_entropy |= gradients[1] is not None
        layer = [t.detach().requires_grad_() if n else t for t, n in zip(ctx.saved_tensors, needs)]
        with torch.enable_grad():
            pairs = [
                (y, dy[: len(y)]) for y, dy in zip(ctx.own(*layer), gradients) if dy is not None
            ]
        torch.autograd.backward(*zip(*pairs))  # type: ignore[arg-type]
        return (None,) * 4 + tuple(t.grad if n else None for t, n in zip(layer, needs))


class _Summed(targets.Marked):
    """Scores whose sum is `factor * total`, which has its gradient ready."""

    total: Tensor | None
    factor: int
    version: int

    @classmethod
    def _call(cls, func: Any, args: Any, kwargs: Any) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        with subclasses.functions_disabled():
            if isinstance(first, _Summed) and first.total is not None:
                if name == "register_hook" and fsdp.only_waits(args[1]):
                    first.total.register_hook(args[1])
                elif name in ("detach_", "register_hook", "requires_grad_", "retain_grad"):
                    first.total = None
                elif len(args) == 1 and not kwargs and version_of(first) == first.version:
                    if name in ("neg", "__neg__"):
                        return _summed(func(first), first.total, -first.factor)
                    if name == "sum" and torch.is_grad_enabled():
                        return first.total * first.factor
            return func(*args, **kwargs)


def _summed(scores: Tensor, total: Tensor, factor: int) -> Tensor:
    if not scores.requires_grad:
        return scores
    marked = scores.as_subclass(_Summed)
    marked.total, marked.factor, marked.version = total, factor, version_of(scores)
    return marked
