"""Loads optimizer checkpoints: ours, Apex's and PyTorch's.

PyTorch's own loader would round fp32 state to a 16-bit parameter's dtype, and checks no shape.
"""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core.compat.optimizers import load_hooks, local
from apex._optimizers import narrow, notes, rates, storage
from apex._optimizers.counts import MISSED
from apex._optimizers.groups import check_types, is_number
from apex._optimizers.narrow import CODED_MOMENTS, REMAINDERS, SCALES
from apex._optimizers.storage import MASTER, MOMENTS

if TYPE_CHECKING:
    from apex._optimizers.base import FusedOptimizer

# What holds the bits that a 16-bit weight lacks.
LOW_BITS = (MASTER, *REMAINDERS.values())
_FIRST_MOMENTS = (MOMENTS[0], CODED_MOMENTS[0])
# Our rules' state, and what PyTorch's add to it. Any other key may be a subclass's, and is kept.
_RULE_STATE = {
    *(*MOMENTS, *CODED_MOMENTS, "momentum_buffer", "sum"),
    *("max_exp_avg_sq", "exp_inf", "mu_product", "square_avg"),
}

# Options of `torch.optim` that change the rule, and those that only choose an implementation.
_FOREIGN_RULES = ("amsgrad", "maximize", "lr_decay")
_FOREIGN_CHOICES = ("foreach", "fused", "capturable", "differentiable")
# These say how a group was built, so they are not saved, and loading leaves them as they are.
_OWN_OPTIONS = ("state_bits", "stacked")


class _Form(NamedTuple):
    """How the optimizer is to hold the bits that 16-bit weights lack."""

    master_weights: bool
    remainder_bits: int | None


def opened(optimizer: torch.optim.Optimizer, checkpoint: Any) -> dict[str, Any]:
    """The checkpoint after the load hooks. Raises unless its groups have the right sizes."""
    if not isinstance(checkpoint, Mapping):
        raise ValueError(f"state_dict must be a dict, got {type(checkpoint).__name__}")
    checkpoint = dict(checkpoint)
    for hook in load_hooks(optimizer, "pre"):
        checkpoint = hook(optimizer, checkpoint) or checkpoint
    if not {"state", "param_groups"} <= set(checkpoint):
        raise ValueError(
            f"state_dict must have 'state' and 'param_groups', got the keys {list(checkpoint)}"
        )
    saved_groups = checkpoint["param_groups"]
    if not (
        isinstance(checkpoint["state"], Mapping)
        and isinstance(saved_groups, (list, tuple))
        and all(isinstance(group, Mapping) and "params" in group for group in saved_groups)
    ):
        raise ValueError(
            "state_dict must have a dict as 'state', and dicts with 'params' as 'param_groups'"
        )
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved_groups]
    if saved_sizes != sizes:
        raise ValueError(
            f"state_dict must have groups of {sizes} parameters, as this optimizer has, "
            f"got {saved_sizes}"
        )
    return dict(checkpoint)


def load(optimizer: FusedOptimizer, checkpoint: dict[str, Any], drop_masters: bool) -> None:
    checkpoint = opened(optimizer, checkpoint)
    saved_groups, saved_states = checkpoint["param_groups"], checkpoint["state"]
    names = {name for group in saved_groups for name in group["params"]}
    state = defaultdict(dict, {key: saved_states[key] for key in saved_states if key not in names})
    for key, value in state.items():
        if isinstance(value, Mapping) and not _RULE_STATE.isdisjoint(value):
            raise ValueError(
                "the keys of a parameter's state must be those that the groups list, such as "
                f"{next(iter(names), 0)!r}, got {key!r}"
            )
    groups, has_state = [], any(saved_states.get(name) for name in names)
    form = _form(optimizer, [] if drop_masters else [saved_states.get(name) for name in names])
    kept = _Form(False, None) if drop_masters else form
    for current, saved in zip(optimizer.param_groups, saved_groups):
        group = {**copy.deepcopy({**saved, "params": None}), "params": current["params"]}
        note = notes.take(group)
        given = [saved_states.get(name, {}) for name in saved["params"]]
        states = [
            _load_state(optimizer, current, param, own, f"state[{name!r}]", kept)
            for name, param, own in zip(saved["params"], current["params"], given)
        ]
        for own, missed in zip(states, note.missed):
            own.update({MISSED: missed} if own and missed else {})
        if any(states):
            _check_whole(
                note, given, drop_masters or (optimizer.stochastic_rounding and not any(form))
            )
        groups.append(_load_group(optimizer, current, group, states if has_state else []))
        _check_codes(optimizer, current, groups[-1], given)
        state.update((param, own) for param, own in zip(current["params"], states) if own)

    if optimizer.capturable:
        rates.keep_tensors(optimizer.param_groups, groups, optimizer._rate_links)
    # Counts without any state restart at the next step, unless the caller brings the state first.
    counted = "step" not in optimizer.defaults and any("step" in group for group in groups)
    private = {"_early_masters": {}, "_had_state": counted}
    optimizer.__setstate__({"state": state, "param_groups": groups, **private, **form._asdict()})
    for hook in load_hooks(optimizer, "post"):
        hook(optimizer)


def export(checkpoint: dict[str, Any]) -> None:
    """Bring what PyTorch's `state_dict` gave into our format. It shares each parameter's dict."""
    states = checkpoint.get("state", {})
    for group in checkpoint.get("param_groups", ()):
        notes.write(group, [states.get(name) or {} for name in group["params"]])
        for key in _OWN_OPTIONS:
            group.pop(key, None)
    for name, state in states.items():
        if isinstance(state, dict):
            if MISSED in state:
                state = {key: value for key, value in state.items() if key != MISSED}
            # Gloo and NCCL cannot send int16, so a checkpoint shows those bits as bf16.
            states[name] = _viewed(state, torch.int16, torch.bfloat16)


def _form(optimizer: FusedOptimizer, saved: Sequence[Any]) -> _Form:
    """The optimizer's own, or if it has no remedy for 16-bit weights, that of the checkpoint."""
    form = _Form(optimizer.master_weights, optimizer.remainder_bits)
    states = [state for state in saved if isinstance(state, Mapping)]
    held = [key for key in LOW_BITS if any(state.get(key) is not None for state in states)]
    if any(form) or optimizer.stochastic_rounding or not held:
        return form
    dtypes = {param.dtype for group in optimizer.param_groups for param in group["params"]}
    for bits, key in REMAINDERS.items():
        if held == [key] and optimizer._NARROWS and torch.float16 not in dtypes:
            return _Form(False, bits)
    return _Form(True, None)


def _partly_read(what: str) -> ValueError:
    return ValueError(
        f"state_dict must be whole, but {what}. torch.distributed.checkpoint reads only the keys "
        "that the loading optimizer has, so load its folder into an optimizer like the one that "
        "saved it, and then load that one's state_dict()"
    )


def _check_whole(note: notes.Note, saved: Sequence[Mapping[str, Any]], may_drop: bool) -> None:
    for key in note.keys:
        if not ((may_drop and key in LOW_BITS) or any(key in state for state in saved)):
            raise _partly_read(f"it was saved with {key!r}, and now lacks it")


def _is_template(optimizer: FusedOptimizer, current: dict[str, Any]) -> bool:
    """Whether the group has state but has taken no step, as when a folder is being read."""
    return any(map(optimizer.state.get, current["params"])) and not current.get("step", 0)


def _check_codes(
    optimizer: FusedOptimizer,
    current: dict[str, Any],
    group: dict[str, Any],
    saved: Sequence[Mapping[str, Any]],
) -> None:
    """Every step leaves scales that are not zero."""
    scales = [state[SCALES] for state in saved if SCALES in state]
    scales = [some for some in scales if local(some).numel() and not some.is_meta]
    stepped = scales and group.get("step") and _is_template(optimizer, current)
    if stepped and all(map(storage.is_zero, scales)):
        raise _partly_read("it has counted steps, and its 8-bit moments are empty")


def _viewed(state: dict[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Any]:
    key = REMAINDERS[16]
    value: Any = state.get(key)
    if getattr(value, "dtype", None) is not old:
        return state
    return {**state, key: storage.shaped(local(value).view(new), value, key)}


def check_rule(optimizer: FusedOptimizer, group: dict[str, Any]) -> None:
    """Without state, only their keys tell the groups of two rules apart."""
    name, own = type(optimizer).__name__, optimizer.defaults
    telling = {"ns_steps", "momentum_decay"}
    if "maximize" in group:  # PyTorch's, and not a group with keys of the user's own.
        telling.add("eps")
        for key in ("betas", "momentum"):
            if key in own and key not in group:
                raise ValueError(
                    f"the groups of state_dict must have {key!r} for {name}, "
                    f"got {list(group)}; it may be another optimizer's"
                )
    foreign = sorted(telling.intersection(group).difference(own))
    if foreign:
        raise ValueError(
            f"the groups of state_dict must not have {foreign} for {name}; "
            "it may be another optimizer's"
        )


def _load_group(
    optimizer: FusedOptimizer,
    current: dict[str, Any],
    group: dict[str, Any],
    states: Sequence[dict[str, Any]],
) -> dict[str, Any]:
    for key in _FOREIGN_RULES:
        if group.get(key):
            raise ValueError(
                f"state_dict was saved with {key}={group[key]}, which "
                f"{type(optimizer).__name__} does not have; resume with torch.optim"
            )
    optimizer._load_options(current, group)
    if "maximize" in group:
        for key in _FOREIGN_RULES + _FOREIGN_CHOICES:
            group.pop(key, None)
    for key in _OWN_OPTIONS:
        group.pop(key, None)
    _load_count(optimizer, current, group, states)
    optimizer._restore(group, states)
    for key, default in optimizer.defaults.items():
        if key not in _FOREIGN_CHOICES:
            group.setdefault(key, default if key == "step" else current.get(key, default))
    for key in current.keys() & {"param_names", "max_grad_norm", *_OWN_OPTIONS}:
        group.setdefault(key, current[key])
    try:
        check_types(group, optimizer._option_keys(group))
        optimizer._adopt(group)
    except TypeError as error:
        raise ValueError(f"in state_dict, {error}") from error
    return group


def _load_count(
    optimizer: FusedOptimizer,
    current: dict[str, Any],
    group: dict[str, Any],
    states: Sequence[dict[str, Any]],
) -> None:
    steps = [(state, _count(state.pop("step"))) for state in states if "step" in state]
    if "step" in group:
        _count(group["step"])
    if not optimizer._needs_count(group):
        return
    if steps:  # PyTorch counts for each parameter.
        group["step"] = most = max(count for _, count in steps)
        for state, count in steps:
            state.pop(MISSED, None)
            state.update({MISSED: most - count} if state and count < most else {})
        return
    # Some programs make state ahead of the first step, as zeros. Others set the count back to 0.
    moments = (state[key] for state in states for key in _FIRST_MOMENTS if key in state)
    if not group.get("step") and not all(map(storage.is_zero, moments)):
        if "step" not in group:
            name = type(optimizer).__name__
            raise ValueError(f"a group of state_dict that has state must have a 'step' for {name}")
        if _is_template(optimizer, current):
            raise _partly_read("it has moments and no count of steps")


def _count(value: Any) -> int:
    if not (is_number(value) and 0 <= float(value) < 2**31 and float(value).is_integer()):
        raise ValueError(f"a 'step' in state_dict must be a whole number from 0 on, got {value!r}")
    return int(value)


def _load_state(
    optimizer: FusedOptimizer,
    group: dict[str, Any],
    param: Tensor,
    saved: Any,
    name: str,
    form: _Form,
) -> dict[str, Any]:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{name} must be a dict, got {type(saved).__name__}")
    state = {key: value for key, value in saved.items() if value is not None}
    state = _viewed(state, torch.bfloat16, torch.int16)
    keys = optimizer._state_keys(group)
    coded = keys == MOMENTS and not state.keys().isdisjoint(CODED_MOMENTS)
    needed = CODED_MOMENTS if coded else keys
    for key in state:
        if key not in narrow.DTYPES and re.search(r"_\d+bit_v\d+$", str(key)):
            raise ValueError(
                f"{name} must be in a format that this release knows, got {key!r}; "
                "upgrade apex-kernels"
            )
    foreign = _RULE_STATE.intersection(state) - set(needed)
    if foreign or (set(state) - {"step", *LOW_BITS} and not set(needed) <= set(state)):
        raise ValueError(
            f"{name} must have {list(needed)} for {type(optimizer).__name__}, and no other "
            f"rule's state, got {list(state)}; it may be another optimizer's"
        )
    tensors = {key: state.pop(key) for key in (*needed, *LOW_BITS) if key in state}
    for key, value in tensors.items():
        _check_tensor(param, key, value, f"{name}[{key!r}]")
    for key, value in _converted(optimizer, group, param, tensors, form).items():
        state[key] = _laid_out_like(param, key, value, optimizer._bits(group))
    return state


def _converted(
    optimizer: FusedOptimizer,
    group: dict[str, Any],
    param: Tensor,
    saved: dict[str, Tensor],
    form: _Form,
) -> dict[str, Tensor]:
    """The `saved` tensors in the optimizer's formats.

    The model may yet be loaded or cast. So its dtype does not decide what is kept, and remainders
    become masters only in the next step.
    """
    state = {key: value for key, value in saved.items() if key not in LOW_BITS}
    if state and optimizer._takes_codes(group, param) != (SCALES in state):
        state = (storage.decoded if SCALES in state else storage.encoded)(state, param)
    if form.master_weights:
        state.update((key, saved[key]) for key in LOW_BITS if key in saved)
    elif form.remainder_bits:
        state.update(storage.remainder(saved, param, REMAINDERS[form.remainder_bits]))
    return state


def _check_tensor(param: Any, key: str, value: Any, name: str) -> None:
    shape = storage.scales_shape(param.shape) if key == SCALES else tuple(param.shape)
    dtype = narrow.DTYPES.get(key)
    if not (
        isinstance(value, Tensor)
        and (value.dtype is dtype if dtype else value.is_floating_point())
        and value.shape == shape
    ):
        got = f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(
            f"{name} must be a {dtype or 'floating-point'} tensor of shape {shape} to suit its "
            f"parameter, got {got}"
        )
    split, wanted = (getattr(tensor, "placements", "a plain tensor") for tensor in (value, param))
    if split != wanted:
        raise ValueError(
            f"{name} must be distributed as its parameter is, {wanted}, got {split}; load it "
            "through torch.distributed.checkpoint.state_dict.set_optimizer_state_dict"
        )


def _laid_out_like(param: Any, key: str, value: Tensor, state_bits: storage.Bits) -> Tensor:
    """`value` with the state's dtype and the parameter's place. As in PyTorch, it may be shared."""
    if key == SCALES:
        return value.to(param.device).contiguous()
    dtype = storage.dtype_of(key, param, state_bits)
    if (value.dtype, value.device, value.stride()) == (dtype, param.device, param.stride()):
        return value.detach() if value.requires_grad else value
    return torch.empty_like(param, dtype=dtype).copy_(value.detach())
