"""The declaration of the causal convolution, and its public function."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._core.checks import check_floating, refuse
from apex._core.declare import Operator
from apex._core.tensors import compute_type
from apex._linear_attention.bounds import check_bounds, rising
from apex._linear_attention.conv import launch


class Options(NamedTuple):
    silu: bool


def _check(options: Options, x: Tensor, weight: Tensor, bias: Any, bounds: Any) -> Options:
    check_floating("x", x, "batch", "tokens", "channels")
    check_floating("weight", weight, "channels", "taps")
    channels, device = x.shape[2], x.device
    if weight.shape[0] != channels or not weight.shape[1] or weight.device != device:
        refuse("weight", f"of shape [{channels}, at least 1 tap] on {device}", weight)
    wanted = ((channels,), weight.dtype, device)
    if bias is not None and (bias.shape, bias.dtype, bias.device) != wanted:
        refuse("bias", f"{weight.dtype} of shape [{channels}] on {device}", bias)
    if bounds is not None:
        check_bounds(bounds, device)
        if x.shape[0] != 1:
            refuse("x", "a batch of one row if bounds are given", x)
    return options


def _places(bounds: Tensor, tokens: Any) -> Tensor:
    """[tokens, 1]: each token's place in its sequence, or -1 behind the last."""
    bounds = rising(bounds, tokens)
    at = torch.arange(tokens, device=bounds.device)
    starts = bounds[torch.searchsorted(bounds, at, right=True) - 1]
    return (at - starts).masked_fill(at >= bounds[-1], -1)[:, None]


def _reference(options: Options, x: Tensor, weight: Tensor, bias: Any, bounds: Any) -> Tensor:
    wide, tokens, taps = compute_type(x.dtype), x.shape[1], weight.shape[1]
    places = None if bounds is None else _places(bounds, tokens)
    padded = functional.pad(x.to(wide), (0, 0, taps - 1, 0))
    y: Any = 0 if bias is None else bias.to(wide)
    for tap in range(taps):
        seen = padded[:, tap : tap + tokens]
        seen = seen if places is None else seen.masked_fill(places < taps - 1 - tap, 0)
        y = y + seen * weight[:, tap].to(wide)
    y = y * y.sigmoid() if options.silu else y
    y = y if places is None else y.masked_fill(places < 0, 0)
    return y.to(x.dtype).contiguous()  # type: ignore[no-any-return]


def _examples(sample: Any) -> Iterator[tuple[Any, ...]]:
    yield Options(True), sample(2, 9, 8), sample(8, 4), None, None
    bounds = torch.tensor([0, 2, 2, 7], dtype=torch.int32, device=sample.device)
    yield Options(True), sample(1, 9, 8), sample(8, 4), sample(8), bounds


causal_conv = Operator(
    "causal_conv",
    Options,
    inputs="x weight bias bounds",
    results="y",
    constants="bounds",
    check=_check,
    reference=_reference,
    forward=launch.Forward,
    backward=launch.Backward,
    examples=_examples,
)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
    bounds: Tensor | None = None,
) -> Tensor:
    """Convolves each channel with its own taps, over each token and those just before it.

    `x`           [batch, tokens, channels]. The result has its shape and dtype.
    `weight`      [channels, taps]. The last tap meets the token itself.
    `bias`        [channels], in the dtype of `weight`.
    `activation`  "silu" or None.
    `bounds`      For a batch of one row: int32 [sequences + 1] on its device, rising from 0. No
                  token sees another sequence, and those from the last bound on give zeros.
    """
    if activation not in ("silu", None):
        raise ValueError(f'activation must be "silu" or None, got {activation!r}')
    return causal_conv((activation is not None,), x, weight, bias, bounds)  # type: ignore[no-any-return]
