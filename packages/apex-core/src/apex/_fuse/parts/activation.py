"""Recognizes the activations that our kernels have, however a model spells them."""

from __future__ import annotations

import math
from typing import Any

from torch import nn

from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Symbol, given, match, unknown
from apex._fuse.swap import is_bare

_SCALE = math.sqrt(2 / math.pi)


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
    ]


_SPELLINGS = spellings(given())
_name = Recognizer(
    lambda term: next((name for known, name in _SPELLINGS if match(known, term) is not None), None)
)


def activation_name(activation: Any) -> str | None:
    """Which of "silu", "gelu" and "gelu_tanh" this is, if skipping its call skips nothing else."""
    if isinstance(activation, nn.Module) and not is_bare(activation):
        return None
    return _name(activation)
