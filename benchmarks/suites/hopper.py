"""Our own product beside cuBLAS, plain and in whole blocks, with each tuning."""

from __future__ import annotations

import itertools
import os
from typing import Any
from unittest import mock

import torch

from apex._core import launches
from apex._dense.hopper import launch, plans
from benchmarks import timing
from benchmarks.harness import OURS, Bench
from benchmarks.suites.dense import BF16, alone, matrices, ours_and_plain, step

BLOCKS = [
    ("GELU pair", 16384, 768, 3072),
    ("GELU pair", 16384, 1024, 4096),
    ("SwiGLU", 16384, 1024, 2816),
    ("SwiGLU", 8192, 2048, 8192),
]
TUNINGS = {f"f{f}l{lag}": {"FINISHERS": f, "LAG": lag} for f in (3, 4) for lag in (0, 1)}


def plain_product(steps: Any, x: Any, weight: Any) -> list[Any]:
    right = weight.t() if weight.cols == x.cols else weight
    y = steps._like(x, right.cols)
    assert launch.product(steps._program, steps._device, x, [right], plans.PLAIN, z=[y])
    return [y]


def products(bench: Bench, rows: int, depth: int, cols: int, by_rows: bool) -> None:
    name = f"product {rows}x{depth}x{cols}{' by rows' * by_rows}"
    if not bench.wants(name):
        return
    x, weight = matrices(rows, depth), matrices(*((depth, cols) if by_rows else (cols, depth)))()
    right, first = weight if by_rows else weight.t(), x()
    calls = {"cuBLAS": lambda: x() @ right}
    for label, tuning in TUNINGS.items():
        with mock.patch.dict(plans.TUNING, tuning):
            (found,) = alone(plain_product, lambda: first, lambda: weight)()
            torch.testing.assert_close(found, first @ right, rtol=1e-2, atol=0.1)
            calls[label] = alone(plain_product, x, lambda: weight)
    calls[OURS] = alone(plain_product, x, lambda: weight)
    bench.compare(name, calls, versus="cuBLAS", target=round(1 / 0.95, 3), calls=5, rounds=3)


def block(bench: Bench, kind: str, rows: int, width: int, hidden: int) -> None:
    name = f"block {kind} {rows}x{width}-{hidden}"
    if not bench.wants(name):
        return
    module = ours_and_plain(kind, (width, hidden, width))[0].to("cuda", BF16)
    x, dy = matrices(rows, width), matrices(rows, width)
    call = step(module, x, dy, False)
    *inner, down = [p.detach() for p in module.parameters() if p.dim() == 2]

    def bare() -> object:
        a, g = x(), dy()
        h, *_ = (a @ weight.t() for weight in inner)
        y, dh = h @ down.t(), g @ down
        return y, g.t() @ h, [(dh.t() @ a, dh @ weight) for weight in inner]

    def forced(path: str, tuning: dict[str, int]) -> timing.Call:
        @mock.patch.dict(os.environ, APEX_DENSE_FORWARD=path, APEX_DENSE_BACKWARD=path)
        @mock.patch.dict(plans.TUNING, tuning)
        def forced_call() -> object:
            launches.forget()
            return call()

        return forced_call

    calls = {label: forced("hopper", tuning) for label, tuning in TUNINGS.items()}
    calls.update({OURS: forced("hopper", {}), "auto": forced("auto", {}), "products": bare})
    bench.compare(name, calls, versus="products", calls=4, rounds=3)


def run(bench: Bench) -> None:
    for (_, *sizes), by_rows in itertools.product(BLOCKS, (False, True)):
        products(bench, *sizes, by_rows)
    for case in BLOCKS:
        block(bench, *case)
