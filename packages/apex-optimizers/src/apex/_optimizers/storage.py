"""How a parameter's state is held: which format it gets, and how another is turned into it."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, Sequence, Union

import torch
from torch import Tensor

from apex._core import compat
from apex._core.compat.optimizers import local
from apex._optimizers import narrow
from apex._optimizers.layout import HALF_DTYPES, state_dtype
from apex._optimizers.narrow import CODED_MOMENTS, GROUP, REMAINDERS, SCALES

# The key of a 16-bit parameter's fp32 copy in its state.
MASTER = "master_param"
MOMENTS = ("exp_avg", "exp_avg_sq")
_LEAST_CODED = 4096
_PIECE = 2**22

# A value of `state_bits`.
Bits = Union[int, str]


def check_bits(state_bits: Any) -> None:
    if state_bits not in (32, 16, 8, "auto"):
        raise ValueError(f"state_bits must be 32, 16, 8 or 'auto', got {state_bits!r}")


def check_options(
    state_bits: Any, remainder_bits: Any, master_weights: bool, stochastic_rounding: bool
) -> None:
    check_bits(state_bits)
    if remainder_bits not in (None, 0, 16, 8):
        raise ValueError(f"remainder_bits must be 16, 8 or None, got {remainder_bits!r}")
    if master_weights and (stochastic_rounding or remainder_bits):
        other = f"remainder_bits={remainder_bits}" if remainder_bits else "stochastic_rounding=True"
        raise ValueError(
            f"{other} replaces master weights, so pass only one of master_weights=True and {other}"
        )
    if remainder_bits == 16 and stochastic_rounding:
        raise ValueError(
            "remainder_bits=16 keeps every bit, which leaves stochastic_rounding nothing to round; "
            "leave it out, or pass remainder_bits=8"
        )


def dtype_of(key: str, param: Tensor, state_bits: Bits) -> torch.dtype:
    if key == MASTER:
        return torch.float32
    if state_bits == "auto":
        state_bits = 16 if param.dtype is torch.bfloat16 else 32
    wide = state_bits == 32 or param.dtype is torch.float64
    return narrow.DTYPES.get(key) or (state_dtype(param) if wide else torch.bfloat16)


def scales_shape(shape: Sequence[int]) -> tuple[int, ...] | None:
    """No group spans two rows, so scales can be split by rows as their parameter is."""
    for dim in range(len(shape) - 1, 0, -1):
        if math.prod(shape[dim:]) % GROUP == 0:
            return (*shape[:dim], math.prod(shape[dim:]) // GROUP)
    return None


def takes_codes(param: Any) -> bool:
    """Whether `state_bits=8` gives this parameter 8-bit moments. All ranks answer alike."""
    shape = scales_shape(param.shape)
    if shape is None or param.numel() < _LEAST_CODED or param.dtype is torch.float64:
        return False
    last, pieces = len(shape) - 1, 1
    for at, place in enumerate(getattr(param, "placements", ())):
        if getattr(place, "dim", 0) >= last:
            pieces *= param.device_mesh.size(at)
    whole_groups = pieces == 1 or (len(shape) == param.dim() and shape[-1] % pieces == 0)
    return whole_groups and param.is_contiguous()


def zeros(key: str, param: Tensor, state_bits: Bits) -> Tensor:
    if key != SCALES:
        return torch.zeros_like(param, dtype=dtype_of(key, param, state_bits))
    count = local(param).numel() // GROUP
    return shaped(torch.zeros(count, dtype=torch.int32, device=param.device), param, key)


def is_zero(tensor: Tensor) -> bool:
    """Whether this rank's part holds only zeros, or no values. It waits for the device."""
    return tensor.is_meta or not local(tensor).any()


def encoded(state: Mapping[str, Any], param: Tensor) -> dict[str, Tensor]:
    """The 8-bit form of the moments in `state`."""
    moments = [state[key] for key in MOMENTS]
    return _converted(
        lambda m, v: narrow.encode_moments(m.float(), v.float(), None),
        moments,
        param,
        CODED_MOMENTS,
    )


def decoded(state: Mapping[str, Any], param: Tensor) -> dict[str, Tensor]:
    """The 8-bit moments in `state`, as fp32."""
    return _converted(narrow.decode_moments, [state[key] for key in CODED_MOMENTS], param, MOMENTS)


def master(state: Mapping[str, Any], param: Tensor) -> Tensor:
    """A new fp32 copy of `param`, with its remainder if `state` has one."""
    copy = param.detach().to(torch.float32, copy=True)
    for key in state.keys() & REMAINDERS.values() if param.dtype is torch.bfloat16 else ():
        joined = _converted(
            lambda *p: [narrow.masters_of(*p)], [param, state[key]], param, [MASTER]
        )
        copy.copy_(joined[MASTER])
    return copy


def remainder(state: Mapping[str, Any], param: Tensor, key: str) -> dict[str, Tensor]:
    """The remainder of format `key`, if `state` has a master or a remainder of any width."""
    if key in state:
        return {key: state[key]}
    found = [state[source] for source in (MASTER, *REMAINDERS.values()) if source in state][:1]
    dtype = narrow.DTYPES[key]
    return (
        _converted(lambda x: [narrow.remainders_of(x, dtype)], found, param, [key]) if found else {}
    )


def drop_spare_bits(state: dict[str, Any], param: Tensor, master_weights: bool) -> None:
    """Leave a master or a remainder in `state` only if the step reads it."""
    if param.dtype not in HALF_DTYPES:
        _take_in(state, param)
        state.pop(MASTER, None)
    elif not master_weights:
        return
    elif MASTER not in state and not state.keys().isdisjoint(REMAINDERS.values()):
        state[MASTER] = master(state, param)
    for key in REMAINDERS.values():
        state.pop(key, None)


def _take_in(state: Mapping[str, Any], param: Tensor) -> None:
    """Give a weight that was widened from 16 bits the further bits that `state` has for it."""
    weights = local(param).detach()
    if MASTER in state:
        exact = local(state[MASTER]).to(weights.device)
        fits = (exact.bfloat16() == weights) | (exact.half() == weights)
        weights.copy_(torch.where(fits, exact.to(weights.dtype), weights))
        return
    for key in state.keys() & REMAINDERS.values():
        exact = narrow.join_weights(weights, local(state[key]).to(weights.device))
        fits = (weights.bfloat16() == weights).all()
        weights.copy_(torch.where(fits, exact.to(weights.dtype), weights))


def shaped(flat: Tensor, param: Any, key: str) -> Tensor:
    """This rank's elements of an entry of the state, shaped and distributed to suit `param`."""
    shape, own = tuple(param.shape), tuple(local(param).shape)
    if key == SCALES:
        shape = scales_shape(shape) or ()
        own = (*own[: len(shape) - 1], math.prod(own[len(shape) - 1 :]) // GROUP)
    if not compat.is_dtensor(param):
        return flat.view(own)
    return distributed(flat.view(own), param.device_mesh, param.placements, shape)


def distributed(shard: Tensor, mesh: Any, placements: Any, shape: Any) -> Any:
    """The contiguous DTensor of `shape` of which this rank holds `shard`."""
    stride = torch.empty(shape, device="meta").stride()
    tensor = compat.dtensor_api().DTensor.from_local(
        shard, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
    )
    # PyTorch moves the shard to the mesh's device, from which FSDP2 may have offloaded it.
    return tensor if tensor.device == shard.device else tensor.to(shard.device)


def _converted(
    function: Callable[..., Sequence[Tensor]],
    sources: list[Tensor],
    param: Tensor,
    keys: Sequence[str],
) -> dict[str, Tensor]:
    """Apply a function of 1-D tensors piece by piece, which keeps its temporaries small."""
    flat = [local(source).detach().contiguous().view(-1) for source in sources]
    results = [
        function(*[narrow.piece(whole, start, _PIECE).to(param.device) for whole in flat])
        for start in range(0, len(flat[0]) or 1, _PIECE)
    ]
    return {key: shaped(torch.cat(some), param, key) for key, some in zip(keys, zip(*results))}
