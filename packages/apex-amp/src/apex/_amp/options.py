"""The optimization levels, and the arguments that override them."""

from __future__ import annotations

import math
from typing import Any

import torch

from apex._amp.state import refuse

HALF_DTYPES = (torch.float16, torch.bfloat16)
_NAMES = (
    "cast_model_type",
    "patch_torch_functions",
    "keep_batchnorm_fp32",
    "master_weights",
    "loss_scale",
)


class Properties:
    """The options in force: as attributes, and in the dict `options`."""

    options: dict[str, Any]

    def __init__(self, level: str | None = None, values: tuple[Any, ...] = ()) -> None:
        chosen = dict(zip(_NAMES, values or (None, False, None, None, 1.0)))
        vars(self)["options"] = {"enabled": level is not None, "opt_level": level, **chosen}

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["options"][name]
        except KeyError:
            raise AttributeError(f"amp has no option {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        (self.options if name in self.options else vars(self))[name] = value

    def __str__(self) -> str:
        return "\n".join(f"  {name:<23}{value}" for name, value in self.options.items())


def choose(level: str, half_dtype: torch.dtype, **overrides: Any) -> Properties:
    """The options of `level`, with those of `overrides` that are not None."""
    if half_dtype not in HALF_DTYPES:
        raise ValueError(f"half_dtype must be torch.float16 or torch.bfloat16, got {half_dtype!r}")
    levels = {
        "O0": (torch.float32, False, None, False, 1.0),
        "O1": (None, True, None, None, "dynamic"),
        "O2": (half_dtype, False, True, True, "dynamic"),
        "O3": (half_dtype, False, False, False, 1.0),
    }
    if level not in levels:
        raise RuntimeError(
            f"opt_level must be 'O0', 'O1', 'O2' or 'O3' (a capital O, not a zero), got {level!r}"
        )
    properties = Properties(level, levels[level])
    for name, value in overrides.items():
        if value is not None:
            value = _parse(name, value)
            _check_fits(level, name, value)
            properties.options[name] = value
    return properties


def positive_number(name: str, value: Any, alternative: str = "") -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a positive number{alternative}, got {value!r}")
    return number


def parse_loss_scale(value: Any) -> float | str:
    if isinstance(value, str) and value == "dynamic":
        return value
    return positive_number("loss_scale", value, " or 'dynamic'")


def check_floating_dtype(name: str, value: Any) -> None:
    if not (isinstance(value, torch.dtype) and value.is_floating_point):
        raise TypeError(f"{name} must be a floating dtype such as torch.float16, got {value!r}")


def _parse(name: str, value: Any) -> Any:
    if name == "loss_scale":
        return parse_loss_scale(value)
    if name == "cast_model_type":
        if value is not False:
            check_floating_dtype(name, value)
        return value
    if value not in (True, False, "True", "False"):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return value in (True, "True")


def _check_fits(level: str, name: str, value: Any) -> None:
    if level != "O1":
        if name == "patch_torch_functions" and value:
            refuse(f"{name}=True needs opt_level='O1', got {level!r}.")
    elif name in ("keep_batchnorm_fp32", "master_weights"):
        refuse(f"O1 keeps all weights in fp32, so {name} must be None, got {value!r}.")
    elif name == "cast_model_type" and value not in (False, torch.float32):
        refuse(
            f"O1 keeps all weights in fp32, so {name} must be None, got {value}; "
            "half_dtype chooses what its operations are cast to."
        )
