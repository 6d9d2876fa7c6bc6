"""Focal loss and the vision adapters in fp16, forward plus backward, beside their peers."""

from __future__ import annotations

import importlib.util

import torch
from torch import Tensor

from apex.contrib.focal_loss.focal_loss import focal_loss
from benchmarks.harness import OURS, Bench
from benchmarks.suites.transducer import steps

ANCHORS = 120087


def run(bench: Bench) -> None:
    for images, target in ((1, None), (8, 1.25), (32, 1.25)):
        focal(bench, images, 264, 264, target=target)
    focal(bench, 8, 91, 91)
    focal(bench, 8, 96, 90, gamma=1.5)


def focal(
    bench: Bench,
    images: int,
    cols: int,
    classes: int,
    gamma: float = 2.0,
    target: float | None = None,
) -> None:
    """One anchor in a hundred is positive. torchvision gets its one-hot targets inside the graph."""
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
