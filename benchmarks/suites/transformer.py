"""Softmax, rotary embedding and cross entropy in bf16, beside their peers and the floor."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex.contrib.xentropy import fused_cross_entropy, fused_linear_cross_entropy
from apex.transformer.functional import fused_rope, fused_softmax
from benchmarks import timing
from benchmarks.harness import OURS, Bench

BF16 = torch.bfloat16
SCALE = 0.125
Function = Callable[..., Any]


def run(bench: Bench) -> None:
    # The cases with targets run against every peer. The others show that there is no cliff.
    for classes in (50257, 128256):
        cross_entropy(bench, 8192, classes, (1.10, 1.04))
    cross_entropy(bench, 8192, 50257, smoothing=0.1)
    cross_entropy(bench, 131072, 1000)
    for shape in ((64, 2048), (8, 8192)):
        causal_softmax(bench, *shape, target=1.20)
    for shape in ((512, 512), (64, 2049), (1, 20000)):
        causal_softmax(bench, *shape)
    for sizes in ((4, 16, 2048, 2048), (32, 16, 512, 512)):
        masked_softmax(bench, sizes, target=1.15)
    for sizes in (
        (512, 16, 128, 128),
        (256, 12, 197, 197),
        (1, 16, 4096, 4096),
        (1, 8, 256, 65536),
    ):
        masked_softmax(bench, sizes)
    rotary(bench, "angles", (4096, 4, 32, 128), target=1.15)
    rotary(bench, "cached", (4096, 4, 32, 128), target=1.15)
    for layout in ("packed", "image"):
        rotary(bench, layout, (4096, 4, 32, 128))
    rotary(bench, "angles", (4096, 16, 12, 64))
    rotary_qk(bench, (4, 2048, 32, 8, 64), normed=False)  # Llama 3.2 1B
    rotary_qk(bench, (4, 2048, 16, 8, 128), normed=True)  # Qwen3 0.6B
    linear_cross_entropy(bench, 16384, 4096, 128256, targets=True)
    linear_cross_entropy(bench, 16384, 2048, 128256)
    for classes in (50304, 50257):
        linear_cross_entropy(bench, 16384, 768, classes, autocast=True)


def label(operation: str, *sizes: int) -> str:
    return f"{operation} {'x'.join(map(str, sizes))}"


def contenders(bench: Bench, ours: Function, plain: Function | None) -> dict[str, Function]:
    functions = {OURS: ours}
    if plain is not None and bench.has_peer("pytorch"):
        functions["pytorch"] = plain
    if plain is not None and bench.has_peer("compile"):
        torch.compiler.reset()
        # A donated buffer would forbid running one graph's backward again and again.
        torch._functorch.config.donated_buffer = False
        functions["compile"] = torch.compile(plain, dynamic=False)
    return functions


def time_both_ways(
    bench: Bench,
    name: str,
    functions: Mapping[str, Function],
    shape: tuple[int, ...],
    floors: tuple[float, float],
    targets: tuple[float | None, float | None],
    side_bytes: int = 0,
    liger_shapes: Sequence[tuple[int, ...]] = (),
) -> None:
    """`floors` counts passes over the input, and forward reads `side_bytes` beside it."""
    nbytes = 2 * math.prod(shape)
    draw = functools.partial(torch.randn, device="cuda", dtype=BF16, requires_grad=True)
    inputs = dict.fromkeys(functions, timing.rotating(lambda: [draw(shape)], nbytes))
    if "liger" in functions:  # It overwrites its inputs, so it has its own.
        inputs["liger"] = timing.rotating(lambda: list(map(draw, liger_shapes)), nbytes)

    def forward(peer: str) -> timing.Call:
        return lambda: functions[peer](*next(inputs[peer]))

    def backward(peer: str) -> timing.Call:
        def record() -> timing.Call:
            leaves = next(inputs[peer])
            results = functions[peer](*leaves)
            results = results if isinstance(results, tuple) else (results,)
            grads = [torch.randn_like(y) if y.dim() else torch.ones_like(y) for y in results]
            return functools.partial(torch.autograd.grad, results, leaves, grads, retain_graph=True)

        graphs = timing.rotating(record, nbytes)
        return lambda: next(graphs)()

    floor_bytes = (floors[0] * nbytes + side_bytes, floors[1] * nbytes)
    for direction, floor, target in zip((forward, backward), floor_bytes, targets):
        calls = {peer: direction(peer) for peer in functions}
        bench.compare(f"{name} {direction.__name__}", calls, floor_bytes=floor, target=target)


def cross_entropy(
    bench: Bench,
    rows: int,
    classes: int,
    targets: tuple[float, float] | None = None,
    smoothing: float = 0.0,
) -> None:
    """Liger's forward also writes the gradient, so compare the sum of its two directions."""
    name = label("Cross entropy", rows, classes) + (" smoothed" if smoothing else "")
    if not bench.wants(name):
        return
    labels = torch.randint(classes, (rows,), device="cuda")

    def plain(x: Tensor) -> Tensor:
        return functional.cross_entropy(x, labels)

    ours = functools.partial(fused_cross_entropy, target=labels, label_smoothing=smoothing)
    functions = contenders(bench, ours, plain if targets else None)
    if targets and bench.has_peer("liger"):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        functions["liger"] = functools.partial(LigerCrossEntropyLoss(), target=labels)
    shape = (rows, classes)
    time_both_ways(bench, name, functions, shape, (1, 2), targets or (None, None), 0, [shape])


def causal_softmax(bench: Bench, batch: int, length: int, target: float | None = None) -> None:
    name = label("Causal softmax", batch, length, length)
    if not bench.wants(name):
        return
    future = torch.ones(length, length, device="cuda", dtype=torch.bool).triu(1)

    def ours(x: Tensor) -> Tensor:
        return fused_softmax.ScaledUpperTriangMaskedSoftmax.apply(x, SCALE)

    def plain(x: Tensor) -> Tensor:
        return (x * SCALE).masked_fill(future, -math.inf).softmax(-1)

    # The hidden half of each input is not read.
    functions = contenders(bench, ours, plain if target else None)
    time_both_ways(bench, name, functions, (batch, length, length), (1.5, 2), (target, target))


def masked_softmax(bench: Bench, shape: tuple[int, ...], target: float | None = None) -> None:
    name = label("Masked softmax", *shape)
    if not bench.wants(name):
        return
    mask = torch.rand(shape[0], 1, *shape[2:], device="cuda") < 0.2

    def plain(x: Tensor) -> Tensor:
        return (x * SCALE).masked_fill(mask, -math.inf).softmax(-1)

    ours = functools.partial(fused_softmax.scaled_masked_softmax, mask=mask, scale=SCALE)
    functions = contenders(bench, ours, plain if target else None)
    time_both_ways(bench, name, functions, shape, (2, 3), (target, target), mask.numel())


def rotary(bench: Bench, layout: str, shape: tuple[int, ...], target: float | None = None) -> None:
    name = label(f"Rotary {layout}", *shape)
    if not bench.wants(name):
        return
    length, batch, heads, channels = shape
    rates = 1e4 ** -torch.linspace(0, 1, channels // 2, device="cuda")
    freqs = torch.arange(length, device="cuda").outer(rates).repeat(1, 2)[:, None, None]
    cos, sin = freqs.cos().to(BF16), freqs.sin().to(BF16)
    starts = torch.arange(batch + 1, device="cuda", dtype=torch.int32) * length
    side = math.isqrt(length)
    tables = [t[None, :side, 0, :, : channels // 2].contiguous() for t in (cos, sin, cos, sin)]

    def plain(x: Tensor) -> Tensor:
        c, s = (cos, sin) if layout == "cached" else (freqs.cos().to(BF16), freqs.sin().to(BF16))
        low, high = x.chunk(2, -1)
        return x * c + torch.cat((-high, low), -1) * s

    ours, input_shape = {
        "angles": (lambda x: fused_rope.fused_apply_rotary_pos_emb(x, freqs), shape),
        "cached": (lambda x: fused_rope.fused_apply_rotary_pos_emb_cached(x, cos, sin), shape),
        "packed": (
            lambda x: fused_rope.fused_apply_rotary_pos_emb_thd(x, starts, freqs),
            (length * batch, heads, channels),
        ),
        "image": (
            lambda x: fused_rope.fused_apply_rotary_pos_emb_2d(x, side, side, *tables),
            (batch, length, heads, channels),
        ),
    }[layout]
    functions = contenders(bench, ours, plain if target else None)
    if layout == "cached" and bench.has_peer("liger"):
        from liger_kernel.transformers.rope import liger_rotary_pos_emb

        def liger(q: Tensor, k: Tensor) -> Any:
            pair = q.transpose(1, 2), k.transpose(1, 2)
            rotated = liger_rotary_pos_emb(*pair, cos[None, :, 0, 0], sin[None, :, 0, 0])
            return tuple(tensor.transpose(1, 2) for tensor in rotated)

        functions["liger"] = liger
    halves = [(batch, length, heads // 2, channels)] * 2  # Liger takes queries and keys at once.
    time_both_ways(bench, name, functions, input_shape, (2, 2), (target, target), 0, halves)


def rotary_qk(bench: Bench, sizes: tuple[int, ...], normed: bool) -> None:
    """Forward and backward together, on transposed views as transformers' attention has them."""
    name = label("Rotary q and k", *sizes) + (" normed" if normed else "")
    if not bench.wants(name):
        return
    batch, length, *heads, channels = sizes
    draw = functools.partial(torch.randn, device="cuda", dtype=BF16)
    cos, sin = draw(2, 1, length, channels)
    weights = [draw(channels, requires_grad=True) for _ in heads if normed]

    def both() -> list[Tensor]:
        return [draw(batch, length, n, channels).transpose(1, 2).requires_grad_() for n in heads]

    def plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> list[Tensor]:
        pair = [functional.rms_norm(x, w.shape, w, 1e-6) for x, w in zip((q, k), weights)] or [q, k]
        halves = [x.chunk(2, -1) for x in pair]
        return [x * cos + torch.cat((-b, a), -1) * sin for x, (a, b) in zip(pair, halves)]

    nbytes = 2 * batch * length * sum(heads) * channels
    tensors = timing.rotating(lambda: (both(), [dy.detach() for dy in both()]), 2 * nbytes)

    def step(function: Function) -> None:
        leaves, grads = next(tensors)
        torch.autograd.grad(function(*leaves, cos, sin, *weights), [*leaves, *weights], grads)

    functions = contenders(bench, fused_rope.fused_apply_rotary_pos_emb_qk, plain)
    steps = {peer: functools.partial(step, function) for peer, function in functions.items()}
    bench.compare(name, steps, floor_bytes=(5 if normed else 4) * nbytes)


def linear_cross_entropy(
    bench: Bench,
    tokens: int,
    width: int,
    classes: int,
    autocast: bool = False,
    targets: bool = False,
) -> None:
    """Forward and backward together. With `autocast`, the weight is fp32."""
    name = label("Linear cross entropy", tokens, width, classes) + (" amp" if autocast else "")
    if not bench.wants(name):
        return
    x = torch.randn(tokens, width, device="cuda", dtype=BF16, requires_grad=True)
    weight = torch.randn(classes, width, device="cuda", dtype=torch.float32 if autocast else BF16)
    weight = weight.mul_(width**-0.5).requires_grad_()
    labels = torch.randint(classes, (tokens,), device="cuda")

    def plain(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(x, weight), labels)

    functions = contenders(bench, fused_linear_cross_entropy, plain)
    torch._functorch.config.donated_buffer = True
    if bench.has_peer("liger"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        functions["liger"] = lambda x, weight, labels: liger(weight, x, labels)

    def step(function: Function) -> None:
        with torch.autocast("cuda", BF16, enabled=autocast):
            loss = function(x, weight, labels)
        torch.autograd.grad(loss, (x, weight))

    steps = {peer: functools.partial(step, function) for peer, function in functions.items()}
    target = 1.0 if targets else None
    times = bench.compare(
        name, steps, measure="wall", versus="pytorch", target=target, calls=2, rounds=3
    )
    if not times:
        return
    if "liger" in times:
        ratio = times[OURS] / times["liger"]
        bench.record(
            f"{name}, against Liger", "wall us", times, ratio=ratio, versus="liger", target=target
        )
    peaks = {
        peer: peak_mebibytes(call) + (x.nbytes + weight.nbytes) / 2**20
        for peer, call in steps.items()
    }
    share = peaks[OURS] / peaks["pytorch"] if "pytorch" in peaks else None
    bench.record(
        name,
        "peak MiB",
        peaks,
        ratio=share,
        versus="pytorch",
        target=0.25 if targets else None,
    )


def peak_mebibytes(call: timing.Call) -> float:
    """The most that a call holds beyond what was allocated before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
