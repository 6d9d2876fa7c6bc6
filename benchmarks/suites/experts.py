"""The experts of mixture models, forward plus backward, beside transformers' own."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any, Callable

import torch
from torch import Tensor

from apex.fused_dense import fused_experts
from benchmarks.harness import OURS, Bench

TOKENS = 8192
# The number of experts, the choices for a token, and the widths of a token and of an expert.
MODELS = {"Qwen3 30B-A3B": (128, 8, 2048, 768), "Mixtral 8x7B": (8, 2, 4096, 14336)}


def run(bench: Bench) -> None:
    if importlib.util.find_spec("transformers") is None:
        print("experts: skipped, since it needs transformers")
        return
    for model, sizes in MODELS.items():
        name = f"Experts of {model}, {TOKENS} tokens"
        if bench.wants(name):
            bench.compare(name, contenders(bench, *sizes), versus="best", target=1.0, calls=5)


def contenders(
    bench: Bench, experts: int, choices: int, width: int, mid: int, device: str = "cuda"
) -> dict[str, Callable[[], Any]]:
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    config = MixtralConfig(num_local_experts=experts, hidden_size=width, intermediate_size=mid)
    config._experts_implementation = "grouped_mm"
    with torch.device(device):
        module = MixtralExperts(config).bfloat16()
        x, dy = torch.randn(2, TOKENS, width, dtype=torch.bfloat16).unbind()
        shares, indices = torch.randn(TOKENS, experts).softmax(-1).bfloat16().topk(choices)
    weights = [torch.nn.init.normal_(weight, std=0.02) for weight in module.parameters()]
    leaves = [x.requires_grad_(), shares.requires_grad_(), *weights]

    def step(function: Callable[..., Tensor]) -> Any:
        return torch.autograd.grad(function(x, indices, shares), leaves, dy)

    functions = {
        OURS: lambda *routed: fused_experts(*routed, *weights),
        "pytorch": module,
        "compile": torch.compile(module, dynamic=False),
    }
    return {
        name: functools.partial(step, function)
        for name, function in functions.items()
        if name == OURS or bench.has_peer(name)
    }
