"""The gated delta rule, forward plus backward in bf16, beside fla's if that is installed."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import Any, Callable

import torch
from torch import Tensor

from apex.linear_attention import gated_delta_rule
from benchmarks.harness import OURS, Bench

WIDTH = 128
RAGGED = (0, 37, 900, 1013, 3500, 3600, 3777, 5000, 5111, 6900, 7400, 8192)
# The batch, the tokens, the key heads, the heads, and the bounds.
CASES = {
    "1 x 8192, 16 and 32 heads": (1, 8192, 16, 32, None),
    "4 x 2048, 16 and 32 heads": (4, 2048, 16, 32, None),
    "11 packed in 8192, 16 and 32 heads": (1, 8192, 16, 32, RAGGED),
    "1 x 32768, 16 and 32 heads": (1, 32768, 16, 32, None),
    "1 x 4096, 16 and 16 heads": (1, 4096, 16, 16, None),
}


def run(bench: Bench) -> None:
    for case, sizes in CASES.items():
        name = f"Gated delta rule, {case}"
        if bench.wants(name):
            bench.compare(name, contenders(*sizes), measure="wall", versus="fla", target=1 / 1.5)


def contenders(
    batch: int, tokens: int, key_heads: int, heads: int, edges: Any, device: str = "cuda"
) -> dict[str, Callable[[], Any]]:
    q, k, v, d_o = [
        torch.randn(batch, tokens, count, WIDTH, device=device, dtype=torch.bfloat16)
        for count in (key_heads, key_heads, heads, heads)
    ]
    g, beta = torch.rand(2, batch, tokens, heads, device=device)
    leaves = [x.requires_grad_() for x in (q, k, v, -0.05 * g, beta.bfloat16())]
    bounds = edges and torch.tensor(edges, dtype=torch.int32, device=device)

    def step(function: Callable[[], Tensor]) -> Any:
        return torch.autograd.grad(function(), leaves, d_o)

    functions = {OURS: functools.partial(gated_delta_rule, *leaves, bounds, normalize=True)}
    if importlib.util.find_spec("fla") is not None:
        peer = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": edges and bounds.long()}
        functions["fla"] = lambda: peer(q, k, v, g=leaves[3], beta=leaves[4], **options)[0]
    return {name: functools.partial(step, function) for name, function in functions.items()}
