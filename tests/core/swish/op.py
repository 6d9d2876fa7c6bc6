from __future__ import annotations

from typing import NamedTuple

from apex._core.checks import refuse
from apex._core.declare import Operator
from apex._core.tensors import compute_type
from tests.core.swish import launch


class Options(NamedTuple):  # All that is not a tensor.
    beta: float


def check(options, x):
    if not x.is_floating_point():
        refuse("x", "a floating-point tensor", x)
    return options


def reference(options, x):
    wide = x.to(compute_type(x.dtype))
    return (wide * (options.beta * wide).sigmoid()).to(x.dtype).contiguous()


swish = Operator(
    "swish",
    Options,
    inputs="x",
    results="y",
    check=check,
    reference=reference,
    forward=launch.Forward,
    backward=launch.Backward,
    examples=lambda sample: [(Options(1.5), sample(3, 40))],
)
