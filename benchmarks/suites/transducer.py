"""The transducer's joint and loss in fp16, forward plus backward, beside their peers and the floor.

In a ragged batch the lengths are uniform between half of the greatest and all of it.
"""

from __future__ import annotations

import importlib.util
from typing import Callable, Mapping, Sequence

import torch
from torch import Tensor

from apex.contrib.transducer import TransducerJoint, TransducerLoss
from benchmarks.harness import OURS, Bench
from benchmarks.timing import Call

FRAMES, STEPS = 280, 125


def run(bench: Bench) -> None:
    for batch, target in ((192, 1.25), (32, None)):
        for layout in ("full", "packed"):
            loss(bench, batch, 1024, layout, target)
            joint(bench, batch, 512, layout, target)
        joint(bench, batch, 512, "packed", target, masked=True)
    loss(bench, 32, 1024, "padded")
    loss(bench, 32, 1025, "full")
    loss(bench, 32, 8704, "packed")
    joint(bench, 32, 512, "padded")
    joint(bench, 32, 512, "full", masked=True)
    joint(bench, 32, 768, "packed")


def lengths(batch: int, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    """Each utterance's frames and steps, and its packed offset. Only "full" is not ragged."""
    generator = torch.Generator().manual_seed(0)
    f_len, g_len = [
        torch.randint(
            most if layout == "full" else most // 2, most + 1, (batch,), generator=generator
        )
        for most in (FRAMES, STEPS)
    ]
    f_len[0], g_len[0] = FRAMES, STEPS
    return f_len.int().cuda(), g_len.int().cuda(), (f_len * g_len).cumsum(0).cuda()


def steps(
    functions: Mapping[str, Callable[[], Tensor]], leaves: Sequence[Tensor], grad: Tensor
) -> dict[str, Call]:
    def step(function: Callable[[], Tensor]) -> Call:
        return lambda: torch.autograd.grad(function(), leaves, grad)

    return {name: step(function) for name, function in functions.items()}


def loss(bench: Bench, batch: int, classes: int, layout: str, target: float | None = None) -> None:
    case = f"transducer loss {batch}x{classes} {layout}"
    if not bench.wants(case):
        return
    f_len, g_len, ends = lengths(batch, layout)
    cells, y_len, packed = int(ends[-1]), g_len - 1, layout == "packed"
    rows = (cells,) if packed else (batch, FRAMES, STEPS)
    x = torch.randn(*rows, classes, device="cuda", dtype=torch.float16, requires_grad=True)
    label = torch.randint(1, classes, (batch, STEPS - 1), device="cuda", dtype=torch.int32)
    module = TransducerLoss(packed_input=packed)
    functions = {OURS: lambda: module(x, label, f_len, y_len, 0, ends, FRAMES)}
    # torchaudio has no packed form, and indexes its logits with 32 bits.
    fits = not packed and x.numel() < 2**31
    if fits and bench.has_peer("pytorch") and importlib.util.find_spec("torchaudio"):
        rnnt_loss = importlib.import_module("torchaudio.functional").rnnt_loss
        functions["torchaudio"] = lambda: rnnt_loss(x, label, f_len, y_len, 0, reduction="none")
    floor = 2 * (2 * cells * classes + x.numel())
    calls = steps(functions, [x], x.new_ones(batch))
    bench.compare(case, calls, floor_bytes=floor, target=target, calls=3)


def joint(
    bench: Bench,
    batch: int,
    width: int,
    layout: str,
    target: float | None = None,
    masked: bool = False,
) -> None:
    case = f"transducer joint {batch}x{width} {layout}{' relu dropout' * masked}"
    if not bench.wants(case):
        return
    f_len, g_len, ends = lengths(batch, layout)
    cells, packed = int(ends[-1]), layout == "packed"
    f, g = [
        torch.randn(batch, length, width, device="cuda", dtype=torch.float16, requires_grad=True)
        for length in (FRAMES, STEPS)
    ]
    module = TransducerJoint(packed, relu=masked, dropout=masked, dropout_prob=0.3)
    functions = {OURS: lambda: module(f, g, f_len, g_len, ends, cells)}

    def plain(f: Tensor, g: Tensor) -> Tensor:
        h = f[:, :, None] + g[:, None]
        return torch.dropout(h.relu(), 0.3, train=True) if masked else h

    if layout == "full" and bench.has_peer("pytorch"):
        functions["pytorch"] = lambda: plain(f, g)
    if layout == "full" and bench.has_peer("compile"):
        torch.compiler.reset()
        compiled = torch.compile(plain, dynamic=False)
        functions["compile"] = lambda: compiled(f, g)
    dh = torch.randn(
        (cells, width) if packed else (batch, FRAMES, STEPS, width), device="cuda", dtype=f.dtype
    )
    floor = 2 * (dh.numel() + cells * width + 2 * f.numel() + 2 * g.numel())
    bench.compare(case, steps(functions, [f, g], dh), floor_bytes=floor, target=target, calls=3)
