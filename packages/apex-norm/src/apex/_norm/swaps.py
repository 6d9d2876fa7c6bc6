"""The norms that `apex.fuse` moves onto our kernels."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex._core import compat
from apex._core.equivalence import Formula, computes
from apex._core.swap import Swap, Unproven, original_forward
from apex._norm.rows import normalize

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_output_dtypes: dict[tuple[Any, ...], torch.dtype] = {}


def _output_dtype(module: nn.Module, x: Tensor, *parameters: Tensor | None) -> torch.dtype | None:
    """Ask the original once for each mix of dtypes, since PyTorch's versions answer differently.

    None if the kernels do not take these tensors.
    """
    key: list[Any] = [type(module), compat.autocast_dtype(x.device.type), x.dtype]
    for parameter in parameters:
        if parameter is not None and type(parameter) not in (Tensor, nn.Parameter):
            return None
        key.append(None if parameter is None else parameter.dtype)
    dtype = _output_dtypes.get(tuple(key))
    if dtype is None:
        with torch.no_grad():
            dtype = _output_dtypes[tuple(key)] = original_forward(module, x).dtype
    return dtype if dtype in _KERNEL_DTYPES and x.dtype in _KERNEL_DTYPES else None


@functools.lru_cache(maxsize=None)
def _default_eps(dtype: torch.dtype) -> float:
    """`RMSNorm(eps=None)` means the epsilon of the input's dtype or of fp32, by version."""
    x = torch.full((1,), 2**-8, dtype=dtype, device="cpu")
    return torch.finfo(torch.float32 if F.rms_norm(x, (1,)) > 0.9 else dtype).eps


def _layer_norm(module: Any, x: Tensor) -> Tensor | None:
    weight, bias = module.weight, module.bias
    dtype = _output_dtype(module, x, weight, bias)
    if dtype is None:
        return None
    return normalize(x, weight, bias, None, tuple(module.normalized_shape), module.eps, True, dtype)


def _rms_norm(module: Any, x: Tensor) -> Tensor | None:
    weight = module.weight
    dtype = _output_dtype(module, x, weight)
    if dtype is None:
        return None
    eps = _default_eps(dtype) if module.eps is None else module.eps
    return normalize(x, weight, None, None, tuple(module.normalized_shape), eps, False, dtype)


def _llama_norm(module: Any, x: Tensor) -> Tensor | None:
    weight, eps = module.weight, module.variance_epsilon
    # The formula also holds for a weight that broadcasts in some other way, and for a learnt eps.
    if weight.shape != x.shape[-1:] or not isinstance(eps, (float, int)):
        return None
    dtype = _output_dtype(module, x, weight)
    if dtype is None:
        return None
    return normalize(x, weight, None, None, weight.shape, eps, False, dtype)


def _is_layer_norm(module: Any, x: Any) -> Any:
    return F.layer_norm(x, module.normalized_shape, module.weight, module.bias, module.eps)


def _is_rms_norm(module: Any, x: Any) -> Any:
    return F.rms_norm(x, module.normalized_shape, module.weight, module.eps)


def _is_llama_norm(module: Any, x: Any) -> Any:
    wide = x.to(torch.float32)
    scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + module.variance_epsilon)
    return module.weight * (wide * scale).to(x.dtype)


def _is_llama_norm_rounded_last(module: Any, x: Any) -> Any:
    wide = x.to(torch.float32)
    scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + module.variance_epsilon)
    return (module.weight * (wide * scale)).to(x.dtype)


_SWAPS: dict[Formula, Swap] = {
    _is_layer_norm: Swap("LayerNorm", _layer_norm),
    _is_rms_norm: Swap("RMSNorm", _rms_norm),
    _is_llama_norm: Swap("RMSNorm", _llama_norm),
    _is_llama_norm_rounded_last: Swap("RMSNorm", _llama_norm),
}


def choose(module: nn.Module) -> Swap | None:
    kind = type(module)
    forward = inspect.getattr_static(kind, "forward")
    for formula, swap in _SWAPS.items():
        if computes(forward, formula):
            return swap
    if isinstance(module, nn.GroupNorm):
        raise Unproven("our kernel would change its output's layout; see apex.contrib.group_norm")
    names = " ".join(ancestor.__name__ for ancestor in kind.__mro__)
    if ("LayerNorm" in names or "RMSNorm" in names) and "Fused" not in names:
        raise Unproven("its forward is not one of the known formulas")
    return None
