"""Automatic mixed precision: `initialize` once, then run each backward inside `scale_loss`."""

from apex._amp.backward import scale_loss
from apex._amp.casting import disable_casts
from apex._amp.decorators import (
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from apex._amp.frontend import init, initialize, load_state_dict, state_dict
from apex.amp import scaler

# As in Apex, the object takes the place of the submodule of the same name.
from apex.amp._amp_state import _amp_state, master_params

__all__ = [
    "_amp_state",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "scaler",
    "state_dict",
]
