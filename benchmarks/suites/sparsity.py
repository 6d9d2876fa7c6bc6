"""The search for channel orders: its time, and the share of the magnitude that pruning keeps."""

from __future__ import annotations

import importlib.util
import time

import torch

from apex.contrib.sparsity import ASP
from apex.contrib.sparsity.permutation_search_kernels import (
    accelerated_search_for_good_permutation,
    sum_after_2_to_4,
)
from benchmarks import timing
from benchmarks.harness import OURS, Bench

NEEDS_GPU = False


def run(bench: Bench) -> None:
    if bench.warm_up_only:
        return
    matrices(bench, 32, 32, "cpu", count=4)
    if torch.cuda.is_available():
        accelerated_search_for_good_permutation(torch.randn(2**17, 16, device="cuda"))
        if importlib.util.find_spec("torchvision") and bench.wants("prune ResNet-50"):
            resnet(bench)
        matrices(bench, 4608, 512, "cuda")
        matrices(bench, 1024, 4096, "cuda")


def matrices(bench: Bench, rows: int, cols: int, device: str, count: int = 1) -> None:
    """Means over `count` matrices of normal weights."""
    case = f"permutation search {rows}x{cols} {device}"
    if not bench.wants(case):
        return
    weights = torch.randn(count, rows, cols, device=device)
    start = time.perf_counter()
    orders = [accelerated_search_for_good_permutation(weight) for weight in weights]
    bench.record(case, "ms", {OURS: (time.perf_counter() - start) / count * 1e3})
    permuted = torch.stack([weight[:, order] for weight, order in zip(weights, orders)])
    total = weights.abs().sum().item()
    kept = {OURS: sum_after_2_to_4(permuted), "unpermuted": sum_after_2_to_4(weights)}
    bench.record(case, "kept/1000", {name: 1e3 * part / total for name, part in kept.items()})


def resnet(bench: Bench) -> None:
    """Tracing, searching and masking, on freshly initialised weights."""
    model = importlib.import_module("torchvision.models").resnet50().cuda()
    ASP.init_model_for_pruning(model, verbosity=0, allow_permutation=True)
    weights = [p for p in model.parameters() if p.dim() > 1 and p.shape[1] % 16 == 0]
    total = sum(p.abs().sum().item() for p in weights)
    plain = sum(sum_after_2_to_4(p.movedim(1, -1)) for p in weights)
    start = time.perf_counter()
    ASP.compute_sparse_masks()
    timing.synchronize()
    bench.record("prune ResNet-50", "s", {OURS: time.perf_counter() - start})
    kept = sum(p.abs().sum().item() for p in weights)
    shares = {OURS: 1e3 * kept / total, "unpermuted": 1e3 * plain / total}
    bench.record("prune ResNet-50", "kept/1000", shares)
    ASP.reset()
