"""LayerNorm, RMSNorm and GroupNorm: kernel time beside peers and the floor, and host time."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from apex.contrib.group_norm import GroupNorm
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from benchmarks import timing
from benchmarks.harness import OURS, Bench

BF16, F32 = torch.bfloat16, torch.float32


class Case(NamedTuple):
    rows: int
    cols: int
    forward_target: float = 1.3
    backward_target: float = 1.3
    dtype: torch.dtype = BF16
    residual: torch.dtype | None = None
    autocast: bool = False  # With fp32 weights.


# These run against every peer.
MAIN = [
    Case(524288, 128, 1.10, 1.15),
    Case(32768, 768, 1.10, 1.15),
    Case(16384, 4096, 1.06, 1.12),
    Case(8192, 8192, 1.06, 1.12),
    Case(4096, 16384, 1.06, 1.12),
    Case(2048, 65536, 1.15, 1.35),
]
# These show that there is no cliff.
BETWEEN = [
    *(Case(2**26 // cols, cols) for cols in (1000, 1152, 3584, 4097, 5120)),
    Case(32768, 768, dtype=F32),
    Case(8192, 4096, dtype=F32),
    Case(16384, 4096, residual=BF16),
    Case(8192, 4096, residual=F32),
    Case(16384, 768, dtype=F32, autocast=True),
    Case(16384, 768, residual=F32, autocast=True),
]
# Samples, channels and side in Stable Diffusion: its U-Net at batch 2 and 16, then its decoder.
DIFFUSION = [
    (2, 320, 64),
    (2, 640, 32),
    (2, 1920, 32),
    (2, 1280, 16),
    (2, 1280, 8),
    (16, 320, 64),
    (16, 640, 32),
    (16, 1280, 16),
    (1, 512, 128),
    (1, 128, 512),
]


def run(bench: Bench) -> None:
    host_time(bench)  # First, since every launch costs more once the profiler has run.
    for case in MAIN + BETWEEN:
        for kind in ("LayerNorm", "RMSNorm"):
            row_norm(bench, kind, case)
    for shape in DIFFUSION:
        group_norm(bench, shape)


def short(dtype: torch.dtype) -> str:
    return {BF16: "bf16", F32: "fp32", torch.float16: "fp16"}[dtype]


def compiled(module: nn.Module) -> Callable[..., Any]:
    torch.compiler.reset()
    # A donated buffer would forbid running one graph's backward again and again.
    torch._functorch.config.donated_buffer = False
    return torch.compile(module, dynamic=False)


def time_both_ways(
    bench: Bench,
    name: str,
    modules: Mapping[str, Any],
    make_inputs: Callable[[], list[Tensor]],
    targets: tuple[float | None, float | None],
) -> dict[str, float]:
    """Time forward and backward apart, and return each contender's sum."""
    sample = make_inputs()
    outputs = as_tuple(modules[OURS](*sample))
    input_bytes, output_bytes = (sum(t.nbytes for t in group) for group in (sample, outputs))
    inputs = timing.rotating(make_inputs, input_bytes)
    # Backward reads every gradient and what was normalized, and writes each distinct dtype once.
    saved = outputs[1] if len(outputs) > 1 else sample[0]
    backward_bytes = output_bytes + saved.nbytes + sum({t.dtype: t.nbytes for t in sample}.values())

    def forward(module: Any) -> timing.Call:
        return lambda: module(*next(inputs))

    def backward(module: Any) -> timing.Call:
        def record() -> timing.Call:
            leaves = next(inputs)
            results = as_tuple(module(*leaves))
            grads = [torch.randn_like(result) for result in results]
            wanted = [*leaves, *module.parameters()]
            return functools.partial(torch.autograd.grad, results, wanted, grads, retain_graph=True)

        graphs = timing.rotating(record, input_bytes)
        return lambda: next(graphs)()

    totals = dict.fromkeys(modules, 0.0)
    for direction, floor, target in zip(
        (forward, backward), (input_bytes + output_bytes, backward_bytes), targets
    ):
        calls = {peer: direction(module) for peer, module in modules.items()}
        times = bench.compare(
            f"{name} {direction.__name__}", calls, floor_bytes=floor, target=target
        )
        totals = {peer: total + times[peer] for peer, total in totals.items() if times}
    return totals


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def record_total(
    bench: Bench, name: str, totals: Mapping[str, float], versus: str, target: float
) -> None:
    peers = [time for peer, time in totals.items() if peer != OURS and versus in (peer, "best")]
    if peers:
        ratio = totals[OURS] / min(peers)
        bench.record(f"{name} both", "kernel us", totals, ratio=ratio, versus=versus, target=target)


class Autocast(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> Any:
        with torch.autocast("cuda", BF16):
            return self.module(*inputs)


def row_norm(bench: Bench, kind: str, case: Case) -> None:
    name = f"{kind} {case.rows}x{case.cols} {short(case.dtype)}"
    name += f"+{short(case.residual)}" if case.residual else ""
    name += " amp" if case.autocast else ""
    if not bench.wants(name):
        return
    ours = FusedLayerNorm if kind == "LayerNorm" else FusedRMSNorm
    modules: dict[str, Any] = {OURS: ours(case.cols)}
    if case in MAIN:
        if bench.has_peer("pytorch"):
            modules["pytorch"] = getattr(nn, kind)(case.cols, eps=1e-5)
        if bench.has_peer("compile"):
            modules["compile"] = compiled(getattr(nn, kind)(case.cols, eps=1e-5))
        if bench.has_peer("liger"):
            from liger_kernel.transformers import LigerLayerNorm, LigerRMSNorm

            layer = functools.partial(LigerLayerNorm, bias=True)
            modules["liger"] = (layer if kind == "LayerNorm" else LigerRMSNorm)(case.cols, eps=1e-5)
    if case.autocast:
        modules[OURS] = Autocast(modules[OURS])
    for module in modules.values():
        module.to("cuda", F32 if case.autocast else case.dtype)

    def make_inputs() -> list[Tensor]:
        draw = functools.partial(torch.randn, case.rows, case.cols, requires_grad=True)
        return [draw(device="cuda", dtype=t) for t in (case.dtype, case.residual) if t is not None]

    backward_target = 1.10 if (kind, case) == ("LayerNorm", MAIN[1]) else case.backward_target
    totals = time_both_ways(
        bench, name, modules, make_inputs, (case.forward_target, backward_target)
    )
    record_total(bench, name, totals, "best", 1.0)


def group_norm(bench: Bench, shape: tuple[int, int, int]) -> None:
    samples, channels, side = shape
    name = f"GroupNorm+SiLU {samples}x{channels}x{side}x{side} bf16"
    if not bench.wants(name):
        return
    modules: dict[str, Any] = {OURS: GroupNorm(32, channels, act="silu")}
    for peer in filter(bench.has_peer, ("pytorch", "compile")):
        plain = nn.Sequential(nn.GroupNorm(32, channels), nn.SiLU())
        modules[peer] = compiled(plain) if peer == "compile" else plain
    for module in modules.values():
        module.to("cuda", BF16)

    def make_inputs() -> list[Tensor]:
        x = torch.randn(samples, side, side, channels, device="cuda", dtype=BF16)
        return [x.permute(0, 3, 1, 2).requires_grad_()]

    totals = time_both_ways(bench, name, modules, make_inputs, (None, None))
    record_total(bench, name, totals, "pytorch", 0.5)
    record_total(bench, name, totals, "compile", 1.0)


def host_time(bench: Bench, layers: int = 20) -> None:
    """Wall time of a chain of norms so small that the GPU waits for the host."""
    if not bench.wants("LayerNorm host"):
        return
    x = torch.randn(8, 1024, device="cuda", dtype=BF16, requires_grad=True)
    dy = torch.randn_like(x)
    chains = {
        name: nn.Sequential(*(kind(1024) for _ in range(layers))).to("cuda", BF16)
        for name, kind in ((OURS, FusedLayerNorm), ("pytorch", nn.LayerNorm))
    }

    @torch.no_grad()
    def inference(chain: nn.Module) -> None:
        chain(x)

    def training(chain: nn.Module) -> None:
        chain(x).backward(dy)

    for step, target in ((inference, 1.1), (training, 1.4)):
        bench.compare(
            f"LayerNorm host, {layers} of 8x1024, {step.__name__}",
            {name: functools.partial(step, chain) for name, chain in chains.items()},
            measure="wall",
            versus="pytorch",
            target=target,
            rounds=9,
        )
