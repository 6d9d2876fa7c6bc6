"""Recognizes the activations that our kernels have, however a model spells them."""

from __future__ import annotations

import math
from typing import Any, Callable

from torch import nn
from torch.nn import functional

from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, given, match, unknown
from apex._fuse.swap import is_bare

_SCALE = math.sqrt(2 / math.pi)
# For tensors that the kernels do not take.
IN_PYTORCH: dict[str, Callable[[Any], Any]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def spellings(x: Symbol) -> list[tuple[Symbol, str]]:
    """Each way to write an activation of `x`, and the kernels' name for it."""
    return [
        (x.derive("silu", x, unknown("inplace")), "silu"),
        (x * x.sigmoid(), "silu"),
        (x.derive("gelu", x), "gelu"),
        (0.5 * x * (1 + (x / math.sqrt(2)).erf()), "gelu"),
        (x.derive("gelu", x, approximate="tanh"), "gelu_tanh"),
        (0.5 * x * (1 + (_SCALE * (x + 0.044715 * x**3)).tanh()), "gelu_tanh"),
        (0.5 * x * (1 + (_SCALE * x * (1 + 0.044715 * x**2)).tanh()), "gelu_tanh"),
        (x * (1.702 * x).sigmoid(), "quick_gelu"),
        (x.derive("relu", x, unknown("inplace")), "relu"),
        (x.derive("relu", x, unknown("inplace")).square(), "relu2"),
    ]


_SPELLINGS = spellings(given())
_name = Recognizer(
    lambda term: next((name for known, name in _SPELLINGS if match(known, term) is not None), None)
)


def activation_name(activation: Any) -> str | None:
    """The kernels' name for this activation, if skipping its call skips nothing else."""
    if isinstance(activation, nn.Module) and not is_bare(activation):
        return None
    return _name(activation)
