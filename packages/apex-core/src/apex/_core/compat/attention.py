"""PyTorch's fused attention over packed sequences, as it has been since 2.8.

Heads are [tokens, heads, width], and aligned to 16 bytes. Rows that lie in no sequence are left
unwritten, in results and in gradients.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from apex._core.compat.names import TORCH_VERSION, Private

_FORWARD = Private("torch:ops.aten._flash_attention_forward.default", since=(2, 8))
_flash_forward = _FORWARD.function()
_flash_backward = Private("torch:ops.aten._flash_attention_backward.default", (2, 8)).function()
_efficient = Private("torch:ops.aten._efficient_attention_forward.default", (2, 8)).function()
# The name of the flash attention that the user has put in the place of PyTorch's own, or None.
_replacement = Private("torch.nn.attention:current_flash_attention_impl", (2, 10)).function()
_HALVES = (torch.float16, torch.bfloat16)

MOST_SEQUENCES = 65535  # They lie along a short axis of the kernels' grids.


class Pattern(NamedTuple):
    """Which keys a query sees, and how it weighs them."""

    bounds: Tensor
    key_bounds: Tensor
    longest: int
    longest_key: int
    left: int | None  # How many keys before its own a query sees, or None for all.
    right: int | None
    dropout: float
    scale: float


@functools.lru_cache(maxsize=None)
def _capability(device: torch.device) -> tuple[int, int]:
    usable = _FORWARD.expected and device.type == "cuda" and torch.version.cuda
    return torch.cuda.get_device_capability(device) if usable else (0, 0)


def has_flash(
    device: torch.device, dtype: torch.dtype, width: int, dropout: bool, window: bool
) -> bool:
    """Whether `flash_forward` and its backward serve such a call, and the user allows them."""
    capability, switches = _capability(device), torch.backends.cuda
    if capability < (8, 0) or dtype not in _HALVES or width > 256:
        return False
    if not (switches.flash_sdp_enabled() and switches.is_flash_attention_available()):
        return False
    if TORCH_VERSION >= (2, 10) and _replacement() is not None:
        return width <= 128 and not dropout and (not window or TORCH_VERSION >= (2, 13))
    # The other cards lack the shared memory for this backward.
    return width <= 192 or not dropout or capability == (8, 0) or capability[0] in (9, 10)


def allows_another_flash() -> bool:
    """Whether the user has neither switched flash attention off, nor chosen one."""
    if not _FORWARD.expected or not torch.backends.cuda.flash_sdp_enabled():
        return False
    return TORCH_VERSION < (2, 10) or _replacement() is None


def flash_width(width: int) -> int:
    """The next width that flash attention takes on every card."""
    return 256 if width > 192 else -(-width // 8) * 8


def flash_forward(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> tuple[Tensor, ...]:
    """The result, which is differentiable, its log-sum-exp [heads, tokens] and the dropout's state.

    A query that sees no key gets zeros, and an infinite log-sum-exp.
    """
    arguments, options = _flash_arguments(pattern)
    return _flash_forward(q, k, v, *arguments, False, **options)[:3]  # type: ignore[no-any-return]


def flash_backward(
    dout: Tensor, heads: tuple[Tensor, ...], results: tuple[Tensor, ...], pattern: Pattern
) -> tuple[Tensor, ...]:
    """The gradients of `heads`, which are q, k and v, from what `flash_forward` returned."""
    (out, sums, state), (arguments, options) = results, _flash_arguments(pattern)
    return _flash_backward(dout, *heads, out, sums, *arguments, state, state, **options)  # type: ignore[no-any-return]


def _flash_arguments(pattern: Pattern) -> tuple[tuple[object, ...], dict[str, object]]:
    bounds, key_bounds, longest, longest_key, left, right, dropout, scale = pattern
    longest = max(longest, 2)  # At 1 it takes each sequence to have exactly one query.
    options: dict[str, object] = {"scale": scale}
    if left is not None or right:
        options.update(window_size_left=left, window_size_right=right)
        longest_key = max(longest, longest_key)  # Its stand-in for a side without a limit.
    return (bounds, key_bounds, longest, longest_key, dropout, right == 0), options


def has_efficient(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `efficient` serves such heads, and the user allows it."""
    if dtype is not torch.float32 and dtype not in _HALVES:
        return False
    oldest = (8, 0) if dtype is torch.bfloat16 else (5, 0)
    return _capability(device) >= oldest and torch.backends.cuda.mem_efficient_sdp_enabled()


def efficient(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, differentiated: bool) -> Tensor:
    """Memory-efficient attention, causal or not, for keys with the queries' heads and bounds.

    It takes no window, which its backward would not be told of, and no dropout.
    """
    bounds, longest, is_causal = pattern.bounds, pattern.longest, int(pattern.right == 0)
    out: Tensor = _efficient(
        q[None], k[None], v[None], None, bounds, bounds, longest, longest, 0.0, is_causal,
        differentiated, scale=pattern.scale,
    )[0]  # fmt: skip
    return out.squeeze(0)
