"""Adam with narrow state, and Muon, on bf16 weights.

The peers `flashoptim` and `gram-newton-schulz` run if they are installed.
"""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from apex.optimizers import FusedAdam, FusedMuon
from benchmarks.harness import OURS, Bench
from benchmarks.suites.optimizers import SETS, Shape, make_params

Make = Callable[[Sequence[Tensor]], Any]

# The options, the bytes that a parameter must move, and the most that 1.3B may take of that floor.
ADAMS: list[tuple[dict[str, Any], float, float | None]] = [
    ({"state_bits": 16}, 14, 1.05),
    ({"state_bits": 8, "remainder_bits": 8}, 12.25, 1.15),
    ({"state_bits": 16, "remainder_bits": 8}, 16, None),
    ({"state_bits": 16, "stochastic_rounding": True}, 14, None),
    ({"state_bits": 8, "stochastic_rounding": True}, 10.25, None),
    ({"remainder_bits": 16}, 26, None),
    ({"master_weights": True}, 28, None),
    ({}, 22, None),
]


def gpt2_matrices() -> Iterator[Shape]:
    yield from [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12


def llama_matrices() -> Iterator[Shape]:
    attention = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
    yield from [*attention, (8192, 2048), (8192, 2048), (2048, 8192)] * 16


def trainable(shapes: Sequence[Shape]) -> list[Tensor]:
    """FlashOptim skips a parameter that does not require a gradient, even if it has one."""
    return [param.requires_grad_() for param in make_params(shapes, torch.bfloat16, "cuda")]


def installed(module: str, name: str, **options: Any) -> Make | None:
    if importlib.util.find_spec(module) is None:
        return None
    return lambda params: getattr(importlib.import_module(module), name)(params, **options)


def adam_peers(bench: Bench, options: dict[str, Any]) -> dict[str, Make | None]:
    if options == ADAMS[0][0] and bench.has_peer("pytorch"):
        return {"pytorch": lambda params: torch.optim.AdamW(params, fused=True)}
    return {"flashoptim": installed("flashoptim", "FlashAdamW")} if options == ADAMS[1][0] else {}


def held(optimizer: Any, params: Sequence[Tensor]) -> float:
    """Bytes a parameter between steps, the weight included."""
    tensors = [*params, *[t for state in optimizer.state.values() for t in state.values()]]
    return sum(t.numel() * t.element_size() for t in tensors) / sum(map(Tensor.numel, params))


def run_adam(bench: Bench, model: str) -> None:
    params: list[Tensor] = []
    for options, traffic, target in ADAMS:
        label = ", ".join(f"{key.partition('_')[0]}={value}" for key, value in options.items())
        name = f"Adam({label}), {model}"
        if not bench.wants(name) or (model == "GPT-2" and target is None):
            continue
        shapes = [(64, 64), (8,)] if bench.warm_up_only else list(SETS[model]())
        params = params or trainable(shapes)
        ours = FusedAdam(params, weight_decay=0.01, **options)
        peers = {peer: make(params) for peer, make in adam_peers(bench, options).items() if make}
        beside_peer = model == "GPT-2" and "flashoptim" in peers
        bench.compare(
            name,
            {peer: optimizer.step for peer, optimizer in {OURS: ours, **peers}.items()},
            measure="wall",
            floor_bytes=traffic * sum(map(Tensor.numel, params)),
            versus="flashoptim" if beside_peer else "floor",
            target=0.2 if beside_peer else target if model == "1.3B" else None,
            calls=10 if model == "1.3B" else 20,
            rounds=3,
        )
        if model == "1.3B":
            bench.record(name, "bits held", {OURS: 8 * held(ours, params)})
        del ours, peers


def run_muon(bench: Bench, model: str, shapes: Sequence[Shape]) -> None:
    if not bench.wants(f"Muon, {model}"):
        return
    torch.compiler.reset()  # A peer compiles for each shape, of which PyTorch allows only a few.
    params = trainable(shapes)
    makers: dict[str, Make | None] = {
        OURS: FusedMuon,
        "ours, 16 bits": lambda params: FusedMuon(params, state_bits=16),
        "pytorch": getattr(torch.optim, "Muon", None) if bench.has_peer("pytorch") else None,
        "gram": installed("gram_newton_schulz", "Muon", ns_use_kernels=False),
    }
    calls = {name: make(params).step for name, make in makers.items() if make}
    options: Any = {"versus": "gram", "target": 0.869, "calls": 3 if model == "Llama" else 10}
    bench.compare(f"Muon, {model}", calls, measure="wall", rounds=3, **options)


def run(bench: Bench) -> None:
    run_muon(bench, "GPT-2", list(gpt2_matrices()))
    run_muon(bench, "Llama", list(llama_matrices()))
    for model in ("GPT-2", "1.3B"):
        run_adam(bench, model)
