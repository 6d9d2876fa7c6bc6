"""Checks of the values in a parameter group, and their forms on a device."""

from __future__ import annotations

import math
from typing import Any, Container, Dict

import torch
from torch import Tensor

Group = Dict[str, Any]

DEVICE_SCALARS = {"lr": (torch.float32, ()), "step": (torch.int32, (1,))}
_NUMBERS = ("lr", "eps", "weight_decay", "momentum", "dampening")
# Options of a whole optimizer, which one might expect a group to have.
_NOT_BY_GROUP = (
    *("master_weights", "stochastic_rounding", "state_bits", "remainder_bits", "adam_w_mode"),
    *("use_nvlamb", "wd_after_momentum", "adagrad_w_mode", "reduced_precision_dtype"),
    "reg_inside_moment",
)


def check_types(group: Group, keys: Container[str]) -> None:
    """Check those of the group's values that `keys` names."""
    for key in _NUMBERS:
        if key in keys and not is_number(group.get(key)):
            raise TypeError(f"a group's {key} must be a number, got {group.get(key)!r}")
    betas = group.get("betas")
    if "betas" in keys and not are_numbers(betas, 2):
        raise TypeError(f"a group's betas must be two numbers, got {betas!r}")
    limit = group.get("max_grad_norm")
    if limit is not None and not is_number(limit):
        raise TypeError(f"a group's max_grad_norm must be a number or None, got {limit!r}")


def check_values(group: Group, keys: Container[str]) -> None:
    """Refuse numbers that can only give NaN. One on a GPU is not read, which would wait."""
    for key in _NUMBERS:
        value = on_host(group.get(key)) if key in keys else None
        if value is not None and not (value >= 0 if key == "eps" else math.isfinite(value)):
            wanted = "must not be negative or NaN" if key == "eps" else "must be finite"
            raise ValueError(f"a group's {key} {wanted}, got {value}")
    if "betas" in keys and are_numbers(group.get("betas"), 2):
        first, second = (on_host(beta) or 0.0 for beta in group["betas"])
        # fp32 rounds a beta above this to 1.
        if group.get("bias_correction") and not all(0 <= b < 1 - 2**-25 for b in (first, second)):
            raise ValueError(
                "with bias correction a group's betas must be at least 0 and less than 1, "
                f"got {group['betas']}"
            )
        if not math.isfinite(first + second) or ("eps" in keys and not 0 <= second <= 1):
            raise ValueError(f"a group's betas must be from 0 to 1, got {group['betas']}")


def check_heeded(optimizer: Any, group: Group, clips: bool, narrows: bool = False) -> None:
    """Refuse an option in a new group that is not read from there."""
    name = type(optimizer).__name__
    if group.get("max_grad_norm") and not (clips or "max_grad_norm" in optimizer.defaults):
        raise ValueError(
            f"a group has max_grad_norm={group['max_grad_norm']}, which {name} does not have; "
            "call apex.contrib.clip_grad.clip_grad_norm_ before the step"
        )
    for key in _NOT_BY_GROUP:
        if narrows and key == "state_bits":
            continue
        own = getattr(optimizer, key, group.get(key))
        if key in group and key not in optimizer.defaults and (group[key] or 0) != (own or 0):
            raise ValueError(
                f"a group has {key}={group[key]}, but {name} has one value for all groups, {own}; "
                "pass it to the constructor, or use a second optimizer"
            )


def check_options(optimizer: Any, group: Group) -> None:
    """Refuse another rule, and parameters that the optimizer's options cannot serve."""
    for key in ("amsgrad", "maximize"):
        if group.get(key) and key not in optimizer.defaults:
            raise ValueError(
                f"a group has {key}={group[key]}, which {type(optimizer).__name__} does not have; "
                "leave it out, or use torch.optim"
            )
    for key in ("stochastic_rounding", "remainder_bits"):
        if getattr(optimizer, key, None) and any(p.dtype is torch.float16 for p in group["params"]):
            raise ValueError(
                f"{key} is for bfloat16 parameters, got a float16 one; use master_weights=True"
            )


def is_number(value: Any) -> bool:
    if type(value) is not float and isinstance(value, Tensor):
        return value.numel() == 1
    return hasattr(value, "__float__")


def are_numbers(values: Any, count: int) -> bool:
    return hasattr(values, "__len__") and list(map(is_number, values)) == [True] * count


def on_host(value: Any) -> float | None:
    """`value` as a float, if it is a number that can be read without waiting for a device."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 and value.device.type == "cpu" else None
    return float(value) if is_number(value) else None


def on_device(key: str, value: Any, device: torch.device) -> Tensor:
    dtype, shape = DEVICE_SCALARS[key]
    if isinstance(value, Tensor):
        return value.detach().to(device, dtype, copy=True).reshape(shape)
    return torch.full(shape, value, dtype=dtype, device=device)
