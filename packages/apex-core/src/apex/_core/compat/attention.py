"""PyTorch's flash attention over packed sequences or in a window, as it has been since 2.8."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core.compat.names import Private

_FORWARD = Private("torch:ops.aten._flash_attention_forward", since=(2, 8))
flash_forward = _FORWARD.function()
flash_backward = Private("torch:ops.aten._flash_attention_backward", since=(2, 8)).function()


def takes_flash(x: Tensor) -> bool:
    """Whether it serves heads such as the last dimension of `x`."""
    return bool(
        _FORWARD.expected
        and x.is_cuda
        and x.dtype in (torch.float16, torch.bfloat16)
        and x.numel()
        and x.shape[-1] in range(8, 129, 8)
        and torch.version.cuda
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
    )


def takes_window(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    """Whether `attend_in_window` serves these, and the user allows flash attention."""
    if not (_FORWARD.expected and torch.version.cuda) or q.shape[-1] % 8:
        return False
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, True, grouped)
    return bool(torch.backends.cuda.can_use_flash_attention(call))


def attend_in_window(q: Tensor, k: Tensor, v: Tensor, width: int, scale: float | None) -> Tensor:
    """Causal `scaled_dot_product_attention` in which a query sees its last `width` keys."""
    length = q.shape[2]
    y: Tensor = flash_forward(
        *[x.transpose(1, 2) for x in (q, k, v)], None, None, length, length, 0.0, True, False,
        scale=scale, window_size_left=width - 1, window_size_right=0,
    )[0]  # fmt: skip
    return y.transpose(1, 2)
