"""The request for FP8 products, and where they pay. `apex.fused_dense` exports it."""

from __future__ import annotations

import math
import warnings
from typing import Any, Union

import torch
from torch import Tensor

from apex._core import modes
from apex._core.compat import state
from apex._core.gpu import get_gpu
from apex._dense.checks import describe
from apex._dense.four_bit import FourBitWeight
from apex._dense.fp8.plans import MULTIPLE, WIDEST, copy_parts

# A product saves the time in which memory moves one byte for so many of its multiplications. It
# pays with these bytes for each element of its input and output, and for its further launches.
# The figures were measured on an H100.
_MULTIPLICATIONS, _ACTIVATION_BYTES, _LAUNCH_BYTES = 310, 1.7, 20e6
_WEIGHT_BYTES, _CODED_WEIGHT_BYTES = 2.7, 0.0
_NO_HARDWARE = "FP8 needs an NVIDIA GPU of compute capability 8.9 or higher, and CUDA 12.1"


@state.constant_for_dynamo
def _has_fp8(device: int) -> bool:
    toolkit = tuple(map(int, (torch.version.cuda or "12.1").split(".")[:2]))
    return toolkit >= (12, 1) and get_gpu(device).arch >= 89


class Fp8Weight:
    """A weight whose products, forward and backward, run in FP8 wherever that is faster.

    `stored` is a tensor or a `FourBitWeight`. It stays as it is and gets its gradient as usual, and
    each pass rounds it anew. With `always`, every product whose widths allow it is rounded, and a
    device without FP8 emulates that.

    `copy` may be a `blank_copy`, in which calls keep the rounded forms of a tensor that seldom
    changes. Each forward still reads the tensor, and rounds the rows whose hashes differ.
    """

    def __init__(
        self, stored: Tensor | FourBitWeight, always: bool = False, copy: Tensor | None = None
    ) -> None:
        self.stored, self.always, self.copy = stored, always, copy

    def blank_copy(self) -> Tensor:
        """Memory for `copy`: about two bytes for each element. It serves one stream at a time."""
        stored = self.stored
        if not isinstance(stored, Tensor) or stored.dim() != 2:
            raise ValueError(f"only a matrix can have a copy, got {describe(stored)}")
        return stored.new_zeros(copy_parts(*stored.shape)[-1], dtype=torch.uint8)

    @staticmethod
    def lack(x: Tensor) -> str | None:
        """What the device of this tensor lacks for FP8 products, if anything."""
        return None if modes.on_nvidia_gpu(x) and _has_fp8(x.get_device()) else _NO_HARDWARE

    def least_tokens(self) -> float:
        """From how many rows of input on its products run in FP8. That may be infinite."""
        shape: Any = getattr(self.stored, "shape", ())
        if len(shape) != 2 or [size for size in shape if size % MULTIPLE or not 0 < size <= WIDEST]:
            return math.inf
        if self.always:
            return 1
        size = shape[0] * shape[1]
        saved = size / _MULTIPLICATIONS - _ACTIVATION_BYTES * (shape[0] + shape[1])
        each = _CODED_WEIGHT_BYTES if isinstance(self.stored, FourBitWeight) else _WEIGHT_BYTES
        return math.ceil((each * size + _LAUNCH_BYTES) / saved) if saved > 0 else math.inf

    def objection(self, x: Tensor) -> str | None:
        """Why a block with this input would leave the products as they are, if it would."""
        if x.dtype is torch.float64:
            return "its input is fp64"
        if not self.always and self.lack(x):
            return _NO_HARDWARE
        if math.prod(x.shape[:-1]) < self.least_tokens():
            return "its product is too small to gain"
        return None

    def suits(self, x: Tensor) -> bool:
        """A block asks this once in each call."""
        objection = self.objection(x)
        if objection == _NO_HARDWARE and not modes.is_traced():
            warnings.warn(f"fp8=True does nothing here: {objection}", stacklevel=2)
        return objection is None


AnyWeight = Union[Tensor, FourBitWeight, Fp8Weight]


def checked_keyword(fp8: Any) -> Any:
    if not (isinstance(fp8, bool) or (isinstance(fp8, str) and fp8 == "always")):
        raise ValueError(f'fp8 must be True, False or "always", got {fp8!r}')
    return fp8


def in_repr(fp8: Any) -> str:
    return f", fp8={fp8!r}" if fp8 else ""


def as_asked(weight: Any, fp8: Any) -> Any:
    """A module's weight under its keyword `fp8`."""
    return Fp8Weight(weight, fp8 == "always") if fp8 else weight
