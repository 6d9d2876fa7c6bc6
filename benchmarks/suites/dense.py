"""Dense layers, MLP and SwiGLU: forward plus backward beside their peers and the bare products."""

from __future__ import annotations

import functools
import itertools
import os
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from apex._core import launches
from apex._dense.activations import GELU_ERF, GELU_TANH, RELU, SIGMOID, SILU
from apex._dense.steps.planned import Routine
from apex.fused_dense import (
    FourBitWeight,
    FusedDense,
    FusedDenseGeluDense,
    FusedSwiGLU,
    NestedScales,
    lora_gated_mlp,
)
from apex.mlp import MLP
from benchmarks import timing
from benchmarks.harness import OURS, Bench
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


class Case(NamedTuple):
    kind: str
    rows: int
    widths: tuple[int, ...]
    over_products: float | None = None  # Without this target, the best peer is the target.
    amp: bool = False  # fp32 parameters under bf16 autocast.


CASES = [
    Case("GELU pair", 16384, (768, 3072, 768), 1.27),
    Case("GELU pair", 16384, (1024, 4096, 1024), 1.21),
    Case("GELU pair", 16384, (768, 3072, 768), amp=True),
    Case("FusedDense", 16384, (768, 2304)),
    Case("FusedDense", 16384, (768, 2304), amp=True),
    Case("FusedDense", 16384, (768, 768), amp=True),
    Case("exact GELU pair", 16384, (768, 3072, 768)),
    Case("MLP", 16384, (480, 1024, 1024, 512, 256)),
    Case("SwiGLU", 16384, (1024, 2816, 1024)),
    Case("SwiGLU", 16384, (1024, 2816, 1024), amp=True),
    Case("GELU pair", 8192, (4096, 16384, 4096)),
    Case("SwiGLU", 8192, (4096, 14336, 4096)),
]


def run(bench: Bench) -> None:
    for case in CASES:
        block(bench, case)
    elementwise(bench)
    for shape in ((14336, 4096), (4096, 4096)):
        decoding(bench, *shape)
    for rows in (768, 2117):
        lora(bench, rows)
    accumulation(bench)
    host_time(bench)
    for width in (256, 768, 2048, 3072):
        paths(bench, width, BF16)
    paths(bench, 1024, F16)
    paths(bench, 512, F32)


class PlainSwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def ours_and_plain(kind: str, widths: tuple[int, ...]) -> tuple[nn.Module, nn.Module]:
    if kind == "SwiGLU":
        return FusedSwiGLU(*widths[:2]), PlainSwiGLU(*widths[:2])
    layers = [nn.Linear(*pair) for pair in zip(widths, widths[1:])]
    if kind == "FusedDense":
        return FusedDense(*widths[:2]), layers[0]
    if kind == "MLP":
        ours, plain = MLP(widths), nn.Sequential(*(m for one in layers for m in (one, nn.ReLU())))
        for source, target in zip(plain.parameters(), ours.parameters()):
            target.data.copy_(source)  # The values decide how much power the products draw.
        return ours, plain
    form = "none" if kind.startswith("exact") else "tanh"
    first, hidden, last = widths
    ours = FusedDenseGeluDense(first, hidden, last, approximate=form)
    return ours, nn.Sequential(layers[0], nn.GELU(form), layers[1])


def matrices(rows: int, cols: int, dtype: torch.dtype = BF16) -> Callable[[], Tensor]:
    draw = functools.partial(torch.randn, rows, cols, device="cuda", dtype=dtype)
    return timing.rotating(draw, rows * cols * dtype.itemsize).__next__


def step(module: Any, x: Callable[[], Tensor], dy: Callable[[], Tensor], amp: bool) -> timing.Call:
    parameters = list(module.parameters())

    def call() -> object:
        leaf = x().detach().requires_grad_()
        with torch.autocast("cuda", BF16, enabled=amp):
            y = module(leaf)
        return torch.autograd.grad(y, [leaf, *parameters], dy())

    return call


def bare_products(module: Any, x: Callable[[], Tensor], dy: Callable[[], Tensor]) -> timing.Call:
    """The products of two layers or of a gated MLP, three for each weight, and nothing else."""
    *inner, down = [p.detach() for p in module.parameters() if p.dim() == 2]

    def call() -> object:
        a, g = x(), dy()
        h, *_ = (a @ weight.t() for weight in inner)
        y, dh = h @ down.t(), g @ down
        return y, g.t() @ h, [(dh.t() @ a, dh @ weight) for weight in inner]

    return call


def block(bench: Bench, case: Case) -> None:
    name = f"{case.kind} {case.rows}x{'-'.join(map(str, case.widths))}{' amp' * case.amp}"
    if not bench.wants(name):
        return
    with torch.device("cuda"):
        ours, plain = ours_and_plain(case.kind, case.widths)
        modules: dict[str, Any] = {OURS: ours}
        if bench.has_peer("pytorch"):
            modules["pytorch"] = plain
        if bench.has_peer("compile"):
            torch.compiler.reset()
            modules["compile"] = torch.compile(plain, dynamic=False)
        if case.kind == "SwiGLU" and bench.has_peer("liger"):
            from liger_kernel.transformers import LigerSwiGLUMLP

            sizes = dict(zip(("hidden_size", "intermediate_size"), case.widths))
            modules["liger"] = LigerSwiGLUMLP(SimpleNamespace(**sizes, hidden_act="silu"))
    for module in (plain, *modules.values()):
        module.to(F32 if case.amp else BF16)
    x, dy = matrices(case.rows, case.widths[0]), matrices(case.rows, case.widths[-1])
    calls = {peer: step(module, x, dy, case.amp) for peer, module in modules.items()}
    if case.over_products:
        calls["products"] = bare_products(plain, x, dy)
    # Long products run into the power limit, so they take many short turns.
    long = case.widths[0] >= 4096
    bench.compare(
        name,
        calls,
        versus="products" if case.over_products else "best",
        target=case.over_products or 1.0,
        calls=2 if long else 5,
        rounds=9 if long else 3,
    )


def alone(statement: Callable[..., Any], *sources: Callable[[], Tensor]) -> timing.Call:
    """Runs the steps of `statement(steps, *tensors)` on the next tensor of each source."""
    tensors = [source() for source in sources]
    launch = Routine(lambda steps, _, __, *given: statement(steps, *given), None, None, *tensors)
    return lambda: launch.run(*[source() for source in sources])


def elementwise(bench: Bench, rows: int = 16384, cols: int = 3072) -> None:
    """Our kernels alone. The backward ones sum the bias gradient too."""
    if not bench.wants("kernel"):
        return
    z, other, da = (matrices(rows, cols) for _ in range(3))

    def forward(kind: int) -> timing.Call:
        return alone(lambda steps, z: [steps.activate(z, kind)], z)

    def backward(kind: int) -> timing.Call:
        return alone(lambda steps, *both: steps.activation_backward(*both, kind, F32), da, z)

    kinds = {"GELU": GELU_TANH, "exact GELU": GELU_ERF, "ReLU": RELU, "sigmoid": SIGMOID}
    cases = [
        *((f"{name} forward", 2, forward(kind)) for name, kind in kinds.items()),
        *((f"{name} backward", 3, backward(kind)) for name, kind in kinds.items()),
        ("gate forward", 3, alone(lambda steps, *both: [steps.gate(both, SILU)], z, other)),
        (
            "gate backward",
            5,
            alone(lambda steps, dh, *both: steps.gate_backward(dh, both, SILU)[0], da, z, other),
        ),
    ]
    for name, passes, call in cases:
        floor = passes * 2 * rows * cols
        bench.compare(f"kernel {name} {rows}x{cols}", {OURS: call}, floor_bytes=floor, target=1.08)
    for width in (768, cols):
        bias_gradient(bench, rows, width)


def bias_gradient(bench: Bench, rows: int, cols: int) -> None:
    dy = matrices(rows, cols)
    calls = {
        OURS: alone(lambda steps, dy: [steps.column_sums(dy, F32)], dy),
        "pytorch": lambda: dy().sum(0),
    }
    bench.compare(f"kernel bias gradient {rows}x{cols}", calls, floor_bytes=2 * rows * cols)


def decoding(bench: Bench, rows: int, cols: int) -> None:
    """A four-bit weight with nested scales."""
    name, blocks = f"kernel four-bit decoding {rows}x{cols}", rows * cols // 64
    if not bench.wants(name):
        return

    def codes(count: int) -> Callable[[], Tensor]:
        draw = functools.partial(torch.randint, 256, (count,), device="cuda", dtype=torch.uint8)
        return timing.rotating(draw, rows * cols // 2).__next__

    def decode(steps: Any, table: Any, packed: Any, scales: Any, *nested: Any) -> list[Any]:
        inner = NestedScales(*nested)
        weight = FourBitWeight(packed, (rows, cols), table, scales, 64, BF16, inner)
        return [steps.decode(weight, BF16)]

    table, *nested = (
        itertools.repeat(torch.rand(size, device="cuda")).__next__
        for size in (16, 256, blocks // 256, ())
    )
    call = alone(decode, table, codes(32 * blocks), codes(blocks), *nested)
    bench.compare(name, {OURS: call}, floor_bytes=(128 + 32 + 1) * blocks)


def lora(bench: Bench, rows: int, width: int = 4096, hidden: int = 14336, rank: int = 16) -> None:
    """A gated MLP with fp32 adapters on a frozen base, under autocast."""
    name = f"LoRA SwiGLU {rows}x{width}-{hidden}-{width} amp"
    if not bench.wants(name):
        return
    layers = []
    for out, fan_in in ((hidden, width), (hidden, width), (width, hidden)):
        shapes = (out, fan_in), (rank, fan_in), (out, rank)
        weight, a, b = (torch.randn(shape, device="cuda") / 64 for shape in shapes)
        layers.append((weight.to(BF16), None, a.requires_grad_(), b.requires_grad_(), 2.0))

    def plain(x: Tensor, weight: Tensor, _: None, a: Tensor, b: Tensor, scale: float) -> Tensor:
        return x @ weight.t() + x @ a.t() @ b.t() * scale

    def plain_mlp(x: Tensor) -> Tensor:
        return plain(nn.functional.silu(plain(x, *layers[0])) * plain(x, *layers[1]), *layers[2])

    functions: dict[str, Any] = {OURS: lambda x: lora_gated_mlp(x, layers), "pytorch": plain_mlp}
    for function in functions.values():
        function.parameters = lambda: [factor for layer in layers for factor in layer[2:4]]
    x, dy = matrices(rows, width), matrices(rows, width)
    calls = {peer: step(function, x, dy, True) for peer, function in functions.items()}
    bench.compare(name, calls, versus="pytorch", target=1.0, calls=4, rounds=5)


def accumulation(bench: Bench, rows: int = 8192, width: int = 4096) -> None:
    name = f"accumulation into fp32 {rows}x{width}-{width}"
    if not bench.wants(name):
        return
    x, dy = matrices(rows, width), matrices(rows, width)
    total = torch.zeros(width, width, device="cuda")
    calls = {
        OURS: lambda: wgrad_gemm_accum_fp32(x(), dy(), total),
        "pytorch": lambda: total.add_(dy().t() @ x()),
    }
    bench.compare(name, calls, versus="pytorch", target=1.0, calls=5, rounds=3)


def host_time(bench: Bench, layers: int = 10) -> None:
    """Wall time of a chain of blocks so small that the GPU waits for the host."""
    for kind, widths in (("FusedDense", (64, 64)), ("GELU pair", (64, 256, 64))):
        for amp in (False, True):
            name = f"host {layers} x {kind}{' amp' * amp}"
            if not bench.wants(name):
                continue
            x = matrices(8, 64)
            chains = zip(*(ours_and_plain(kind, widths) for _ in range(layers)))
            calls = {
                peer: step(nn.Sequential(*chain).to("cuda", F32 if amp else BF16), x, x, amp)
                for peer, chain in zip((OURS, "pytorch"), chains)
            }
            bench.compare(name, calls, measure="wall", versus="pytorch", calls=3, rounds=7)


def paths(bench: Bench, width: int, dtype: torch.dtype, rows: int = 8192) -> None:
    """The rule's choice beside both forced paths."""
    name = f"path {rows}x{width}-{4 * width}-{width} {str(dtype)[6:]}"
    if not bench.wants(name):
        return
    module = FusedDenseGeluDense(width, 4 * width, width, device="cuda", dtype=dtype)
    call = step(module, matrices(rows, width, dtype), matrices(rows, width, dtype), False)

    def forced(forward: str, backward: str) -> timing.Call:
        settings = {"APEX_DENSE_FORWARD": forward, "APEX_DENSE_BACKWARD": backward}

        @mock.patch.dict(os.environ, settings)
        def forced_call() -> object:
            launches.forget()  # A launch remembers the settings that it was made under.
            return call()

        return forced_call

    calls = {
        OURS: forced("auto", "auto"),
        "plain": forced("plain", "plain"),
        "epilogue forward": forced("epilogue", "plain"),
        "epilogues": forced("epilogue", "epilogue"),
    }
    bench.compare(name, calls, versus="best", calls=2, rounds=3)
