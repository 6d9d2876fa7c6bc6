"""Which options of `DistributedFusedAdam` go together, and what they mean for a parameter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._optimizers.distributed.buckets import Kind, Master
from apex._optimizers.distributed.weights import sync_is_exact
from apex._optimizers.layout import HALF_DTYPES

_FLOATS = (torch.float32, *HALF_DTYPES)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check(adam: Any) -> None:
    if adam.amsgrad:
        raise RuntimeError("DistributedFusedAdam has no AMSGrad variant; pass amsgrad=False")
    _check_dtypes(adam.dtype, adam.grad_sync_dtype, adam.param_sync_dtype)
    if adam.capturable and (adam.store_param_remainders or adam.with_scaled_states):
        raise RuntimeError(
            "capturable goes with neither store_param_remainders nor with_scaled_states"
        )
    got = (
        f"got store_params={adam.store_params}, dtype={adam.dtype} and "
        f"param_sync_dtype={adam.param_sync_dtype}"
    )
    lean = (bool(adam.store_params), adam.dtype, adam.param_sync_dtype)
    if adam.store_param_remainders and lean != (False, torch.float32, torch.bfloat16):
        raise RuntimeError(
            "store_param_remainders needs store_params=False, a float32 dtype and a bfloat16 "
            f"param_sync_dtype, {got}"
        )
    if adam.with_scaled_states and not (
        adam.store_params and adam.dtype in HALF_DTYPES and adam.param_sync_dtype != torch.float32
    ):
        raise RuntimeError(
            "with_scaled_states needs store_params=True, a 16-bit dtype and a param_sync_dtype "
            f"other than float32, {got}"
        )
    if adam.nccl_ub and not adam.contiguous_grad_buffer:
        raise RuntimeError("nccl_ub needs contiguous_grad_buffer=True")


def check_device(asked: torch.device | str | None, found: torch.device) -> None:
    """The default, `"cuda"`, stands for wherever the parameters are."""
    if asked in (None, "cuda"):
        return
    device = torch.device(asked)  # type: ignore[arg-type]
    if device.type != found.type or device.index not in (None, found.index):
        raise RuntimeError(f"device must be that of the parameters, {found}, got {device}")


def check_step(adam: Any, scaler: Any) -> None:
    if scaler is None and hasattr(adam, "found_inf"):
        raise RuntimeError(
            f"{type(adam).__name__}.step must take grad_scaler and pass it on, "
            "since the scaler cannot find the gradients by itself"
        )
    on_gpu = adam.device.type == "cuda"
    if on_gpu and not adam.capturable and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph would repeat one step for ever; pass capturable=True")


def kind(
    adam: Any,
    param: Tensor,
    dtype: torch.dtype | None,
    grad_sync: torch.dtype | None,
    sync: torch.dtype | None,
) -> Kind:
    if dtype not in (None, adam.dtype):
        raise ValueError(f"dtype must be the optimizer's, {adam.dtype}, got {dtype}")
    dtypes = (adam.dtype, grad_sync or adam.grad_sync_dtype, sync or adam.param_sync_dtype)
    _check_dtypes(*dtypes)
    if adam.with_scaled_states:
        master = Master.SCALED
    elif adam.store_param_remainders and param.dtype is dtypes[2] is torch.bfloat16:
        master = Master.REMAINDER
    elif adam.store_params or adam.store_param_remainders or dtypes[2] != adam.param_sync_dtype:
        redundant = param.dtype is adam.dtype and sync_is_exact(dtypes[2], param.dtype)
        master = Master.PARAMETER if redundant else Master.COPY
    else:
        master = Master.NONE
    return Kind(*dtypes, param.dtype, master)


def _check_dtypes(*dtypes: torch.dtype) -> None:
    for name, dtype in zip(("dtype", "grad_sync_dtype"), dtypes):
        if dtype not in _FLOATS:
            raise ValueError(f"{name} must be float32, float16 or bfloat16, got {dtype}")
    if dtypes[2] not in (*_FLOATS, torch.float64, *_INTEGERS):
        raise ValueError(f"param_sync_dtype must be a floating or integer dtype, got {dtypes[2]}")
