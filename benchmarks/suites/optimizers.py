"""Optimizer steps and multi-tensor operations, on the parameter shapes of real models."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

import amp_C
from apex import optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from benchmarks.harness import OURS, Bench
from benchmarks.timing import Call

NEEDS_GPU = False
Shape = Sequence[int]
Params = Sequence[Tensor]


def gpt2() -> Iterator[Shape]:
    yield from [(50257, 768), (1024, 768)]
    for _ in range(12):
        for rows, cols in [(2304, 768), (768, 768), (3072, 768), (768, 3072)]:
            yield from [(rows, cols), (rows,)]
        yield from [(768,)] * 4


def gpt_1300m() -> Iterator[Shape]:
    yield from [(50257, 2048), (2048,)]
    for _ in range(24):
        yield from [(6144, 2048), (2048, 2048), (8192, 2048), (2048, 8192), (2048,), (2048,)]


def resnet50() -> Iterator[Shape]:
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [
                (width, channels, 1, 1),
                (width, width, 3, 3),
                (4 * width, width, 1, 1),
            ]
            channels = 4 * width
    for shape in convolutions:
        yield from [shape, shape[:1], shape[:1]]
    yield from [(1000, 2048), (1000,)]


def lora() -> Iterator[Shape]:
    yield from [(16, 4096)] * 896


SETS = {"GPT-2": gpt2, "1.3B": gpt_1300m, "ResNet-50": resnet50, "LoRA": lora}


class Case(NamedTuple):
    """`ours` and `pytorch` make a call from the parameters, which must move `traffic` bytes each.

    `targets` has the most that ours may take, as a multiple of the floor, by set and measure.
    """

    name: str
    traffic: int
    ours: Callable[[Params], Call]
    pytorch: Callable[[Params], Call] | None
    targets: dict[str, float | None]
    dtype: torch.dtype = torch.float32


def step(kind: Any, **options: Any) -> Callable[[Params], Call]:
    return lambda params: kind(params, lr=1e-4, weight_decay=0.01, **options).step


def clip(function: Any) -> Callable[[Params], Call]:
    """The limit falls with every call, so that each has to rewrite the gradients."""

    def make(params: Params) -> Call:
        return lambda: function(params, next(_limits))

    return make


def torch_clipped_adamw(params: Params) -> Call:
    adamw = TORCH_ADAMW(params)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), adamw())


def multi_tensor(function: Any, lists: int, argument: Any) -> Callable[[Params], Call]:
    def make(params: Params) -> Call:
        flag = torch.zeros(1, dtype=torch.int32, device=params[0].device)
        tensors = [[p.grad for p in params], list(params)][:lists]
        return functools.partial(function, 65536, flag, tensors, argument)

    return make


def foreach(function: Any, *arguments: Any) -> Callable[[Params], Call]:
    return lambda params: functools.partial(function, [p.grad for p in params], *arguments)


_limits = (0.99**call for call in range(10**9))
ADAM, TORCH_ADAMW = step(optimizers.FusedAdam), step(torch.optim.AdamW, fused=True)
SGD = step(optimizers.FusedSGD, momentum=0.9)
TORCH_SGD = step(torch.optim.SGD, momentum=0.9, fused=True)
KERNEL: dict[str, float | None] = {"1.3B kernel": 1.08}
BF16 = torch.bfloat16


def large(target: float) -> dict[str, float | None]:
    return {"GPT-2 kernel": None, "GPT-2 wall": target, "1.3B wall": target}


# fmt: off
CASES = [
    Case("Adam", 28, ADAM, TORCH_ADAMW,
         {**large(1.05), "GPT-2 kernel": 1.03, "ResNet-50 wall": 1.3, "LoRA wall": None}),
    Case("SGD", 20, SGD, TORCH_SGD, large(1.05)),
    Case("clip + Adam", 32, step(optimizers.FusedAdam, max_grad_norm=1.0), torch_clipped_adamw,
         large(1.08)),
    Case("LAMB", 44, step(optimizers.FusedLAMB), None, large(1.08)),
    Case("MixedPrecisionLamb", 44, step(optimizers.FusedMixedPrecisionLamb), None, KERNEL),
    Case("NovoGrad", 24, step(optimizers.FusedNovoGrad), None, KERNEL),
    Case("Adagrad", 20, step(optimizers.FusedAdagrad), step(torch.optim.Adagrad), KERNEL),
    Case("Lion", 20, step(optimizers.FusedLion), None, KERNEL),
    Case("l2norm", 4, multi_tensor(amp_C.multi_tensor_l2norm, 1, True),
         foreach(torch._foreach_norm), KERNEL),
    Case("scale", 8, multi_tensor(amp_C.multi_tensor_scale, 2, 0.5),
         foreach(torch._foreach_mul_, 1.01), KERNEL),
    Case("clip_grad_norm_", 12, clip(clip_grad_norm_), clip(torch.nn.utils.clip_grad_norm_),
         KERNEL),
    # PyTorch's Adam would keep bf16 moments, which is another job.
    Case("bf16 Adam", 22, ADAM, None, KERNEL, BF16),
    Case("bf16 Adam, masters", 28, step(optimizers.FusedAdam, master_weights=True), None, KERNEL,
         BF16),
    Case("bf16 Adam, stochastic", 22, step(optimizers.FusedAdam, stochastic_rounding=True), None,
         KERNEL, BF16),
    Case("bf16 SGD", 14, SGD, None, KERNEL, BF16),
    Case("bf16 LAMB", 34, step(optimizers.FusedLAMB), None, KERNEL, BF16),
    Case("bf16 l2norm", 2, multi_tensor(amp_C.multi_tensor_l2norm, 1, True),
         foreach(torch._foreach_norm), KERNEL, BF16),
    Case("bf16 scale", 4, multi_tensor(amp_C.multi_tensor_scale, 2, 0.5),
         foreach(torch._foreach_mul_, 1.01), KERNEL, BF16),
]
# fmt: on


def make_params(shapes: Sequence[Shape], dtype: torch.dtype, device: str) -> list[Tensor]:
    params = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def contenders(bench: Bench, case: Case, params: Params) -> dict[str, Call]:
    calls = {OURS: case.ours(params)}
    if case.pytorch is not None and bench.has_peer("pytorch"):
        calls["pytorch"] = case.pytorch(params)
    return calls


def run(bench: Bench) -> None:
    for case in CASES if torch.cuda.is_available() else ():
        for row, target in case.targets.items():
            model, measure = row.split()
            name = f"{case.name}, {model}"
            if bench.wants(name):
                shapes = [(8,)] if bench.warm_up_only else list(SETS[model]())
                params = make_params(shapes, case.dtype, "cuda")
                bench.compare(
                    name,
                    contenders(bench, case, params),
                    measure=measure,
                    floor_bytes=case.traffic * sum(map(Tensor.numel, params)),
                    versus="pytorch" if model == "LoRA" else "floor",
                    target=0.4 if model == "LoRA" else target,
                    calls=5 if model == "1.3B" else 20,
                    rounds=3 if row == "1.3B wall" else None,
                )
                del params
    for case in CASES[:2]:
        name = f"{case.name}, ResNet-50, CPU"
        if bench.wants(name) and not bench.warm_up_only:
            calls = contenders(bench, case, make_params(list(resnet50()), torch.float32, "cpu"))
            bench.compare(name, calls, measure="wall", versus="pytorch", target=1.1, calls=3)
