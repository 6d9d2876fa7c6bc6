"""Focal loss and the vision adapters in fp16, forward plus backward, beside their peers."""

from __future__ import annotations

import importlib.util
from typing import Callable, Sequence, Tuple

import torch
from torch import Tensor

from apex.contrib.bottleneck import Bottleneck
from apex.contrib.conv_bias_relu import ConvBiasReLU
from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.groupbn import BatchNorm2d_NHWC
from apex.contrib.index_mul_2d import index_mul_2d
from benchmarks.harness import OURS, Bench
from benchmarks.suites.transducer import steps

ANCHORS = 120087
# Our call, the same in PyTorch, and the tensors that get gradients.
Pair = Tuple[Callable[[], Tensor], Callable[[], Tensor], Sequence[Tensor]]


def run(bench: Bench) -> None:
    for images, target in ((1, None), (8, 1.25), (32, 1.25)):
        focal(bench, images, 264, 264, target=target)
    focal(bench, 8, 91, 91)
    focal(bench, 8, 96, 90, gamma=1.5)
    if bench.has_peer("pytorch"):
        for adapter in (convolution, batch_norm, block, indexed_product):
            if bench.wants(f"adapter {adapter.__name__}"):
                ours, plain, leaves = adapter()
                calls = steps({OURS: ours, "pytorch": plain}, leaves, torch.randn_like(plain()))
                bench.compare(f"adapter {adapter.__name__}", calls, versus="pytorch", target=1.05)


def focal(
    bench: Bench,
    images: int,
    cols: int,
    classes: int,
    gamma: float = 2.0,
    target: float | None = None,
) -> None:
    """One anchor in a hundred is positive. torchvision's one-hot targets are compiled in."""
    case = f"focal loss {images}x{ANCHORS}x{cols}"
    if not bench.wants(case):
        return
    x = torch.randn(images, ANCHORS, cols, device="cuda", dtype=torch.float16).sub_(4)
    labels = torch.randint(100 * classes, (images, ANCHORS), device="cuda")
    labels[labels >= classes] = -1
    positives = (labels >= 0).sum().float()
    functions = {OURS: lambda: focal_loss(x, labels, positives, classes, 0.25, gamma)}
    if bench.has_peer("compile") and importlib.util.find_spec("torchvision"):
        sigmoid_focal_loss = importlib.import_module("torchvision.ops").sigmoid_focal_loss

        def plain(x: Tensor) -> Tensor:
            targets = (labels[..., None] == torch.arange(classes, device=x.device)).float()
            total: Tensor = sigmoid_focal_loss(
                x[..., :classes].float(), targets, 0.25, gamma, "sum"
            )
            return total / positives

        torch.compiler.reset()
        compiled = torch.compile(plain, dynamic=False)
        functions["compile"] = lambda: compiled(x)
    calls = steps(functions, [x.requires_grad_()], torch.ones_like(positives))
    bench.compare(
        case, calls, floor_bytes=6 * x.numel() + 16 * labels.numel(), target=target, calls=5
    )


def leaf(*shape: int) -> Tensor:
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return (
        torch.randn(shape, device="cuda").to(torch.float16, memory_format=layout).requires_grad_()
    )


def convolution() -> Pair:
    x, weight, bias = leaves = leaf(32, 256, 100, 100), leaf(256, 256, 3, 3), leaf(256)
    return (
        lambda: ConvBiasReLU(x, weight, bias, 1, 1),
        lambda: torch.conv2d(x, weight, bias, padding=1).relu_(),
        leaves,
    )


def batch_norm() -> Pair:
    x, ours, plain = leaf(128, 256, 38, 38), BatchNorm2d_NHWC(256, True), torch.nn.BatchNorm2d(256)
    plain.weight, plain.bias = ours.cuda().weight, ours.bias
    plain.cuda()
    return (
        lambda: ours(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
        lambda: plain(x).relu_(),
        [x, *ours.parameters()],
    )


def block() -> Pair:
    """Without `use_cudnn`, the block is PyTorch's convolutions, products, sums and ReLUs."""
    x, module = leaf(8, 512, 100, 168), Bottleneck(512, 128, 512)
    module.to("cuda", torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def call(use_cudnn: bool) -> Tensor:
        module.use_cudnn = use_cudnn
        return module.forward(x)

    return lambda: call(True), lambda: call(False), [x, *module.parameters()]


def indexed_product() -> Pair:
    a, b, index = leaf(2**15, 128), leaf(2**20, 128), torch.randint(2**15, (2**20,), device="cuda")
    return lambda: index_mul_2d(a, b, index), lambda: a[index] * b, [a, b]
