"""`initialize`, and the state that it leaves."""

from __future__ import annotations

import sys
from collections import OrderedDict
from typing import Any, Mapping

import torch
from torch import nn

from apex._amp import casting, decorators, options
from apex._amp.model import Forward, cast_weights
from apex._amp.optimizer import adapt, refuse_sharded
from apex._amp.scaler import LossScaler
from apex._amp.state import _amp_state, maybe_print, refuse
from apex._core import compat


def initialize(
    models: nn.Module | list[nn.Module],
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | bool | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
    half_dtype: torch.dtype = torch.float16,
) -> Any:
    """Set models and optimizers up for mixed precision, in place.

    `opt_level` is O0 (fp32), O1 (fp32 weights, operations cast by `torch.autocast`), O2 (16-bit
    weights with fp32 masters and batch norms) or O3 (all 16-bit). The five arguments after it
    override the level's choice unless they are None. `half_dtype` says which 16-bit type is meant.

    Each of `models` and `optimizers` is one object or a list. Returns both as they were given, or
    `models` alone if `optimizers` is None. Call it once, with the models on their devices and
    before any data-parallel wrapper.
    """
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        _start(options.Properties(), verbosity)
        return result
    if not torch.backends.cudnn.enabled:
        raise RuntimeError("amp needs cuDNN: set torch.backends.cudnn.enabled = True")
    chosen = options.choose(
        opt_level,
        half_dtype,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    if cast_model_outputs is not None:
        options.check_floating_dtype("cast_model_outputs", cast_model_outputs)
    if num_losses < 1:
        raise ValueError(f"num_losses must be at least 1, got {num_losses}")
    scalers = [
        LossScaler(chosen.loss_scale, min_loss_scale=min_loss_scale, max_loss_scale=max_loss_scale)
        for _ in range(num_losses)
    ]
    optimizer_list, model_list = _checked_optimizers(optimizers), _checked_models(models)
    device = _main_device(model_list)
    if chosen.patch_torch_functions:
        casting.check_supported(device.type, half_dtype)
    if chosen.cast_model_type in options.HALF_DTYPES and any(
        compat.is_dtensor(param) for model in model_list for param in model.parameters()
    ):
        raise RuntimeError(
            f"{opt_level} cannot cast a sharded model: use O1, or FSDP's MixedPrecisionPolicy"
        )

    _start(chosen, verbosity)
    maybe_print(f"amp runs with these options:\n{chosen}", rank0=True)
    for scaler in scalers:
        scaler._device = device
    _amp_state.loss_scalers = scalers
    _amp_state.min_loss_scale, _amp_state.max_loss_scale = min_loss_scale, max_loss_scale
    before = {param: param.data for model in model_list for param in model.parameters()}
    dtype = chosen.cast_model_type or None
    outputs = cast_model_outputs or (torch.float32 if dtype else None)
    for model in model_list:
        if dtype:
            cast_weights(model, dtype, bool(chosen.keep_batchnorm_fp32))
        Forward(model, dtype, outputs, chosen.patch_torch_functions).install()
    precise: dict[Any, Any] = {p: data for p, data in before.items() if data.dtype != p.dtype}
    for optimizer in optimizer_list:
        adapt(optimizer, bool(chosen.master_weights), chosen.loss_scale != 1, precise)
    if chosen.patch_torch_functions:
        _start_casting(device.type, half_dtype)
    return result


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> casting.Handle:
    """The older interface: turn O1's casts on, without loss scaling, and return their handle."""
    device_type = _main_device([]).type
    if not enabled:
        _amp_state.handle = casting.Handle(device_type, torch.float16, enabled=False)
    else:
        casting.check_supported(device_type, torch.float16)
        _start_casting(device_type, torch.float16, allow_banned)
    return _amp_state.handle


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The scale and the count of clean backward passes for each loss, as plain numbers."""
    state = OrderedDict() if destination is None else destination
    for index, scaler in enumerate(getattr(_amp_state, "loss_scalers", ())):
        entry = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
        state[f"loss_scaler{index}"] = entry
    return state


def load_state_dict(state_dict: Mapping[str, Mapping[str, Any]]) -> None:
    """Give the entries to the losses' scalers, in order. Call it after `initialize`."""
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError("amp.load_state_dict must come after amp.initialize")
    unexpected = [key for key in state_dict if "loss_scaler" not in key]
    if unexpected:
        raise RuntimeError(f"state_dict must come from amp.state_dict(), got the keys {unexpected}")
    entries = [
        (options.positive_number("loss_scale", entry["loss_scale"]), int(entry["unskipped"]))
        for entry in state_dict.values()
    ]
    if not _amp_state.opt_properties.enabled:
        return
    scalers = _amp_state.loss_scalers
    if len(entries) != len(scalers):
        print(f"Warning: state_dict has {len(entries)} scalers, and num_losses is {len(scalers)}")
    for scaler, entry in zip(scalers, entries):
        scaler._loss_scale, scaler._unskipped = entry


def _start(chosen: options.Properties, verbosity: int) -> None:
    """Drop what an earlier call left."""
    casting.deactivate()
    for name in ("handle", "loss_scalers", "min_loss_scale", "max_loss_scale"):
        vars(_amp_state).pop(name, None)
    _amp_state.opt_properties, _amp_state.verbosity = chosen, verbosity


def _start_casting(device_type: str, dtype: torch.dtype, allow_banned: bool = False) -> None:
    _amp_state.handle = handle = casting.Handle(device_type, dtype)
    handle._activate(allow_banned)
    decorators.apply_registered(handle)


def _main_device(models: list[nn.Module]) -> torch.device:
    devices = [param.device for model in models for param in model.parameters()]
    if not devices:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return next((device for device in devices if device.type != "cpu"), devices[0])


def _loaded(module: str, name: str) -> tuple[type, ...]:
    """A class that must not be imported from here. If its module is not loaded, nothing is one."""
    return (getattr(sys.modules[module], name),) if module in sys.modules else ()


def _checked_models(models: Any) -> list[nn.Module]:
    wrappers = (
        nn.parallel.DistributedDataParallel,
        nn.DataParallel,
        *_loaded("apex.parallel.distributed", "DistributedDataParallel"),
    )
    listed = models if isinstance(models, list) else [models]
    for model in listed:
        if not isinstance(model, nn.Module):
            raise TypeError(f"models must be a module or a list of modules, got {type(model)}")
        if isinstance(model, wrappers):
            raise RuntimeError(
                f"models must not be wrapped in {type(model).__name__} yet: "
                "call amp.initialize first, and wrap what it returns"
            )
        if _amp_state.allow_incoming_model_not_fp32:
            continue
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.dtype == torch.float16:
                refuse(f"{name} must be fp32, got fp16: leave out .half(), amp does the casting.")
    return listed


def _checked_optimizers(optimizers: Any) -> list[Any]:
    if optimizers is None:
        return []
    listed = optimizers if isinstance(optimizers, list) else [optimizers]
    for optimizer in listed:
        if any(kind.__name__ == "FP16_Optimizer" for kind in type(optimizer).__mro__):
            raise RuntimeError("optimizers must not be wrapped in FP16_Optimizer: amp replaces it")
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"optimizers must be an optimizer or a list of optimizers, got {type(optimizer)}"
            )
        refuse_sharded(optimizer)
        if hasattr(optimizer, "_amp_stash") or listed.count(optimizer) > 1:
            raise RuntimeError("an optimizer can go through amp.initialize only once")
    return listed
