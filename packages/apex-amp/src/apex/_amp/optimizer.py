"""Teaches an optimizer of any class to skip steps and to train master weights."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor

from apex._amp import casting, multi_tensor
from apex._amp.masters import MasterWeights
from apex._amp.scaler import Check, LossScaler
from apex._amp.stash import Stash
from apex._amp.state import _amp_state, maybe_print
from apex._core.compat import training

# The key of a saved parameter group. PyTorch loads such keys as they are, whatever the parameters'
# dtype, so masters also survive a `load_state_dict` that comes before `initialize`.
SAVED_MASTERS = "amp_master_weights"


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """Yield what the optimizer updates: master weights, if it has any. Clip their gradients."""
    stash = getattr(optimizer, "_amp_stash", None)
    if stash is not None:
        stash.lazy_init()
        if stash.weights is not None:
            stash.weights.follow_model()
    for group in optimizer.param_groups:
        yield from group["params"]


def refuse_sharded(optimizer: Any) -> None:
    if getattr(optimizer, "_reduces_gradients", False):
        raise RuntimeError(
            f"a {type(optimizer).__name__} has its own masters and reduces its own gradients: "
            "leave it unwrapped, and use a GradScaler"
        )


def adapt(
    optimizer: Any, master_weights: bool, scales: bool, precise: Mapping[Tensor, Tensor]
) -> None:
    """`precise` has the values that parameters had before the model was cast."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    own = {param: precise[param] for param in params if param in precise and param.requires_grad}
    saved = [group.pop(SAVED_MASTERS, []) for group in optimizer.param_groups]
    weights = MasterWeights(optimizer, own) if master_weights else None
    optimizer._amp_stash = stash = Stash(optimizer, weights)
    optimizer._amp_lazy_init = optimizer._lazy_init_maybe_master_weights = stash.lazy_init
    if master_weights or scales:
        stash.strays.watch(params)
    optimizer._prepare_amp_backward = stash.prepare_by_hand
    optimizer._post_amp_backward = stash.unscale
    _replace(optimizer, "step", _step)
    if weights is None:
        _replace(optimizer, "zero_grad", _zero_grad)
        _replace(optimizer, "load_state_dict", _load_state_dict)
        if own and optimizer.state:  # Loading casts the state to suit the parameters.
            optimizer.load_state_dict(optimizer.state_dict())
        return
    optimizer._master_params_to_model_params = weights.to_model
    optimizer.zero_grad = types.MethodType(_zero_grad_with_masters, optimizer)
    _replace(optimizer, "add_param_group", _add_param_group)
    _replace(optimizer, "state_dict", _state_dict)
    _replace(optimizer, "load_state_dict", _load_state_dict)
    if any(saved):
        stash.lazy_init()
        weights.check_saved(saved)
        weights.restore(saved)


def _replace(optimizer: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Schedulers need `step` to stay a bound method, and others read these signatures."""
    original = getattr(optimizer, name)

    @functools.wraps(getattr(original, "__func__", original))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(self._amp_stash, original, *args, **kwargs)

    setattr(optimizer, name, types.MethodType(method, optimizer))


def _step(stash: Stash, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
    weights = stash.weights
    loss = None
    if closure is not None:  # Its gradients decide whether there is a step at all.
        stash.lazy_init()
        with torch.enable_grad():
            loss = closure()
        if args and args[0] is closure:
            args = (_replaying(stash, closure, loss), *args[1:])
        else:
            kwargs["closure"] = _replaying(stash, closure, loss)
    if stash.params_have_scaled_gradients:
        raise RuntimeError(
            "step() found gradients that are still scaled: it must come after a scale_loss block "
            "has ended, and the last such block must not have delay_unscale=True"
        )
    stash.before_step()
    overflow = stash.take_overflow()
    if overflow is not None:
        _report(overflow, "Skipping this step")
        training.note_step(stash.optimizer)
    else:
        with casting.switched(on=False):
            loss = step(*args, **kwargs)
        if weights is not None:
            weights.to_model()
    if weights is not None:
        weights.drop_grads()
    return loss


def _replaying(stash: Stash, closure: Callable[[], Any], first_loss: Any) -> Callable[[], Any]:
    """The closure as the optimizer sees it, given that it has already run once."""
    unused = [first_loss]

    def evaluate() -> Any:
        if unused:
            return unused.pop()
        if stash.weights is not None:
            stash.weights.to_model()
        previous: dict[LossScaler, float] = {}
        while True:  # The step is under way, so it is too late to skip it.
            if stash.weights is not None:
                stash.weights.drop_grads()
            with casting.switched(on=True):
                loss = closure()
            overflow = stash.take_overflow()
            if overflow is None:
                return loss
            scale = overflow.scaler.loss_scale()
            if scale >= previous.get(overflow.scaler, float("inf")):
                raise RuntimeError(f"the closure's gradients overflow even at loss scale {scale}")
            previous[overflow.scaler] = scale
            _report(overflow, "Evaluating the closure again")

    return evaluate


def _report(overflow: Check, action: str) -> None:
    scaler, scalers = overflow.scaler, getattr(_amp_state, "loss_scalers", [])
    name = f"loss {scalers.index(scaler)}" if scaler in scalers else "the loss"
    change = "is now" if scaler.dynamic else "is fixed at"
    maybe_print(f"Gradient overflow. {action}; the scale of {name} {change} {scaler.loss_scale()}")


def _zero_grad(stash: Stash, zero_grad: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    stash.lazy_init()
    stash.forget()
    return zero_grad(*args, **kwargs)


def _zero_grad_with_masters(self: Any, set_to_none: bool = False) -> None:
    """Zero the model's gradients, or drop them with `set_to_none`. Drop the masters'."""
    stash = self._amp_stash
    stash.lazy_init()
    stash.forget()
    multi_tensor.zero_grads(stash.weights.halves + stash.weights.plain, set_to_none)
    stash.weights.drop_grads()


def _add_param_group(stash: Stash, add: Callable[..., Any], param_group: dict[str, Any]) -> None:
    assert stash.weights is not None
    stash.lazy_init()
    add(param_group)
    groups = stash.optimizer.param_groups
    if any(param in stash.weights.master_of for param in groups[-1]["params"]):
        groups.pop()
        raise ValueError("param_group has a parameter that the optimizer already trains")
    stash.lazy_init()


def _state_dict(stash: Stash, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    assert stash.weights is not None
    stash.lazy_init()
    stash.weights.follow_model()
    state = state_dict()
    pairs = zip(state["param_groups"], stash.weights.saved())
    return {**state, "param_groups": [{**group, SAVED_MASTERS: saved} for group, saved in pairs]}


def _load_state_dict(stash: Stash, load: Callable[..., Any], state_dict: Mapping[str, Any]) -> Any:
    stash.lazy_init()  # First, or PyTorch would round the state to the 16-bit parameters' dtype.
    groups = [dict(group) for group in state_dict["param_groups"]]
    saved = [group.pop(SAVED_MASTERS, []) for group in groups]
    if stash.weights is not None:
        stash.weights.check_saved(saved)
    result = load({**state_dict, "param_groups": groups})
    if stash.weights is not None:
        stash.weights.restore(saved)
    return result
