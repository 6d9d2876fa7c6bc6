"""Chooses between our own product, cuBLASLt's epilogues, and plain products with our kernels.

The choice rests on the settings, the GPU, the toolkit, the dtype and the shapes. It never rests on
a timing or an address, so every run and every like rank makes the same one for the same call. The
measurements were made on an H100 under CUDA 13, and other cards get plain products: an epilogue is
slower on some. `python -m benchmarks dense hopper --only "path|rule"` repeats them.
"""

from __future__ import annotations

import torch

from apex._core.gpu import get_gpu
from apex._core.settings import Choice
from apex._dense.activations import RELU
from apex._dense.family import BACKWARD_PATH, FORWARD_PATH
from apex._dense.products.hopper.plans import ARCH

# The product that applies GELU's gradient saves a pass, but is a slower one. It wins between these
# widths of the block's output: below, its epilogue dominates, and above, its slower main loop.
_NARROWEST, _WIDEST = 640, 2048
# Our own product has one size of tile. It ties or wins in layers that widen an input of these
# widths, wherever its tiles keep this share of the GPU busy. NVRTC 12 compiles it as well as 13.
_OWN_NARROWEST, _OWN_WIDEST, _LEAST_USE = 128, 8192, 0.8


def _as_measured(device: int) -> bool:
    toolkit = int((torch.version.cuda or "0").split(".")[0])
    return device >= 0 and toolkit >= 13 and torch.cuda.get_device_capability(device) == (9, 0)


def own_product(device: int, setting: Choice, depth: int, cols: int) -> float | None:
    """The `least_use` from which our own product should run this step, or None for never."""
    if get_gpu(device).arch != ARCH or setting() not in ("auto", "hopper"):
        return None
    if setting() == "hopper":
        return 0.0
    return _LEAST_USE if _OWN_NARROWEST <= depth <= min(cols, _OWN_WIDEST) else None


def coded_product(device: int, setting: Choice) -> bool | None:
    """None if our product may not decode four-bit weights, and else whether it is forced to."""
    if get_gpu(device).arch != ARCH or setting() not in ("auto", "hopper"):
        return None
    return setting() == "hopper"


def activation_epilogue(device: int, dtype: torch.dtype, activation: int) -> bool:
    """Whether a product should apply ReLU or tanh GELU itself."""
    if FORWARD_PATH() != "auto":
        return FORWARD_PATH() == "epilogue"
    # For GELU in fp32 the library runs a separate pass, and a longer one than ours.
    return (activation == RELU or dtype is not torch.float32) and _as_measured(device)


def gelu_gradient_epilogue(device: int, dtype: torch.dtype, width: int) -> bool:
    """Whether the backward product of a layer this wide should apply tanh GELU's gradient."""
    if BACKWARD_PATH() != "auto":
        return BACKWARD_PATH() == "epilogue"
    return dtype is not torch.float32 and _NARROWEST <= width <= _WIDEST and _as_measured(device)


def scales_in_product(device: int) -> bool:
    """Whether to ask cuBLASLt to scale an FP8 product's rows and columns, as it can on Hopper."""
    toolkit = tuple(map(int, (torch.version.cuda or "0").split(".")[:2]))
    return FORWARD_PATH() != "plain" and toolkit >= (12, 9) and get_gpu(device).arch == ARCH


def fast_sums(depth: int, of_weight: bool) -> bool:
    """Whether an FP8 product may keep its sums in the tensor cores."""
    return not of_weight
