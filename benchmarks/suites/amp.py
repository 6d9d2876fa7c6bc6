"""A ResNet-50 step in the `amp.scale_loss` loop, beside `torch.autocast` with `GradScaler`."""

from __future__ import annotations

import copy
import importlib.util

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex import amp
from benchmarks.harness import OURS, Bench
from benchmarks.timing import Call

# The GPU limits the large batch, and the host the small one.
BATCHES = (256, 32)
TARGET = 1.03
# Low enough that no timed step is skipped.
LOSS_SCALE = 256.0


def run(bench: Bench) -> None:
    if importlib.util.find_spec("torchvision") is None:
        print("amp: skipped, since it needs torchvision")
        return
    from torchvision.models import resnet50

    model = resnet50().cuda().to(memory_format=torch.channels_last)
    for batch in BATCHES:
        for level in ("O1", "O2"):
            case = f"ResNet-50 step, batch {batch}, {level}"
            if bench.wants(case):
                compare(bench, case, model, batch, level)


def compare(bench: Bench, case: str, model: nn.Module, batch: int, level: str) -> None:
    images = torch.randn(batch, 3, 224, 224, device="cuda")
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,), device="cuda")
    contenders = {OURS: amp_step(copy.deepcopy(model), images, labels, level)}
    if bench.has_peer("pytorch"):
        contenders["pytorch"] = native_step(copy.deepcopy(model), images, labels)
    calls, rounds = (3, 5) if batch > 64 else (5, 11)
    bench.compare(
        case,
        contenders,
        measure="wall",
        versus="pytorch",
        target=TARGET,
        calls=calls,
        rounds=rounds,
    )
    skipped = amp.state_dict()["loss_scaler0"]["loss_scale"] < LOSS_SCALE
    amp.initialize([], enabled=False)  # O1's casts must not reach the suites that follow.
    if skipped:
        raise RuntimeError("a step overflowed, so the timing is not that of whole steps")


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, weight_decay=1e-4)


def amp_step(model: nn.Module, images: Tensor, labels: Tensor, level: str) -> Call:
    model, optimizer = amp.initialize(
        model, sgd(model), opt_level=level, max_loss_scale=LOSS_SCALE, verbosity=0
    )

    def step() -> None:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(images), labels)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()

    return step


def native_step(model: nn.Module, images: Tensor, labels: Tensor) -> Call:
    optimizer, scaler = sgd(model), torch.amp.GradScaler(init_scale=LOSS_SCALE)

    def step() -> None:
        with amp.disable_casts():  # As if amp were not in this process.
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16, cache_enabled=True):
                loss = functional.cross_entropy(model(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return step
