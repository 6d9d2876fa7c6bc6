"""Apex's ResNet blocks with frozen batch norms, as Mask R-CNN trains them."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._core.tensors import compute_type
from apex._vision.convolution import convolve, scaled
from apex._vision.halos import attach_halos

__all__ = ["Bottleneck", "FrozenBatchNorm2d", "SpatialBottleneck"]


class FrozenBatchNorm2d(nn.Module):
    """`(x - running_mean) * weight / sqrt(running_var) + bias`: four buffers, and no epsilon."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, n: int) -> None:
        super().__init__()
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            self.register_buffer(name, torch.full((n,), float(value)))

    def get_scale_bias(self, nhwc: bool = False) -> tuple[Tensor, Tensor]:
        """The same function as `x * scale + bias`. Both are [1, 1, 1, n] or [1, n, 1, 1]."""
        dtype, shape = self.weight.dtype, (1, 1, 1, -1) if nhwc else (1, -1, 1, 1)
        scale = self.weight * self.running_var.to(compute_type(dtype)).rsqrt()
        bias = self.bias - self.running_mean * scale
        return scale.to(dtype).view(shape), bias.to(dtype).view(shape)

    def forward(self, x: Tensor) -> Tensor:
        scale, bias = self.get_scale_bias()
        return x * scale + bias


class Bottleneck(nn.Module):
    """`relu(bn3(conv3(relu(bn2(conv2(relu(bn1(conv1(x)))))))) + shortcut(x))`.

    `conv1` carries the stride. `use_cudnn` fuses each convolution with its norm and ReLU. With
    `explicit_nhwc`, x and the result are [N, H, W, C], and the weights are stored as [K, R, S, C].
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: Any = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
    ) -> None:
        super().__init__()
        if groups != 1 or dilation != 1 or norm_func is not None:
            raise RuntimeError(
                "only groups=1, dilation=1 and norm_func=None are supported, "
                f"got {groups}, {dilation} and {norm_func}"
            )
        self.downsample: Any = None
        if stride != 1 or in_channels != out_channels:
            projection = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, FrozenBatchNorm2d(out_channels))
        self.conv1 = nn.Conv2d(in_channels, bottleneck_channels, 1, stride, bias=False)
        self.conv2 = nn.Conv2d(bottleneck_channels, bottleneck_channels, 3, padding=1, bias=False)
        self.conv3 = nn.Conv2d(bottleneck_channels, out_channels, 1, bias=False)
        self.bn1 = FrozenBatchNorm2d(bottleneck_channels)
        self.bn2 = FrozenBatchNorm2d(bottleneck_channels)
        self.bn3 = FrozenBatchNorm2d(out_channels)
        self.stride, self.use_cudnn, self.explicit_nhwc = stride, use_cudnn, explicit_nhwc
        self.w_scale: Any = None
        self.w_bias: Any = None
        for conv, _ in self._layers():
            nn.init.kaiming_uniform_(conv.weight, a=1)
            if explicit_nhwc:
                conv.weight.data = conv.weight.data.permute(0, 2, 3, 1).contiguous()

    def _layers(self) -> list[tuple[Any, Any]]:
        layers = [(self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3)]
        return layers if self.downsample is None else [*layers, tuple(self.downsample)]

    def _scales_and_biases(self) -> list[list[Tensor]]:
        pairs = [norm.get_scale_bias(self.explicit_nhwc) for _, norm in self._layers()]
        return [list(values) for values in zip(*pairs)]

    def get_scale_bias_callable(self) -> Callable[[], None]:
        """Cache the norms in `w_scale` and `w_bias`, which the fused path reads from now on.

        The function that it returns refreshes them in place, so a CUDA graph may hold them.
        """
        self.w_scale, self.w_bias = self._scales_and_biases()

        def refresh() -> None:
            for cached, fresh in zip((self.w_scale, self.w_bias), self._scales_and_biases()):
                for old, new in zip(cached, fresh):
                    old.copy_(new)

        return refresh

    def forward(self, x: Tensor) -> Tensor:
        return self._block(x, None)

    def _block(self, x: Tensor, exchanger: Any) -> Tensor:
        x = x.permute(0, 3, 1, 2) if self.explicit_nhwc else x
        shortcut = x if self.downsample is None else self._layer(3, x)
        y = self._layer(0, x)
        if exchanger is None:
            y = self._layer(1, y)
        else:
            y = self._layer(1, attach_halos(y, exchanger, 2, 1), padding=(0, 1))
        y = self._layer(2, y, shortcut)
        return y.permute(0, 2, 3, 1) if self.explicit_nhwc else y

    def _layer(self, at: int, x: Tensor, z: Tensor | None = None, padding: Any = None) -> Tensor:
        """A convolution and its norm, plus z, and but for the shortcut's layer a ReLU."""
        (conv, norm), relu = self._layers()[at], at < 3
        if not (self.use_cudnn or self.explicit_nhwc):
            y = norm(
                conv(x) if padding is None else functional.conv2d(x, conv.weight, None, 1, padding)
            )
            y = y if z is None else y + z
            return y.relu_() if relu else y  # type: ignore[no-any-return]
        cached = self.w_scale is not None
        scale, bias = (self.w_scale[at], self.w_bias[at]) if cached else norm.get_scale_bias()
        weight = conv.weight.permute(0, 3, 1, 2) if self.explicit_nhwc else conv.weight
        weight, padding = scaled(weight, scale.view(-1)), padding or conv.padding
        return convolve(x, weight, bias.view(-1), padding, conv.stride[0], relu=relu, z=z)


class SpatialBottleneck(Bottleneck):
    """The same block, where each rank of a group holds a band of the image's rows.

    `spatial_parallel_args` is (group size, rank in the group, communicator, halo exchanger, method,
    delay), and is read at each call. The communicator, the method and the delay have no effect.
    The gradients of the weights are this rank's part, for the caller to sum.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: Any = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
        spatial_parallel_args: tuple[Any, ...] | None = None,
    ) -> None:
        channels = (in_channels, bottleneck_channels, out_channels)
        super().__init__(*channels, stride, groups, dilation, norm_func, use_cudnn, explicit_nhwc)
        self.spatial_parallel_args = spatial_parallel_args or (1, 0, None, None, 0, False)

    def forward(self, x: Tensor) -> Tensor:
        size, rank, _, exchanger = self.spatial_parallel_args[:4]
        if size > 1 and exchanger is None:
            raise ValueError(f"spatial_parallel_args has a group of {size}, but no halo exchanger")
        rows = x.shape[1 if self.explicit_nhwc else 2]
        if rank < size - 1 and rows % self.stride:
            raise ValueError(
                f"the stride {self.stride} must divide the rows of all but the last band: {rows}"
            )
        return self._block(x, exchanger if size > 1 else None)
