"""Runs the convolution that cuts an image or a video into patches as one matrix product.

cuDNN pads an image's few channels to eight and transposes it, which takes several times as long.
"""

from __future__ import annotations

from operator import mod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._core import modes
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Term, attribute_name, given, match, unknown
from apex._fuse.rule import Replacement, Rule, Unproven, is_plain

_MOST_CHANNELS, _LEAST_SIDE = 4, 8
_CONVOLUTIONS = [
    given().derive(
        f"conv{n}d", given(), *map(unknown, ("weight", "bias", "stride")), (0,) * n, (1,) * n, 1
    )
    for n in (2, 3)
]


class _Convolution(NamedTuple):
    """One with the module's own weight, and no other options than these."""

    strides: tuple[int, ...]
    adds_bias: bool


def _interpret(term: Term) -> _Convolution | None:
    found = match(_CONVOLUTIONS[0], term) or match(_CONVOLUTIONS[1], term)
    if found is None or attribute_name(found["weight"]) != "weight":
        return None
    adds_bias = found["bias"] is not None
    if type(found["stride"]) is not Term or (adds_bias and attribute_name(found["bias"]) != "bias"):
        return None
    return _Convolution(tuple(found["stride"][1:]), adds_bias)


_convolution = Recognizer(_interpret)


def _patch_cutter(module: Any) -> _Convolution | None:
    found = _convolution(module)
    if found is None or nn.parameter.is_lazy(module.weight):
        return None
    return found if module.weight.shape[2:] == found.strides else None


def _forward(module: Any, x: Tensor) -> Tensor:
    cutter = _patch_cutter(module)
    weight: Any = module.weight if cutter else None
    bias: Any = module.bias if cutter and cutter.adds_bias else None
    if not (is_plain(weight) and (bias is None or is_plain(bias))):
        raise Unproven("it no longer cuts patches with plain weights")
    # In fp32 the two would follow different settings for TF32.
    if (modes.autocast_dtype(x) or x.dtype) not in (torch.float16, torch.bfloat16):
        raise Unproven("it does not run in 16 bits")
    axes, sides = weight.dim(), weight.shape[2:]
    if x.dim() != axes or x.shape[1] != weight.shape[1] or any(map(mod, x.shape[2:], sides)):
        raise Unproven("its input is not a batch of whole patches")
    # The original answers in the layout of its arguments. Of one channel, only the stride tells it.
    if not (x.numel() and all(t.is_contiguous() and t.stride(1) > 1 for t in (x, weight))):
        raise Unproven("its input or its weight is not contiguous")
    cut = [size for whole, side in zip(x.shape[2:], sides) for size in (whole // side, side)]
    x = x.view(*x.shape[:2], *cut)
    patches = x.permute(*range(0, x.dim(), 2), *range(1, x.dim(), 2)).flatten(axes - 1)
    return functional.linear(patches, weight.flatten(1), bias).movedim(-1, 1).contiguous()


def _offer(module: nn.Module) -> Replacement | None:
    if not isinstance(module, (nn.Conv2d, nn.Conv3d)):
        return None
    pays = module.in_channels <= _MOST_CHANNELS and min(module.kernel_size[-2:]) >= _LEAST_SIDE
    return Replacement(_forward) if pays and _patch_cutter(module) else None


RULE = Rule("patch embedding", _offer)
