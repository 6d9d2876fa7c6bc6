"""The entry points behind every public name that has autograd."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.jit import is_tracing
from torch.nn.functional import linear

from apex._core import compat
from apex._core.dispatch import Operation
from apex._dense import autograd, checks, operators, prepared, reference
from apex._dense.settings import NONE, ONE_LAYER, TANH_PAIR, Settings
from apex._dense.steps import Tensors

_PLAIN_TYPES = (Tensor, nn.Parameter, type(None))
_PLANNED = (ONE_LAYER, TANH_PAIR)


def _without_kernels(x: Tensor, settings: Settings, *parameters: Tensor | None) -> Tensor:
    if settings.recompute and not compat.is_compiling():
        traced = is_tracing() or compat.in_function_transform()
        if not traced and all(type(tensor) in _PLAIN_TYPES for tensor in (x, *parameters)):
            return autograd.block(x, settings, *parameters)
    return reference.block(x, parameters, settings)


DENSE, GELU_PAIR, MLP, SWIGLU = (
    Operation(name, autograd.block, _without_kernels, operators.block)
    for name in ("dense", "dense_gelu_dense", "mlp", "swiglu")
)
# The compiler fuses an elementwise gate with its neighbours, which an operator would prevent.
_GATE = Operation("silu_gate", autograd.gate, reference.gate_forward)


def _in_product_dtype(x: Tensor) -> tuple[Tensor, bool]:
    """Apply autocast to x, and say whether the parameters follow."""
    if not isinstance(x, Tensor) or x.dtype not in checks.CASTABLE:
        return x, False
    dtype = compat.autocast_dtype("cuda" if x.is_cuda else x.device.type)
    return x if dtype is None or dtype is x.dtype else x.to(dtype), dtype is not None


def run(operation: Operation[Tensor], x: Tensor, settings: Settings, *parameters: Any) -> Tensor:
    """Apply a block under the autocast rule."""
    x, casting = _in_product_dtype(x)
    traced = is_tracing()  # Sizes are then tensors, and cannot be checked.
    training = not (compat.is_compiling() or traced) and torch.is_grad_enabled()
    if training and settings in _PLANNED and not compat.in_function_transform():
        y = prepared.run(x, settings, parameters, casting)
        if y is not None:
            operation.kernel_calls += 1
            return y
    if not traced:
        checks.check_block(x, parameters, settings, casting)
    if operation is DENSE:
        # Otherwise PyTorch's own does the same and keeps less, and a compiler can see into it.
        weight, bias = parameters
        improves = weight.dtype is not x.dtype or (bias is not None and bias.requires_grad)
        if not (training and improves and weight.requires_grad):
            return linear(x, weight, bias)
    return operation(x, settings, *parameters)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return run(DENSE, x, ONE_LAYER, weight, bias)


def record(
    ctx: Any, x: Tensor, parameters: Tensors, settings: Settings, needs: Sequence[bool]
) -> Tensor:
    """The forward of a public Function, which casts nothing."""
    checks.check_block(x, parameters, settings)
    return autograd.record(ctx, x, parameters, settings, needs)


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    if not is_tracing():
        checks.check_input("gate", gate, rank=0)
        checks.check_like("up", up, gate.shape, gate)
    return _GATE(gate, up)


def swiglu(x: Tensor, parameters: Tensors, recompute: bool) -> Tensor:
    return run(SWIGLU, x, Settings((NONE, NONE, NONE), True, bool(recompute)), *parameters)


def is_bare_linear(layer: nn.Module) -> bool:
    """Whether calling `layer` does nothing but apply its weight and bias."""
    if type(layer) is not nn.Linear or "forward" in layer.__dict__:
        return False
    hooked = layer._forward_pre_hooks or layer._forward_hooks or layer._backward_hooks
    return not hooked and not getattr(layer, "_backward_pre_hooks", None)


def gated_layers(
    x: Tensor, gate: nn.Module, up: nn.Module, down: nn.Module, recompute: bool = False
) -> Tensor:
    """SwiGLU from three modules: as one block if they are bare, else with only the gate fused."""
    if is_bare_linear(gate) and is_bare_linear(up) and is_bare_linear(down):
        parameters: Any = (gate.weight, gate.bias, up.weight, up.bias, down.weight, down.bias)
        return swiglu(x, parameters, recompute)
    y: Tensor = down(silu_gate(gate(x), up(x)))
    return y
