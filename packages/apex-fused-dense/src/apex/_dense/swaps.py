"""The MLPs that `apex.fuse` moves onto our kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from apex._core.activations import activation_name
from apex._core.equivalence import Recognizer
from apex._core.swap import Swap, Unproven
from apex._core.terms import given, match
from apex.fused_dense.swiglu import gated_layers


def _call(name, x):  # type: ignore[no-untyped-def]
    return x.derive("call", name, x)


_x = given()
_GATED = _call("down_proj", _call("act_fn", _call("gate_proj", _x)) * _call("up_proj", _x))
_is_gated = Recognizer(lambda term: match(_GATED, term) is not None)


def _gated(module: Any, x: Tensor) -> Tensor | None:
    if activation_name(module.act_fn) != "silu":
        return None
    return gated_layers(x, module.gate_proj, module.up_proj, module.down_proj)


def choose(module: nn.Module) -> Swap | None:
    if not _is_gated(module):
        return None
    if activation_name(module.act_fn) != "silu":
        raise Unproven("its activation is not SiLU, or has a hook")
    return Swap("SwiGLU", _gated)
