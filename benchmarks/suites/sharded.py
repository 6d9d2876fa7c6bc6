"""A step of the sharded and the legacy optimizers, on one rank."""

from __future__ import annotations

from typing import Any, Callable

import torch

from apex import optimizers
from apex.contrib import optimizers as legacy
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from benchmarks.harness import OURS, Bench
from benchmarks.suites.optimizers import BF16, SETS, TORCH_ADAMW, Params, make_params
from benchmarks.timing import Call

RULE = {"lr": 1e-4, "weight_decay": 0.01}


def adam(intake: bool = False, **options: Any) -> Callable[[Params], Call]:
    """Backward moves gradients into their buckets. With `intake`, the step is charged for that."""

    def make(params: Params) -> Call:
        grads = [param.grad for param in params]
        optimizer = DistributedFusedAdam(params, **RULE, **options)

        def step() -> None:
            for param, grad in zip(params, grads):
                param.grad = grad
            optimizer.step()

        step()
        return step if intake else optimizer.step

    return make


def lamb(params: Params) -> Call:
    return DistributedFusedLAMB(params, max_grad_norm=1.0, **RULE).step


def bert(params: Params) -> Call:
    inner = optimizers.FusedAdam(params, bias_correction=False, max_grad_norm=1.0, **RULE)
    return legacy.FP16_Optimizer(inner).step


LEAN = {"store_params": False, "store_param_remainders": True, "param_sync_dtype": BF16}

# The name, the parameters' dtype, the bytes that each must move, the step, and the target.
CASES = [
    ("DistributedFusedAdam", torch.float32, 28, adam(), 1.15),
    ("DistributedFusedAdam with intake", torch.float32, 36, adam(intake=True), None),
    ("bf16 DistributedFusedAdam", BF16, 30, adam(), 1.15),
    ("bf16 DistributedFusedAdam, remainders", BF16, 28, adam(**LEAN), 1.15),
    ("fp16 DistributedFusedLAMB", torch.float16, 46, lamb, None),
    ("fp16 FP16_Optimizer", torch.float16, 30, bert, None),
]


def checked(make: Callable[[Params], Call], params: Params) -> Call:
    """The sharded classes pass over frozen parameters, so make sure that a step does its work."""
    before = params[-1].zero_().clone()
    step = make([param.requires_grad_() for param in params])
    step()
    assert not torch.equal(params[-1], before)
    return step


def run(bench: Bench) -> None:
    for name, dtype, traffic, make, target in CASES:
        if bench.wants(f"{name}, 1.3B"):
            shapes = [(8,)] if bench.warm_up_only else list(SETS["1.3B"]())
            calls = {OURS: checked(make, make_params(shapes, dtype, "cuda"))}
            if traffic == 28 and dtype is torch.float32 and bench.has_peer("pytorch"):
                calls["pytorch"] = TORCH_ADAMW(make_params(shapes, dtype, "cuda"))
            floor = traffic * sum(torch.Size(shape).numel() for shape in shapes)
            options = {"measure": "wall", "target": target, "calls": 5, "rounds": 3}
            bench.compare(f"{name}, 1.3B", calls, floor_bytes=floor, **options)
            del calls
