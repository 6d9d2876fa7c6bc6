"""The gated MLP that `apex.fuse` moves onto our kernels."""

from __future__ import annotations

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from apex._core.equivalence import computes
from apex._core.swap import Swap, Unproven
from apex._dense import blocks

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def _is_gated(module: Any, x: Any) -> Any:
    return module.down_proj(module.act_fn(module.gate_proj(x)) * module.up_proj(x))


def _is_silu(module: Any, x: Any) -> Any:
    return F.silu(x)


def _is_pytorch_silu(module: Any, x: Any) -> Any:
    return F.silu(x, inplace=module.inplace)


def _is_bare_silu(activation: Any) -> bool:
    """Whether skipping the call of `activation` skips nothing but a SiLU."""
    if not isinstance(activation, nn.Module):
        return activation is F.silu
    for hooks in _HOOKS:
        if getattr(activation, hooks, None) or getattr(every_module, f"_global{hooks}", None):
            return False
    forward = vars(activation).get("forward") or type(activation).forward
    return computes(forward, _is_silu) or computes(forward, _is_pytorch_silu)


def _is_plain_linear(layer: Any) -> bool:
    return blocks.is_bare_linear(layer) and type(layer.weight) in (Tensor, nn.Parameter)


def _gated(module: Any, x: Tensor) -> Tensor | None:
    """Adapters, quantizers and hooks may arrive after the swap, so every call looks."""
    if not _is_bare_silu(module.act_fn):
        return None
    layers = (module.gate_proj, module.up_proj, module.down_proj)
    if all(map(_is_plain_linear, layers)):
        return blocks.gated_layers(x, *layers)
    gate, up = module.gate_proj(x), module.up_proj(x)
    alike = type(gate) is type(up) is Tensor and (gate.shape, gate.dtype) == (up.shape, up.dtype)
    return module.down_proj(blocks.silu_gate(gate, up) if alike else module.act_fn(gate) * up)


_GATED = Swap("SwiGLU", _gated)


def choose(module: nn.Module) -> Swap | None:
    if not all(hasattr(module, name) for name in ("gate_proj", "up_proj", "down_proj", "act_fn")):
        return None
    if not computes(inspect.getattr_static(type(module), "forward"), _is_gated):
        raise Unproven("its forward is not the known formula")
    if not _is_bare_silu(module.act_fn):
        raise Unproven("its activation is not SiLU, or has a hook")
    return _GATED
