"""Our own product beside cuBLAS, plain and in whole blocks, and the rule that chooses it."""

from __future__ import annotations

import itertools
from typing import Any
from unittest import mock

import torch

from apex._core import launches
from apex._dense.products import choose
from apex._dense.products.hopper import launch, plans
from benchmarks import timing
from benchmarks.harness import OURS, Bench
from benchmarks.suites.dense import BF16, alone, bare_products, matrices, ours_and_plain, step

# With the most that each may take over its bare products.
BLOCKS = {
    ("GELU pair", 16384, 768, 3072): 1.10,
    ("GELU pair", 16384, 1024, 4096): 1.08,
    ("SwiGLU", 16384, 1024, 2816): 1.06,
    ("SwiGLU", 8192, 2048, 8192): 1.04,
}


def plain_product(steps: Any, x: Any, weight: Any) -> list[Any]:
    right = weight.t() if weight.cols == x.cols else weight
    y = steps._like(x, right.cols)
    assert launch.product(steps.program, steps.device, x, [right], plans.PLAIN, z=[y])
    return [y]


def products(bench: Bench, rows: int, depth: int, cols: int, by_rows: bool) -> None:
    name = f"product {rows}x{depth}x{cols}{' by rows' * by_rows}"
    if not bench.wants(name):
        return
    x, weight = matrices(rows, depth), matrices(*((depth, cols) if by_rows else (cols, depth)))()
    right, first = weight if by_rows else weight.t(), x()
    (found,) = alone(plain_product, lambda: first, lambda: weight)()
    torch.testing.assert_close(found, first @ right, rtol=1e-2, atol=0.1)
    calls = {OURS: alone(plain_product, x, lambda: weight), "cuBLAS": lambda: x() @ right}
    bench.compare(name, calls, versus="cuBLAS", target=round(1 / 0.95, 3), calls=5, rounds=3)


def block(kind: str, rows: int, width: int, hidden: int) -> dict[str, timing.Call]:
    """Forward plus backward: as the rule chooses, without our product, and the products alone."""
    module = ours_and_plain(kind, (width, hidden, width))[0].to("cuda", BF16)
    x, dy = matrices(rows, width), matrices(rows, width)
    call = step(module, x, dy, False)

    def ruled_by(rule: Any) -> timing.Call:
        @mock.patch.object(choose, "own_product", rule)
        def ruled_call() -> object:
            launches.forget()
            return call()

        return ruled_call

    rules = {OURS: choose.own_product, "without": lambda *_: None, "always": lambda *_: 0.0}
    calls = {name: ruled_by(rule) for name, rule in rules.items()}
    return {**calls, "products": bare_products(module, x, dy)}


def run(bench: Bench) -> None:
    if torch.cuda.get_device_capability() != (9, 0):
        print("hopper: skipped, since it needs compute capability 9.0")
        return
    for (_, *sizes), by_rows in itertools.product(BLOCKS, (False, True)):
        products(bench, *sizes, by_rows)
    for (kind, rows, width, hidden), target in BLOCKS.items():
        name = f"block {kind} {rows}x{width}-{hidden}"
        if bench.wants(name):
            calls = block(kind, rows, width, hidden)
            del calls["always"]
            bench.compare(name, calls, versus="products", target=target, calls=4, rounds=5)
        for few in (256, 1024, 1500, 4096):
            name = f"rule {kind} {few}x{width}-{hidden}"
            if bench.wants(name):
                calls = block(kind, few, width, hidden)
                del calls["products"]
                bench.compare(name, calls, versus="best", calls=4)
