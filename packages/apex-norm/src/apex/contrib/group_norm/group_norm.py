"""GroupNorm with an optional SiLU, fused for channels-last tensors."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from apex._norm.group_norm import reference
from apex._norm.group_norm.adapters import group_norm_nhwc_bprop, group_norm_nhwc_fprop
from apex._norm.group_norm.op import group_norm, wants_silu
from apex._norm.modules import add_parameters

__all__ = [
    "GroupNorm",
    "cuda_group_norm_nhwc_one_pass",
    "cuda_group_norm_nhwc_two_pass",
    "cuda_group_norm_v2_nhwc",
    "get_cc_and_sm_count",
    "group_norm_nhwc_bprop",
    "group_norm_nhwc_fprop",
    "torch_group_norm",
]


def get_cc_and_sm_count(device_index: int) -> tuple[tuple[int, int], int]:
    """The compute capability of a GPU, as a pair, and how many multiprocessors it has."""
    properties = torch.cuda.get_device_properties(device_index)
    return (properties.major, properties.minor), properties.multi_processor_count


def torch_group_norm(
    x: Tensor, g: int, w: Tensor | None, b: Tensor | None, eps: float, act: str | None = ""
) -> Tensor:
    """The same result by PyTorch's own operators."""
    return reference.unfused(group_norm.checked((g, eps, wants_silu(act)), (x, w, b)), x, w, b)


def cuda_group_norm_nhwc_one_pass(
    x: Tensor, G: int, weight: Tensor, bias: Tensor, eps: float, act: str | None = None
) -> Tensor:
    """GroupNorm of a channels-last `x`. As in Apex, a bad argument raises `AssertionError`."""
    try:
        options = group_norm.checked((G, eps, wants_silu(act)), (x, weight, bias))
    except (RuntimeError, ValueError) as error:
        raise AssertionError(str(error)) from None
    if not reference.is_channels_last(x):
        raise AssertionError(f"x must be channels-last, got strides {x.stride()}")
    return group_norm(options, x, weight, bias)


# The number of launches follows from the shape, whichever name is called.
cuda_group_norm_nhwc_two_pass = cuda_group_norm_v2_nhwc = cuda_group_norm_nhwc_one_pass


class GroupNorm(nn.Module):
    """z = (x - mean) / sqrt(variance + eps) * weight + bias, over groups of channels.

    x is [samples, channels, ...]. The output is z, or z * sigmoid(z) if `act` is "silu" or
    "swish", in the dtype of x, also under autocast. Channels-last input runs the fused kernels and
    stays channels-last; any other layout runs `torch.nn.functional.group_norm`.
    """

    # What Apex accelerates. The kernels here take other sizes as well.
    SUPPORTED_CHANNELS = frozenset(
        (128, 256, 320, 384, 448, 512, 640, 768, 896, 960, 1024, 1280, 1344, 1536, 1792, 1920,
         2048, 2240, 2560, 2688, 3072, 3136, 3584, 4096)
    )  # fmt: skip
    SUPPORTED_GROUPS = frozenset((16, 32))
    SUPPORTED_DTYPES = frozenset(
        (x, weight)
        for x in (torch.float32, torch.float16, torch.bfloat16)
        for weight in (torch.float32, torch.float16, torch.bfloat16)
    )
    # The least multiprocessors, by compute capability, on which Apex takes its second kernels.
    GN_V2_SUPPORTED_LOWER_BOUND_SM_COUNT: ClassVar[dict[tuple[int, int], int]] = {(10, 0): 148}

    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"num_channels must be divisible by num_groups, got {num_channels} and {num_groups}"
            )
        wants_silu(act)
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = affine
        self.act = act.lower() if act else act
        add_parameters(self, num_channels, device, dtype, weight=affine, bias=affine)
        self.reset_parameters()

    @property
    def sm(self) -> int:
        """10 * major + minor of the compute capability of the module's GPU, or 0 without one."""
        if not torch.cuda.is_available():
            return 0
        on_gpu = self.weight is not None and self.weight.is_cuda
        major, minor = torch.cuda.get_device_capability(self.weight.device if on_gpu else None)  # type: ignore[union-attr]
        return 10 * major + minor

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        groups, weight, bias = self.num_groups, self.weight, self.bias
        if not reference.is_channels_last(input):
            return torch_group_norm(input, groups, weight, bias, self.eps, self.act)
        return group_norm((groups, self.eps, wants_silu(self.act)), input, weight, bias)

    def extra_repr(self) -> str:
        text = f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
        return text + (f", act={self.act}" if self.act else "")
