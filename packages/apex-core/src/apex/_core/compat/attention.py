"""PyTorch's flash attention over packed sequences, in the form that it has had since 2.8."""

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
